"""Measures the pause in each stream of a decode worker that is drained."""

import asyncio
import os
import random
import signal
import statistics
import time
from collections.abc import Callable
from itertools import pairwise

from kvbaton.client import AsyncClient
from testing.served import Served, wait_until

from .workloads import Figures, Sizes


async def drain_one(mesh: Served, sizes: Sizes) -> Figures:
    """The migration target is frozen while the streams start, so that all of them go to the worker to be drained."""
    source, target = (mesh.pids()[name] for name in ("decode-0", "decode-1"))
    arrivals: list[list[float]] = [[] for _ in range(sizes.drained_streams)]

    async def stream(client: AsyncClient, times: list[float]) -> None:
        prompt = random.choices(range(sizes.vocabulary), k=sizes.drained_length)
        async for _ in client.stream(prompt, ignore_eos=True, temperature=0):
            times.append(time.perf_counter())

    async def until(condition: Callable[[], object]) -> None:
        await asyncio.to_thread(wait_until, condition)

    os.kill(target, signal.SIGSTOP)
    try:
        await until(lambda: list(mesh.workers()) == ["decode-0"])
        async with AsyncClient(mesh.address) as client:
            streams = [asyncio.create_task(stream(client, times)) for times in arrivals]
            await until(lambda: all(arrivals))
            os.kill(target, signal.SIGCONT)
            await until(lambda: len(mesh.ready()) == 2)
            await asyncio.sleep(0.5)
            began = time.perf_counter()
            os.kill(source, signal.SIGTERM)
            await until(lambda: "decode-0 exited" in mesh.log)
            seconds = time.perf_counter() - began
            await asyncio.sleep(0.3)
            worker = (await asyncio.to_thread(mesh.workers))["decode-1"]
            if worker.running != len(streams) or any(each.done() for each in streams):
                raise RuntimeError(f"not every stream is running on the migration target: {worker}")
            for each in streams:
                each.cancel()
            await asyncio.wait(streams)
    finally:
        os.kill(target, signal.SIGCONT)
    pauses = [max(after - before for before, after in pairwise(times) if after > began) for times in arrivals]
    return {
        "longest_pause_ms": 1000 * max(pauses),
        "median_pause_ms": 1000 * statistics.median(pauses),
        "exit_s": seconds,
        "pages_moved": worker.pages_received,
        "transport": worker.transport,
    }
