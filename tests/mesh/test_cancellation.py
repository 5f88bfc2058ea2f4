import asyncio

import pytest

from kvbaton.worker.protocol.sequence import SequenceState
from tests.mesh.rig import eventually


def holds(parts, state):
    scheduler = parts.scheduler
    return any(
        each.state is state for each in (*scheduler.admitted, *scheduler.prealloc, *scheduler.preempted)
    )


@pytest.mark.parametrize("stage", ["submitted", "queued", "prefill", "transfer", "decode"])
async def test_cancelling_at_any_stage_stops_both_workers(rig, stage):
    await rig.start("p1", "d1", max_running=1, pages=2000, delay=0.002)
    prefill, decode = rig.workers["p1"], rig.workers["d1"]
    streams = [rig.submit(60, 5000)]
    if stage == "queued":
        streams.insert(0, rig.submit())
        await eventually(lambda: rig.dispatcher.fleet.waiting)
    elif stage == "prefill":
        prefill.model.gate.clear()
        await eventually(
            lambda: holds(prefill, SequenceState.RUNNING) and holds(decode, SequenceState.TRANSFER)
        )
    elif stage == "transfer":
        decode.model.landing_gate.clear()
        await eventually(lambda: decode.model.landing)
    elif stage == "decode":
        await rig.read(streams[0], 5)
    for stream in streams:
        stream.close()
    await asyncio.sleep(0.05)
    prefill.model.gate.set()
    decode.model.landing_gate.set()
    await rig.assert_clean()
    assert decode.model.computed_tokens < 2000
    await streams[0].next()
    assert streams[0].finish_reason == "abort"


async def test_a_write_that_lands_late_hits_no_new_request(rig):
    await rig.start("p1", "d1", pages=24, reserve_tokens=0, delay=0.002)
    decode = rig.workers["d1"]
    decode.model.landing_gate.clear()
    cancelled = rig.submit(16)
    await eventually(lambda: decode.model.landing)
    cancelled.close()
    await eventually(lambda: decode.report().load.pages_quarantined == 4)
    held, decode.model.landing_gate = decode.model.landing_gate, rig.workers["p1"].model.landing_gate
    streams = await rig.read_all([rig.submit(12, 8) for _ in range(12)], 3)  # every other page is reused
    assert decode.report().load.pages_quarantined == 4
    held.set()
    await rig.read_all(streams)
    await rig.assert_clean()


async def test_reads_that_complete_after_a_cancel_give_every_page_back_once(rig):
    await rig.start("p1", "d1", pages=10)
    decode = rig.workers["d1"]
    for _ in range(12):
        decode.model.landing_gate.clear()
        stream = rig.submit(9, 5)
        await eventually(lambda: decode.model.landing)
        stream.close()
        await eventually(lambda: decode.report().load.pages_quarantined)
        decode.model.landing_gate.set()
        await eventually(lambda: decode.scheduler.idle)
    await rig.assert_clean()


async def test_throughput_returns_after_a_wave_of_timeouts(rig):
    await rig.start("p1", "d1", max_running=16, delay=0.01)
    streams = [rig.submit(40, 100) for _ in range(300)]
    await eventually(lambda: rig.workers["p1"].model.computed_tokens)
    for stream in streams:
        stream.close()
    await rig.assert_clean()
    assert rig.workers["p1"].model.computed_tokens < 40 * 100


async def test_cancelling_preempted_requests_frees_their_host_memory(rig):
    await rig.start("p1", "d1", pages=30, reserve_tokens=0, host_pages=40, delay=0.002)
    decode = rig.workers["d1"].scheduler
    for _ in range(4):
        streams = [rig.submit(8, 70) for _ in range(4)]
        await eventually(lambda: "sequences in host memory" in decode.kv.leaks())
        for stream in streams:
            stream.close()
        await eventually(lambda: decode.idle)
        await eventually(lambda: rig.workers["d1"].hosts[0].available == 40)
        assert decode.kv.leaks() == {}
    await rig.assert_clean()


async def test_workers_cancel_the_requests_of_a_tokenizer_that_is_gone(rig):
    await rig.start("p1", "d1", pages=2000, delay=0.005)
    other = await rig.add_tokenizer()
    await rig.read(rig.submit(10, 5000, dispatcher=other), 3)
    other._workers.close()
    await eventually(lambda: rig.workers["d1"].scheduler.idle)
    assert rig.workers["d1"].model.computed_tokens < 2000
