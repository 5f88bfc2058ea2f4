import asyncio

import pytest

from tests.mesh.rig import eventually


async def with_peer(rig, name, **options):
    count = rig.dispatcher.fleet.workers
    parts = await rig.add(name, **options)
    await eventually(lambda: rig.dispatcher.fleet.workers == count + 1)
    return parts


@pytest.mark.parametrize("workers", [("p1", "d1"), ("u1",)], ids=["disaggregated", "colocated"])
async def test_a_draining_worker_moves_its_streams_without_computing_anything_twice(rig, workers):
    await rig.start(*workers, delay=0.005, pages=1000)
    streams = await rig.read_all([rig.submit(50, 300) for _ in range(8)], 5)
    receiver = await with_peer(rig, workers[-1][0] + "2", pages=1000)
    gone = await rig.drain(workers[-1])
    await rig.read_all(streams)
    assert receiver.model.computed_tokens > 8 * 50
    assert sum(parts.model.computed_tokens for parts in (gone, *rig.workers.values())) == 8 * (50 + 299)
    await rig.assert_clean()


async def test_a_stream_goes_on_while_its_full_pages_are_copied(rig):
    await rig.start("d1", delay=0.005)
    stream = await rig.read(rig.submit(100, 600), 5)
    receiver = await with_peer(rig, "d2")
    receiver.model.landing_gate.clear()
    draining = asyncio.create_task(rig.drain("d1"))
    await eventually(lambda: receiver.model.landing)
    await rig.read(stream, len(stream.got) + 40)
    receiver.model.landing_gate.set()
    await draining
    await rig.read(stream)
    assert receiver.model.computed_tokens > 0


async def test_with_no_peer_that_stays_a_draining_worker_finishes_its_streams(rig):
    await rig.start("p1", "d1", "d2", delay=0.005)
    streams = await rig.read_all([rig.submit(20, 100) for _ in range(4)], 5)
    gone = await asyncio.gather(rig.drain("d1"), rig.drain("d2"))
    await rig.read_all(streams)
    assert sum(parts.model.computed_tokens for parts in gone) == 4 * 99


async def test_queued_and_preempted_requests_move_too_and_nothing_new_is_taken(rig):
    await rig.start("p1", "d1", delay=0.005, pages=60, reserve_tokens=0, host_pages=100)
    streams = [rig.submit(20, 120) for _ in range(10)]
    await eventually(lambda: rig.workers["d1"].scheduler.preempted)
    await with_peer(rig, "d2", pages=1000)
    draining = asyncio.create_task(rig.drain("d1"))
    streams += [rig.submit(20, 120) for _ in range(4)]
    await rig.read_all(streams)
    await draining
    await rig.assert_clean()


@pytest.mark.parametrize("fault", ["the receiver dies", "a page is damaged", "the sender dies"])
async def test_a_migration_that_fails_loses_nothing(rig, fault):
    await rig.start("d1", delay=0.005)
    stream = await rig.read(rig.submit(100, 400), 5)
    receiver = await with_peer(rig, "d2")
    receiver.model.landing_gate.clear()
    rig.workers["d1"].worker.leave.set()
    await eventually(lambda: receiver.model.landing)
    if fault == "a page is damaged":
        receiver.model.damage = 1
    else:
        await rig.kill("d2" if fault == "the receiver dies" else "d1")
    receiver.model.landing_gate.set()
    await rig.read(stream)


async def test_a_stream_moves_twice_in_a_rolling_restart(rig):
    await rig.start("d1", delay=0.005)
    stream = await rig.read(rig.submit(30, 900), 5)
    computed = 0
    for old, new in (("d1", "d2"), ("d2", "d3")):
        await with_peer(rig, new, delay=0.005 if new == "d2" else 0)
        computed += (await rig.drain(old)).model.computed_tokens
        await eventually(lambda: rig.dispatcher.fleet.workers == 1)
    await rig.read(stream)
    assert 0 < rig.workers["d3"].model.computed_tokens == 30 + 899 - computed


async def test_a_draining_prefill_worker_completes_its_handoffs(rig):
    await rig.start("p1", "d1", api_server={"max_attempts": 1})
    decode = rig.workers["d1"]
    decode.model.landing_gate.clear()
    streams = await rig.read_all([rig.submit(12) for _ in range(3)], 1)
    draining = asyncio.create_task(rig.drain("p1"))
    await asyncio.sleep(0.3)
    assert not draining.done()
    decode.model.landing_gate.set()
    await rig.read_all(streams)
    assert (await draining).model.computed_tokens == 36
    assert decode.model.computed_tokens == 3 * 19


async def test_what_is_left_at_the_drain_deadline_resumes_elsewhere(rig):
    await rig.start("p1", "d1", delay=0.005, drain_timeout=0.1)
    stream = await rig.read(rig.submit(10, 300), 5)
    await rig.drain("d1")
    await rig.read(stream)
    assert rig.workers["p1"].model.computed_tokens > 100


async def test_a_migration_goes_ahead_of_the_queue_of_a_full_fleet(rig):
    await rig.start("d1", delay=0.005, max_running=1, pages=1000)
    long = await rig.read(rig.submit(10, 3000), 3)
    receiver = await with_peer(rig, "d2", delay=0.005, max_running=1, pages=1000)
    queued = [rig.submit(10, 30) for _ in range(100)]
    await rig.read(queued[0])
    await asyncio.wait_for(rig.drain("d1"), 5)
    assert receiver.report().load.pages_received
    receiver.model.delay = 0
    await rig.read(long, len(long.got) + 500)
