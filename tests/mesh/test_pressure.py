import asyncio

import grpc
import pytest

from kvbaton.worker.engine import colocation
from kvbaton.worker.protocol.sequence import Request, Sequence, SequenceState
from tests.mesh.rig import eventually


@pytest.mark.parametrize("host_pages", [0, 20, 1000], ids=["recompute", "both", "swap"])
@pytest.mark.parametrize("workers", [("p1", "d1"), ("u1",)], ids=["disaggregated", "colocated"])
async def test_streams_that_outgrow_the_pool_all_finish_unchanged(rig, workers, host_pages):
    await rig.start(*workers, pages=80, reserve_tokens=0, host_pages=host_pages, delay=0.001)
    streams = await rig.read_all([rig.submit(12, 68) for _ in range(16)])
    load = rig.workers[workers[-1]].report().load
    assert sum(stream.retractions for stream in streams) == load.retractions > 0
    assert load.pages_received == (16 * 3 if len(workers) == 2 else 0)  # nothing is transferred twice
    await rig.assert_clean()


async def test_overload_is_refused_with_a_hint_and_the_rest_finish(rig):
    await rig.start("p1", "d1", max_running=2, queue={"max_queue": 3}, delay=0.002)
    results = await asyncio.gather(*(rig.read(rig.submit()) for _ in range(20)), return_exceptions=True)
    refused = [result for result in results if isinstance(result, Exception)]
    assert len(refused) == 15
    assert {(error.code, error.retry_after) for error in refused} == {
        (grpc.StatusCode.RESOURCE_EXHAUSTED, 1.0)
    }
    await rig.assert_clean()


async def test_a_higher_priority_is_served_first(rig):
    await rig.start("u1", max_running=1)
    rig.workers["u1"].model.gate.clear()
    order = []

    async def run(priority):
        await rig.read(rig.submit(priority=priority))
        order.append(priority)

    runs = asyncio.gather(run(9), *map(run, (0, -1, 2, 1)))
    await eventually(lambda: rig.dispatcher.fleet.waiting == 4)
    rig.workers["u1"].model.gate.set()
    await runs
    assert order == [9, 2, 1, 0, -1]


async def test_a_request_that_may_fill_the_pool_holds_up_no_other_and_all_stay_disaggregated(rig):
    await rig.start("p1", "d1", pages=300, reserve_tokens=8, delay=0.005, api_server={"max_attempts": 1})
    long = await rig.read(rig.submit(10, 1190), 3)
    others = await rig.read_all([rig.submit(6, 1194) for _ in range(3)], 5)
    assert len(long.got + await long.next()) < 900
    assert rig.workers["p1"].model.computed_tokens == 10 + 3 * 6
    for stream in (long, *others):
        stream.close()
    await rig.assert_clean()


async def test_requests_that_each_fill_the_pool_are_all_disaggregated_and_all_finish(rig):
    await rig.start("p1", "d1", pages=30, reserve_tokens=4, api_server={"max_attempts": 1})
    await rig.read_all([rig.submit(20, 100) for _ in range(12)])
    assert rig.workers["d1"].report().load.pages_received == 12 * 5
    await rig.assert_clean()


async def test_a_page_in_quarantine_costs_no_request_its_handoff(rig):
    await rig.start("p1", "d1", pages=30, reserve_tokens=4)
    decode = rig.workers["d1"]
    decode.quarantine(1)
    stream = await rig.read(rig.submit(20, 100), 5)
    assert decode.report().load.pages_received == 5
    await rig.read(stream)


async def test_decode_yields_to_a_queue_of_prompts_on_its_gpu_and_then_continues(rig, monkeypatch):
    await rig.start("p1", "d1", beside_prefill=True, delay=0.002)
    monkeypatch.setattr(colocation, "_WEIGHT", 1e9)
    monkeypatch.setattr(colocation, "LONGEST_PAUSE", 600)
    decode, running = rig.workers["d1"], await rig.read(rig.submit(10, 1000), 3)
    rig.workers["p1"].model.gate.clear()
    later = [asyncio.ensure_future(rig.read(rig.submit()))]
    await eventually(lambda: len(decode.scheduler.admitted) == 2)
    before = decode.model.computed_tokens
    await eventually(lambda: decode.model.computed_tokens > before + 10)  # no pause for one prompt
    later.append(asyncio.ensure_future(rig.read(rig.submit())))
    await eventually(lambda: len(decode.scheduler.admitted) == 3 and not decode.scheduler.in_flight)
    before = decode.model.computed_tokens
    await asyncio.sleep(0.1)
    assert decode.model.computed_tokens == before
    monkeypatch.setattr(colocation, "LONGEST_PAUSE", 0.01)
    decode.wake()
    await eventually(lambda: decode.model.computed_tokens > before + 10)  # each pause ends by itself
    rig.workers["p1"].model.gate.set()
    await asyncio.gather(*later)
    running.close()
    await rig.assert_clean()


@pytest.mark.parametrize("tokens", [5, 1], ids=["handed off", "for prefill alone"])
async def test_decode_spares_threads_only_while_prefill_has_work(rig, tokens):
    await rig.start("p1", "d1", spare_threads=1, delay=0.002)
    decode, running = rig.workers["d1"].model, await rig.read(rig.submit(10, 1000), 3)
    await eventually(lambda: not decode.latest.spares_threads)
    rig.workers["p1"].model.gate.clear()
    later = asyncio.ensure_future(rig.read(rig.submit(10, tokens)))
    await eventually(lambda: decode.latest.spares_threads)
    rig.workers["p1"].model.gate.set()
    await later
    await eventually(lambda: not decode.latest.spares_threads)
    running.close()
    await rig.assert_clean()


def test_decode_does_not_yield_to_migrations():
    prompts, migrations = (
        [Sequence(Request("", prompt, 9), [1, 2], state=SequenceState.TRANSFER) for _ in range(32)]
        for prompt in (2, 1)
    )
    assert colocation.pause_between_steps(prompts, 0.006) == colocation.LONGEST_PAUSE
    assert colocation.pause_between_steps(migrations, 0.006) == 0
