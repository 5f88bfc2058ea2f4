import asyncio
import ctypes
import platform
import random

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvbaton.cluster.step_costs import decode_costs
from kvbaton.rpc.server import LIVENESS
from tests.mesh.rig import eventually


async def health(parts):
    """(ready, alive)"""
    async with grpc.aio.insecure_channel(f"127.0.0.1:{parts.port}") as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        requests = [health_pb2.HealthCheckRequest(service=name) for name in ("", LIVENESS)]
        answers = [await check(request, wait_for_ready=True, timeout=10) for request in requests]
    return tuple(answer.status == answer.SERVING for answer in answers)


async def test_a_worker_that_is_slow_to_warm_up_is_alive_but_gets_no_request(rig):
    await rig.start("p1")
    slow = rig.workers["d1"] = await rig.build("d1")
    slow.model.gate.clear()
    rig.launch("d1")
    assert await health(slow) == (False, True)
    await rig.read(rig.submit())
    assert slow.model.computed_tokens == 0
    slow.model.gate.set()
    await eventually(lambda: rig.dispatcher.fleet.workers == 2)
    assert await health(slow) == (True, True)
    await rig.read(rig.submit(8))
    assert slow.report().load.pages_received == 2


async def test_a_worker_that_is_busy_for_longer_than_every_timeout_is_not_dead(rig):
    options = {"peer_timeout": 2}
    await rig.start(
        "p1",
        "d1",
        store=options | {"room_timeout": 1},
        api_server=options | {"max_attempts": 1},
        step_timeout=2,
    )
    rig.workers["p1"].model.delay = 0.4
    streams = [rig.submit(48, 2) for _ in range(3)]
    for _ in range(6):
        await asyncio.sleep(0.5)
        assert await health(rig.workers["p1"]) == (True, True)
        assert rig.dispatcher.fleet.workers == 2
    await rig.read_all(streams)


async def test_after_a_silence_longer_than_every_timeout_the_split_works_at_once(rig):
    options = {"peer_timeout": 2}
    store, api_server = options | {"room_timeout": 1}, options | {"max_attempts": 1}
    await rig.start("p1", "d1", store=store, queue=options, api_server=api_server, **options)
    await rig.read(rig.submit(8))
    await asyncio.sleep(4)
    await rig.read(rig.submit(8))
    assert rig.workers["d1"].report().load.pages_received == 4


@pytest.mark.parametrize("context", [2, 3, 4])
async def test_the_shortest_contexts_warm_up_and_serve(rig, context):
    await rig.start("p1", "d1", context=context)
    await rig.read(rig.submit([5], context - 1))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
async def test_under_random_arrivals_aborts_and_faults_each_request_ends_once_and_right(rig, seed):
    rng = random.Random(seed)
    options = {"pages": 40, "reserve_tokens": 0, "host_pages": 20, "delay": 0.002, "max_running": 6}
    await rig.start("p1", "p2", "d1", "d2", api_server={"max_attempts": 10}, **options)

    async def user():
        for _ in range(12):
            stream = rig.submit(
                [1] * rng.choice([1, 20]) + [rng.randrange(99)] * rng.randint(1, 20), rng.randint(1, 70)
            )
            aborted = rng.random() < 0.3
            await rig.read(stream, rng.randint(0, 20) if aborted else None)
            stream.close()
            stream.got += await stream.next()
            assert stream.got == (stream.expected[: len(stream.got)] if aborted else stream.expected)
            assert await stream.next() == []

    users = asyncio.gather(*(user() for _ in range(8)))
    for number in range(3, 9):
        await asyncio.sleep(rng.uniform(0.05, 0.2))
        name = rng.choice(sorted(rig.workers))
        rig.workers[name].model.damage = rng.choice([0, 2])
        await rig.add(f"{name[0]}{number}", **options)
        await rng.choice([rig.kill, rig.drain])(name)
    await users
    await rig.assert_clean()


async def test_a_worker_that_turns_out_slower_than_it_measured_reports_new_costs(real, tiny):
    await real.serve(tiny, "u1", tpot_ms=500)
    worker = real.workers["u1"]
    before, worker.model.delay = decode_costs(worker.report().step_costs), 0.1
    await real.client.generate([5], max_tokens=25, ignore_eos=True)
    after = decode_costs(worker.report().step_costs)
    assert after.token > 1.3 * before.token and worker.scheduler.builder.limits.pacing.costs == after


class Mallinfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("bytes_in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it asks glibc's allocator")
async def test_heartbeats_leave_no_memory_behind(rig):
    """Protobuf allocates outside Python, where tracemalloc does not look."""
    await rig.start("u1")
    heartbeat, mallinfo = rig.workers["u1"].worker.heartbeat, ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    before = mallinfo().bytes_in_use
    for beat in range(5000):
        heartbeat.describe(heartbeat.member.state, {"adapter": str(beat)}, ["weights"])
        assert heartbeat.refresh().adapters == {"adapter": str(beat)}
    assert mallinfo().bytes_in_use - before < 200_000
