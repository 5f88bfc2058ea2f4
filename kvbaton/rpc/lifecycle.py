"""How a service process starts, is told to stop, and supervises its background tasks."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
log = logging.getLogger(__name__)
_background: set[asyncio.Task[Any]] = set()
before_crash: list[Callable[[], object]] = []  # each is called when background work has failed


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Run `work` in the background. If it raises, the process ends: a restart beats a service that is half alive."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_reap)
    return task


def _reap(task: asyncio.Task[Any]) -> None:
    _background.discard(task)
    if not task.cancelled() and (error := task.exception()):
        crash(error)


async def to_the_end(work: Coroutine[Any, Any, T]) -> T:
    """Await work that must not stop half way. If the caller is cancelled, it continues in the background."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_background.discard)
    return await asyncio.shield(may_fail_unseen(task))


def may_fail_unseen(work: "asyncio.Future[T]") -> "asyncio.Future[T]":
    """For work that outlives whoever waits for it. Asyncio would log its failure as an error that nobody has read."""
    work.add_done_callback(lambda _: work.cancelled() or work.exception())
    return work


def crash(error: BaseException) -> NoReturn:
    log.critical("background work failed; exiting", exc_info=error)
    try:
        for hook in before_crash:
            hook()
    finally:
        os._exit(1)


def on_sigterm() -> asyncio.Event:
    """An event that SIGTERM sets. Until this is called, SIGTERM ends the process at once."""
    event = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, event.set)
    return event


async def wait_for(condition: Callable[[], object], timeout: float) -> bool:
    """Poll a condition that is not worth a Signal. Returns False if the time ran out first."""
    deadline = time.monotonic() + timeout
    while not (met := bool(condition())) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return met


class Signal(asyncio.Event):
    """Lets a coroutine wait for any condition. Whoever changes what the condition reads calls `set`."""

    async def until(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Returns False if the time ran out first."""
        try:
            async with asyncio.timeout(timeout):
                while not condition():
                    self.clear()
                    await self.wait()
        except TimeoutError:
            return False
        return True
