import asyncio
import random
from dataclasses import replace

import grpc
import pytest
from prometheus_client import REGISTRY

from kvbaton.cluster.step_costs import StepCosts
from kvbaton.errors import RequestError, StartupError
from kvbaton.rpc.outbox import Outbox
from kvbaton.v1 import worker_pb2
from kvbaton.v1.kvstore_pb2 import CAUSE_TRANSFER, Fail, RoomUpdate
from kvbaton.v1.worker_pb2_grpc import WorkerStub
from kvbaton.worker.batching.pacing import Pacing
from kvbaton.worker.kv_transfer import transport
from kvbaton.worker.kv_transfer.bootstrap import TransferSession
from kvbaton.worker.kv_transfer.transport import GrpcLink
from kvbaton.worker.protocol.sequence import SequenceState
from tests.mesh.rig import TOKEN, eventually
from tests.toy_model import reference


async def test_prefill_computes_the_prompt_and_decode_the_rest(rig):
    await rig.start("p1", "d1", prefix_cache=False)
    lengths = [1, 3, 4, 5, 15, 16, 17, 32, 33, 70]
    await rig.read_all([rig.submit(length, 10) for length in lengths])
    prefill, decode = rig.workers["p1"], rig.workers["d1"]
    assert (prefill.model.computed_tokens, decode.model.computed_tokens) == (sum(lengths), 9 * len(lengths))
    assert decode.report().load.pages_received == sum(-(-length // 4) for length in lengths)
    assert decode.report().transport == "grpc"
    await rig.assert_clean()


async def test_a_short_prompt_overtakes_long_ones_on_a_paced_prefill_worker(rig):
    await rig.start("p1", "d1", pages=400, page_size=16, chunk=1024, prefix_cache=False)
    prefill = rig.workers["p1"]
    builder, pacing = (
        prefill.scheduler.builder,
        Pacing.from_costs(StepCosts(((128, 0.01), (1000, 0.3)), 1e-8, 0)),
    )
    builder.limits = replace(builder.limits, pacing=pacing)
    prefill.model.gate.clear()
    long = [rig.submit(1500, 5) for _ in range(2)]
    await eventually(lambda: len(prefill.scheduler.admitted) == 2)
    short = rig.submit(20, 5)
    await eventually(lambda: len(prefill.scheduler.admitted) == 3)
    launch, rows = prefill.model.launch, []
    prefill.model.launch = lambda step: rows.extend(step.rows) or launch(step)
    prefill.model.gate.set()
    await rig.read_all([*long, short])
    assert [row.start + row.size for row in rows if row.samples] == [20, 1500, 1500]
    assert max(row.size for row in rows) == 256
    assert rig.workers["d1"].model.computed_tokens == 3 * 4
    await rig.assert_clean()


async def test_pages_move_while_prefill_goes_on(rig):
    await rig.start("p1", "d1", delay=0.05)
    stream = rig.submit(200, 2)
    await eventually(lambda: rig.workers["d1"].report().load.pages_received)
    assert rig.workers["p1"].model.computed_tokens < 200
    await rig.read(stream)


@pytest.mark.parametrize("common", [7, 8, 9])
async def test_a_prefix_is_neither_computed_nor_moved_twice(rig, common):
    await rig.start("p1", "d1")
    await rig.read(rig.submit(list(range(20))))
    await rig.assert_clean()
    prefill, decode = rig.workers["p1"], rig.workers["d1"]
    await eventually(lambda: decode.scheduler.idle)
    computed, received = prefill.model.computed_tokens, decode.report().load.pages_received
    stream = await rig.read(rig.submit([*range(common), *[99] * (20 - common)]))
    assert stream.cached_tokens == common // 4 * 4
    assert prefill.model.computed_tokens - computed == 20 - stream.cached_tokens
    assert decode.report().load.pages_received - received == 5 - common // 4
    assert (await rig.read(rig.submit(list(range(20)), cache_salt="other"))).cached_tokens == 0


async def test_decode_computes_a_short_suffix_itself_and_sends_a_long_one_to_prefill(rig):
    await rig.start("p1", "d1", queue={"local_prefill_tokens": 16})
    prefill, decode = rig.workers["p1"], rig.workers["d1"]
    first = await rig.read(rig.submit(100, 30))
    await eventually(lambda: decode.scheduler.idle)
    turn = [*first.request.prompt, *first.got, 5, 6, 7]
    assert (await rig.read(rig.submit(turn))).cached_tokens == 128
    assert prefill.model.computed_tokens == 100
    await eventually(lambda: decode.scheduler.idle)
    decode.caches[0].flush()  # behind the scheduler's back
    await rig.read(rig.submit(turn))
    assert prefill.model.computed_tokens == len(turn)


async def test_done_at_the_first_token(rig):
    await rig.start("p1", "d1")
    one = await rig.read(rig.submit(10, 1))
    prompt = [4, 5, 6]
    ended = await rig.read(rig.submit(prompt, 50, stop=reference(prompt, 1, rig.count + 1)))
    assert [(len(each.got), each.finish_reason) for each in (one, ended)] == [(1, "length"), (1, "stop")]
    assert rig.workers["d1"].model.computed_tokens == 0
    await rig.assert_clean()


async def test_hundreds_of_prompts_share_two_slots_while_messages_are_delayed(rig, monkeypatch):
    rng, send = random.Random(0), Outbox.__aiter__

    async def delayed(outbox):
        async for message in send(outbox):
            await asyncio.sleep(rng.choice([0, 0, 0, 0.003]))
            yield message

    monkeypatch.setattr(Outbox, "__aiter__", delayed)
    await rig.start("p1", "d1", pages=30, max_running=2, api_server={"max_attempts": 1})
    fixed = [7] * 21  # comes back after every page has been reused
    await rig.read_all(
        [rig.submit(fixed if index % 20 == 0 else rng.randint(1, 40), 3) for index in range(200)]
    )
    await rig.assert_clean()


async def test_a_damaged_page_is_counted_and_never_becomes_a_token(rig):
    await rig.start("p1", "d1")
    before = REGISTRY.get_sample_value("kvbaton_checksum_mismatches_total")
    rig.workers["d1"].model.damage = 2
    await rig.read(rig.submit(10))
    assert REGISTRY.get_sample_value("kvbaton_checksum_mismatches_total") == before + 2
    await rig.assert_clean()


async def test_without_checksums_the_same_damage_would_change_the_output(rig):
    await rig.start("p1", "d1", checksums=False)
    rig.workers["d1"].model.damage = 1
    with pytest.raises(AssertionError):
        await rig.read(rig.submit(10))


async def test_when_every_transfer_fails_the_last_attempt_does_without(rig):
    await rig.start("p1", "d1")
    rig.workers["d1"].model.damage = 1000
    await rig.read(rig.submit(10))
    with pytest.raises(RequestError, match=r"1 attempts failed.*arrived damaged") as error:
        await rig.read(rig.submit(10, dispatcher=await rig.add_tokenizer(max_attempts=1)))
    assert error.value.code == grpc.StatusCode.UNAVAILABLE
    await rig.assert_clean()


async def test_a_retry_leaves_the_pair_that_failed_although_it_has_the_prefix(rig):
    await rig.start("p1", "d1", "d2")
    rig.workers["d1"].model.damage = 1000
    for _ in range(4):
        await rig.read(rig.submit(200))
    assert rig.workers["d2"].report().load.pages_received >= 4 * 50


@pytest.mark.parametrize("heir", [True, False], ids=["with a peer", "alone"])
async def test_a_stuck_transfer_meets_its_deadline_and_blocks_only_the_pages_being_read(rig, heir):
    await rig.start(
        "p1", "d1", store={"room_timeout": 1}, pages=70, chunk=256, max_running=1, reserve_tokens=0
    )
    stuck = rig.workers["d1"]
    stuck.model.landing_gate.clear()
    stream = rig.submit(200)
    await eventually(lambda: stuck.model.landing)
    held, stuck.model.landing_gate = stuck.model.landing_gate, rig.workers["p1"].model.landing_gate
    other = await rig.add("d2") if heir else rig.workers["p1"]
    await rig.read(stream)
    assert (stuck.report().load.pages_quarantined, stuck.model.computed_tokens) == (50, 0)
    assert other.model.computed_tokens >= 18
    await eventually(lambda: not rig.dispatcher._workers.to_avoid())
    await rig.read_all([rig.submit(8) for _ in range(4)])
    assert stuck.model.computed_tokens > 0
    held.set()
    await rig.assert_clean()


@pytest.mark.parametrize("queue", ["prefill", "decode"])
async def test_waiting_in_a_queue_uses_up_no_attempt(rig, queue):
    await rig.start("p1", "d1", store={"room_timeout": 1}, api_server={"max_attempts": 1}, pages=20)
    prefill, decode = rig.workers["p1"], rig.workers["d1"]
    prefill.model.gate.clear()
    with decode.pages_taken(20 * (queue == "decode")):
        stream = rig.submit(10)
        await asyncio.sleep(2)
        prefill.model.gate.set()
    await rig.read(stream)


async def test_a_read_that_queues_behind_others_on_a_slow_link_does_not_time_out(rig, monkeypatch):
    await rig.start("p1", "d1", store={"room_timeout": 1}, api_server={"max_attempts": 1}, chunk=256)
    wire, read = asyncio.Lock(), GrpcLink.read

    async def slow(*arguments):
        async with wire:
            await asyncio.sleep(0.25)
            await read(*arguments)

    monkeypatch.setattr(GrpcLink, "read", slow)
    await rig.read_all([rig.submit(8, 3) for _ in range(8)])


async def test_prefill_takes_no_page_before_decode_has_reserved(rig):
    await rig.start("p1", "d1", pages=20)
    decode = rig.workers["d1"].scheduler
    with rig.workers["d1"].pages_taken():
        stream = rig.submit(10)
        await eventually(lambda: decode.prealloc)
        await asyncio.sleep(0.2)
        assert next(iter(decode.prealloc)).state is SequenceState.PREALLOC
        assert rig.workers["p1"].scheduler.idle
    await rig.read(stream)


async def test_an_idle_prefill_with_space_for_any_other_prompt_starts_one_early(rig):
    await rig.start("p1", "d1", pages=200, context=40)
    decode = rig.workers["d1"].scheduler
    with rig.workers["d1"].pages_taken():
        # The scheduler may take arrivals that are microseconds apart in either order.
        early, late = rig.submit(10, priority=1), rig.submit(10)
        await rig.read(early, 1)
        await eventually(lambda: len(decode.prealloc) == 2)
        await asyncio.sleep(0.2)
        assert rig.workers["p1"].model.computed_tokens == 10
    await rig.read_all([early, late])
    await rig.assert_clean()


@pytest.mark.parametrize("checksums", [True, False])
async def test_nothing_of_the_receiver_leaves_before_the_sender_confirms(rig, monkeypatch, checksums):
    await rig.start("p1", "d1", checksums=checksums)
    on_update, late = TransferSession.on_update, []

    def delayed(session, update):
        late.append((session, update)) if update.HasField("confirm") else on_update(session, update)

    monkeypatch.setattr(TransferSession, "on_update", delayed)
    stream, decode = await rig.read(rig.submit(10, 5), 1), rig.workers["d1"].model
    await eventually(lambda: late and decode.computed_tokens == 4 * checksums)
    rest = asyncio.ensure_future(rig.read(stream))
    await asyncio.sleep(0.1)
    assert (len(stream.got), decode.computed_tokens) == (1, 4 * checksums)
    on_update(*late[0])
    await rest


async def test_a_room_that_fails_after_the_receiver_has_begun_changes_no_token(rig, monkeypatch):
    await rig.start("p1", "d1")
    on_update, late = TransferSession.on_update, []

    def lose_first_confirm(session, update):
        late.append(session) if update.HasField("confirm") and not late else on_update(session, update)

    monkeypatch.setattr(TransferSession, "on_update", lose_first_confirm)
    stream, decode = await rig.read(rig.submit(10, 8), 1), rig.workers["d1"].model
    await eventually(lambda: late and decode.computed_tokens == 7)
    on_update(late[0], RoomUpdate(fail=Fail(cause=CAUSE_TRANSFER, detail="lost")))
    await rig.read(stream)
    assert decode.computed_tokens > 7  # what it had held was computed again
    await rig.assert_clean()


async def test_workers_with_different_page_sizes_exchange_nothing_and_the_operator_hears_why(rig, caplog):
    await rig.start("d1")
    await rig.add("p1", page_size=8)
    await eventually(lambda: rig.dispatcher.fleet.workers == 2)
    await rig.read(rig.submit(30))
    assert rig.workers["d1"].report().load.pages_received == rig.workers["p1"].model.computed_tokens == 0
    why = "d1 and p1 cannot be paired: page_size is 4 and 8"
    assert why in (await rig.status()).warnings
    await eventually(lambda: why in caplog.text)


async def test_a_required_transport_that_cannot_work_ends_start_up(rig):
    await rig.start("d1")
    with pytest.raises(StartupError, match=r"--transport ucx reaches no peer.*--transport grpc"):
        await (await rig.build("p1", transport="ucx")).worker.serve()


async def test_pages_are_served_only_under_a_lease_and_with_the_mesh_token(rig):
    await rig.start("d1")
    async with grpc.aio.insecure_channel(rig.workers["d1"].report().peer.address) as channel:
        stub, token = WorkerStub(channel), [("kvbaton-mesh-token", TOKEN)]
        calls = [
            stub.ReadPages(worker_pb2.ReadPagesRequest(room=5, pages=[3]), metadata=token),
            stub.ReadPages(worker_pb2.ReadPagesRequest(room=0, pages=[3]), metadata=token),
            stub.Connect(worker_pb2.ConnectRequest(), metadata=[("kvbaton-mesh-token", "guess")]),
            stub.Describe(worker_pb2.DescribeRequest()),
        ]
        codes = [(await call.code()).name for call in calls]
    assert codes == ["FAILED_PRECONDITION"] * 2 + ["UNAUTHENTICATED"] * 2


async def test_a_worker_reports_the_path_of_a_peer_that_is_still_there(rig, monkeypatch):
    await rig.start("p1", "d1")
    decode = rig.workers["d1"]
    await rig.read(rig.submit(20))
    monkeypatch.setattr(GrpcLink, "path", "other")
    await rig.add("p2")
    peer, peers = rig.workers["p2"].report().peer, decode.worker.peers
    await (link := peers.link(peer))
    assert decode.report().transport == "other"
    peers.drop(peer, link)
    await eventually(lambda: decode.report().transport == "grpc")


@pytest.mark.parametrize("fault", ["withdrawn", "broken"])
async def test_a_failed_read_harms_no_other_read_from_the_same_peer(rig, monkeypatch, fault):
    await rig.start("p1", "d1", chunk=256)
    decode, peer = rig.workers["d1"], rig.workers["p1"].report().peer
    first = await decode.worker.peers.link(peer)
    read, failed, go_on = GrpcLink.read, [], asyncio.Event()

    async def faulty(link, room, theirs, *rest):
        if len(theirs) == 25:
            await go_on.wait()
        elif len(theirs) == 2 and not failed:
            failed.append(room)
            if fault == "broken":
                raise transport.TransportError("it broke")
            room += 1  # which has no lease, like one whose sender has withdrawn
        await read(link, room, theirs, *rest)

    monkeypatch.setattr(GrpcLink, "read", faulty)
    bystander = rig.submit(100, dispatcher=await rig.add_tokenizer(max_attempts=1))
    await rig.read(bystander, 1)
    await rig.read(rig.submit(8))
    assert failed
    go_on.set()
    await rig.read(bystander)
    assert (await decode.worker.peers.link(peer) is first) == (fault == "withdrawn")
    await eventually(lambda: rig.workers["p1"].worker.peers._attached == 1)
    await rig.assert_clean()
