"""Ends a worker whose engine is stuck, so that its requests move elsewhere and it is restarted."""

import asyncio
import faulthandler
import logging
import os
import threading
import time

from ..engine.engine import Engine

log = logging.getLogger(__name__)


async def watch(engine: Engine, limit: float) -> None:
    """Watch from a thread, since what hangs may be a step or the event loop itself."""
    interval = min(limit / 4, 1.0)
    loop_seen = time.monotonic()
    stopped = threading.Event()

    def check() -> None:
        # Count checks, not seconds, so that a process that was suspended and resumed is not killed.
        last: list[float | None] = [None, None]
        stalled = [0, 0]
        while not stopped.wait(interval):
            for index, (what, mark) in enumerate(
                (("a step", engine.busy_since), ("the event loop", loop_seen))
            ):
                stalled[index] = stalled[index] + 1 if mark is not None and mark == last[index] else 0
                last[index] = mark
                if stalled[index] * interval >= limit:
                    _die(engine, f"{what} has been stuck for more than {limit:g} s (--step-timeout)")

    threading.Thread(target=check, name="watchdog", daemon=True).start()
    try:
        while True:
            await asyncio.sleep(interval)
            loop_seen = time.monotonic()
    finally:
        stopped.set()


def _die(engine: Engine, reason: str) -> None:
    try:
        log.critical("%s; exiting", reason)
        for batch in [batch for each in engine.schedulers for batch in (*each.in_flight, *each.aside)]:
            rows = zip(batch.sequences, batch.step.rows, strict=True)
            text = ", ".join(f"{each.request.id!r} {row.size} tokens from {row.start}" for each, row in rows)
            log.critical("batch in flight: %s", text or "swaps only")
        for cache in (scheduler.kv.cache for scheduler in engine.schedulers):
            held = cache.total - cache.available
            log.critical("pool: %d pages held, %d cached, %d free", held, cache.cached, cache.allocator.free)
        faulthandler.dump_traceback(all_threads=True)
    finally:
        os._exit(1)
