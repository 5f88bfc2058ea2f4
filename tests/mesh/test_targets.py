"""Latency targets, the choice of a handoff, and roles that change, in a running mesh."""

import asyncio

import grpc
import pytest

from kvbaton.cluster.step_costs import StepCosts
from kvbaton.errors import RequestError
from kvbaton.scheduler.roles import steering
from kvbaton.v1.admin_pb2 import SetWorkerRoleRequest
from kvbaton.worker.kv_transfer.link_speed import LinkSpeed
from kvbaton.worker.kv_transfer.transport import GrpcLink
from tests.mesh.rig import eventually

COSTS = StepCosts(((1, 0.005), (100, 0.1)), 0.0, 0.0)  # a millisecond for a token
AUTO = {"handoff": "auto"}


class Abort:
    """The context of an admin call."""

    async def abort(self, code, message, *_):
        raise RequestError(code, message)


async def set_role(rig, worker, role):
    await rig.dispatcher.admin.SetWorkerRole(SetWorkerRoleRequest(worker=worker, role=role), Abort())


async def seen_by_scheduler(rig, condition):
    async with asyncio.timeout(15):
        while not condition(
            {each.peer.id: each for each in (await rig.dispatcher.admin._fleet.listed()).members}
        ):
            await asyncio.sleep(0.02)


async def roles(rig):
    return {
        each.id: (each.role, each.deployed_role, each.fixed_role) for each in (await rig.status()).workers
    }


async def test_overload_is_refused_with_the_target_and_a_hint_and_held_requests_are_not(rig):
    await rig.start("u1", queue={"ttft_ms": 1000}, costs=COSTS, pages=2000, chunk=256)
    streams = [rig.submit(100) for _ in range(20)]
    held = rig.submit(300, patient=True)
    results = await asyncio.gather(*map(rig.read, streams), return_exceptions=True)
    refused = [each for each in results if isinstance(each, RequestError)]
    assert len(refused) == 12
    assert {(each.code, each.retry_after) for each in refused} == {(grpc.StatusCode.RESOURCE_EXHAUSTED, 1.0)}
    assert "--ttft-ms 1000" in refused[0].message
    await rig.read(held)
    await rig.assert_clean()


async def test_the_end_of_a_prompt_makes_room_while_its_stream_goes_on(rig):
    await rig.start("u1", queue={"ttft_ms": 1000}, costs=COSTS, pages=4000, chunk=256, delay=0.002)
    streams = []
    for _ in range(3):
        streams += await rig.read_all([rig.submit(100, 400) for _ in range(4)], 1)
    load = rig.workers["u1"].report().load
    assert (load.streams, load.running) == (12, 12) and load.stream_tokens > 1200
    for stream in streams:
        stream.close()


async def test_a_request_that_waits_past_the_target_is_refused_though_nothing_else_happens(rig):
    await rig.start("u1", queue={"ttft_ms": 200}, max_running=1)
    rig.workers["u1"].model.gate.clear()
    first = rig.submit()
    with pytest.raises(RequestError, match="--ttft-ms 200"):
        await rig.read(rig.submit())
    rig.workers["u1"].model.gate.set()
    await rig.read(first)


@pytest.mark.parametrize("slow", [False, True])
async def test_the_measured_link_decides_whether_requests_are_split(rig, monkeypatch, slow):
    read = GrpcLink.read

    async def slowly(link, room, theirs, *rest):
        await asyncio.sleep(0.02 * len(theirs))  # five times what a page's tokens take to compute
        await read(link, room, theirs, *rest)

    if slow:
        monkeypatch.setattr(GrpcLink, "read", slowly)
    await rig.start("p1", "d1", queue=AUTO, costs=COSTS, pages=1000)
    await seen_by_scheduler(rig, lambda members: all(each.link_speed for each in members.values()))
    await rig.read_all([rig.submit(100) for _ in range(6)])
    prefill, decode = rig.workers["p1"], rig.workers["d1"]
    assert bool(decode.report().load.pages_received) != slow
    if slow:
        assert prefill.model.computed_tokens == decode.model.computed_tokens > 300
        assert decode.report().page_bytes / decode.report().link_speed >= 0.02
    await rig.assert_clean()


async def test_reads_that_overlap_share_the_link_and_a_failed_one_says_nothing(monkeypatch):
    speed, now = LinkSpeed(), [0.0]
    reads = [asyncio.Future() for _ in range(3)]

    async def end(read, at, error=None):
        now[0] = at
        read.set_exception(error) if error else read.set_result(None)
        await asyncio.sleep(0)

    monkeypatch.setattr("kvbaton.worker.kv_transfer.link_speed.monotonic", lambda: now[0])
    for read in reads:
        speed.track(read, 1000)
    await end(reads[0], 1.0)
    await end(reads[1], 2.0)
    await end(reads[2], 60.0, OSError())
    assert speed.value == pytest.approx(1000) and not speed.probe_is_due
    speed.track(small := asyncio.Future(), 1)
    await end(small, 60.009)  # its latency says nothing either
    assert speed.value == pytest.approx(1000)
    now[0] = 100.0
    assert speed.probe_is_due


async def test_workers_swap_their_roles_under_running_streams(rig):
    await rig.start("p1", "d1", delay=0.002)
    running = await rig.read_all([rig.submit(40, 150) for _ in range(3)], 5)
    await set_role(rig, "p1", "decode")
    await set_role(rig, "d1", "prefill")
    assert await roles(rig) == {"p1": ("decode", "prefill", True), "d1": ("prefill", "decode", True)}
    await seen_by_scheduler(
        rig, lambda members: all(each.role != each.deployed_role for each in members.values())
    )
    await rig.read_all([*running, rig.submit(40)])
    assert rig.workers["p1"].report().load.pages_received == 10
    await set_role(rig, "p1", "auto")
    assert (await roles(rig))["p1"] == ("prefill", "prefill", False)
    await rig.assert_clean()


async def test_a_role_that_cannot_be_set_is_refused_with_the_reason(rig):
    await rig.start("p1", "d1", beside_prefill=True)
    for worker, role, words in [
        ("d1", "prefill", "shares its GPU"),
        ("d1", "leader", "give prefill, decode, unified or auto"),
        ("d9", "decode", "known: d1, p1"),
    ]:
        with pytest.raises(RequestError, match=words):
            await set_role(rig, worker, role)
    assert (await roles(rig))["d1"] == ("decode", "decode", True)


async def test_schedulers_change_the_roles_but_not_one_that_an_operator_has_set(rig, monkeypatch):
    monkeypatch.setattr(steering, "PATIENCE_SECONDS", 0.0)
    await rig.start("p1", "d1", "d2", replicas=2, queue=AUTO | {"ttft_ms": 60_000}, costs=COSTS, pages=1000)
    await set_role(rig, "d2", "decode")
    streams = [rig.submit(10, 60) for _ in range(20)]
    await eventually(lambda: rig.workers["p1"].report().role == rig.workers["d1"].report().role)
    assert [each[0] for each in (await roles(rig)).values()] == ["unified", "decode", "unified"]
    await rig.read_all(streams)
