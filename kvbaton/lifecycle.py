"""How a service process starts, is told to stop, and keeps its background work in sight."""

import asyncio
import logging
import os
import signal
from collections.abc import Coroutine
from typing import Any

log = logging.getLogger(__name__)
_background: set[asyncio.Task[Any]] = set()


def spawn(work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
    """Run `work` in the background. If it raises, the process ends: a restart beats a service that is half alive."""
    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(_reap)
    return task


def _reap(task: asyncio.Task[Any]) -> None:
    _background.discard(task)
    if not task.cancelled() and (error := task.exception()):
        log.critical("background work failed; exiting", exc_info=error)
        os._exit(1)


def on_sigterm() -> asyncio.Event:
    """An event that SIGTERM sets. Until this is called, SIGTERM ends the process at once."""
    event = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, event.set)
    return event
