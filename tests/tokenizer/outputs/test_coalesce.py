import asyncio
import time

from kvbaton.tokenizer.outputs.coalesce import Coalescer


async def test_streams_sleep_only_after_a_long_loop_iteration(monkeypatch):
    now = 0.0
    monkeypatch.setattr(time, "perf_counter", lambda: now)
    coalescer, pauses = Coalescer(), []
    for iteration in (0.001, 0.01, 5, 0.001, 0.01):
        pauses.append(coalescer.pause())
        now += iteration
        await asyncio.sleep(0)
    assert [round(pause, 6) for pause in pauses] == [0, 0, 0.015, 0.05, 0]
    now += 1
    assert coalescer.pause() == 0
