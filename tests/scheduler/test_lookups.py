"""The real KV store and scheduler over gRPC, between scripted workers and a scripted API server."""

import asyncio
import time
from contextlib import suppress
from itertools import count

import grpc
import pytest

from kvbaton.cluster.prefix_hash import block_hashes, indexed
from kvbaton.config.settings import KvStoreSettings, SchedulerSettings
from kvbaton.kvstore.main import KvStore
from kvbaton.rpc.lifecycle import wait_for
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.scheduler import lookups, service
from kvbaton.scheduler.routing import prefixes
from kvbaton.v1 import kvstore_pb2 as pb
from kvbaton.v1.kvstore_pb2_grpc import KvStoreStub, add_KvStoreServicer_to_server
from kvbaton.v1.scheduler_pb2 import REFUSAL_QUEUE_FULL, PlaceRequest
from kvbaton.v1.scheduler_pb2_grpc import SchedulerStub, add_SchedulerServicer_to_server
from tests.scheduler.test_placement import member

DEADLINE = lookups.DEADLINE_SECONDS


def prompt(number, length=1100):
    return [number] * length


def hashes(number):
    return indexed(block_hashes("", prompt(number)))


async def until(condition):
    assert await wait_for(condition, 10)


class Store(KvStore):
    """Its answers to lookups can be held up."""

    def __init__(self, settings):
        super().__init__(settings)
        self.thawed, self.delay, self.queries = asyncio.Event(), 0.0, 0
        self.thawed.set()

    async def Lookup(self, requests, context):
        write = context.write

        class Held:
            read = context.read

            async def write(_, response):
                self.queries += len(response.answers)
                await self.thawed.wait()
                await asyncio.sleep(self.delay if response.answers else 0)
                await write(response)

        await super().Lookup(requests, Held())


class Stream:
    """One Register stream."""

    def __init__(self, rig, who, **tiers):
        self.member, self.outbox = who, Outbox(pb.RegisterRequest)
        self.beat(*({"tier": tier, "stored": stored} for tier, stored in tiers.items()))
        self.task = rig.run(self._talk(rig))

    def beat(self, *events):
        self.outbox.draft.MergeFrom(pb.RegisterRequest(member=self.member, events=events))

    async def _talk(self, rig):
        async with rig.mesh.channel(rig.address) as channel:
            with suppress(grpc.aio.AioRpcError):
                async for _ in self.outbox.exchange(KvStoreStub(channel).Register, rig.mesh):
                    pass


class Rig:
    def __init__(self):
        self.mesh, self.port = Mesh(KvStoreSettings()), 0
        self.tasks, self.servers, self.placed = [], [], {}
        self._ids, self._outbox = count(1), Outbox(PlaceRequest)

    def run(self, work):
        self.tasks.append(asyncio.create_task(work))
        return self.tasks[-1]

    async def start_store(self):
        self.store, self.store_server = Store(KvStoreSettings(peer_timeout=60)), self.mesh.server()
        self.store_server.add("KvStore", add_KvStoreServicer_to_server, self.store)
        self.port = await self.mesh.listen(self.store_server, self.port)
        self.address, self.index = f"127.0.0.1:{self.port}", self.store.indexer.index
        self.servers.append(self.store_server)
        self.run(self.store.run())

    async def start(self, **options):
        await self.start_store()
        self.scheduler = service.SchedulerService(
            SchedulerSettings(kvstore=self.address, **options), self.mesh
        )
        self.servers.append(server := self.mesh.server())
        server.add("Scheduler", add_SchedulerServicer_to_server, self.scheduler)
        self.run(self._place(await self.mesh.listen(server, 0)))
        self.run(self.scheduler.tick())
        self.run(self.scheduler.stores.watch(self.address))
        self.run(self.scheduler.lookups.connect(self.address))

    async def settled(self, workers, entries):
        await until(
            lambda: (
                len(self.scheduler.stores.listed_by(self.address)) == workers
                and (self.index.entries, self.index.has_work) == (entries, False)
                and any(each.quick for each in self.scheduler.lookups._replicas)
            )
        )

    def route(self, tokens):
        number = next(self._ids)
        self._outbox.draft.routes.add(
            id=number, length=len(tokens), max_new_tokens=9, blocks=block_hashes("", tokens)
        )
        return number

    def release(self, number):
        self._outbox.draft.releases.add(id=number)

    async def placement(self, number):
        await until(lambda: number in self.placed)
        return self.placed[number]

    async def worker_for(self, tokens):
        placement = await self.placement(number := self.route(tokens))
        self.release(number)
        return placement.decode.id

    def holders(self, number):
        (answer,) = self.store.indexer.answer(pb.LookupRequest(queries=[{"hashes": hashes(number)}])).answers
        return {each.incarnation: (each.pool, each.host, each.disk) for each in answer.holders}

    async def _place(self, port):
        async with self.mesh.channel(f"127.0.0.1:{port}") as channel:
            async for response in self._outbox.exchange(SchedulerStub(channel).Place, self.mesh):
                self.placed |= {each.id: each for each in response.placements}


@pytest.fixture
async def rig(monkeypatch):
    monkeypatch.setattr(lookups, "DEADLINE_SECONDS", 20)  # so that a busy machine is never late by accident
    yield (rig := Rig())
    for task in rig.tasks:
        task.cancel()
    await asyncio.gather(*rig.tasks, return_exceptions=True)
    for server in rig.servers:
        await server.stop()


async def test_requests_follow_the_events_of_workers(rig, monkeypatch):
    monkeypatch.setattr(prefixes, "LAG_SECONDS", 0)
    await rig.start()
    first, second = Stream(rig, member("u1")), Stream(rig, member("u2", running=1), host=hashes(1))
    await rig.settled(2, 4)
    assert await rig.worker_for(prompt(1)) == "u2"
    second.beat({"tier": "host", "removed": hashes(1)})
    first.beat({"tier": "pool", "stored": hashes(1)[:1]})
    await rig.settled(2, 1)
    assert await rig.worker_for(prompt(1)) == "u1"


async def test_a_draining_worker_is_a_source_until_it_has_left(rig):
    await rig.start()
    leaving = Stream(rig, member("u1", state="DRAINING"), pool=hashes(1), host=hashes(2))
    Stream(rig, member("u2"))
    await rig.settled(2, 8)
    placement = await rig.placement(rig.route(prompt(1)))
    assert (placement.decode.id, placement.source.peer.id, placement.source.tokens) == ("u2", "u1", 1024)
    leaving.task.cancel()
    Stream(rig, member("u3", running=5))
    await rig.settled(2, 0)
    assert not (await rig.placement(rig.route(prompt(2)))).HasField("source")


async def test_an_expired_worker_that_beats_again_still_has_its_entries(rig):
    await rig.start()
    stream = Stream(rig, member("u1"), disk=hashes(1))
    await rig.settled(1, 4)
    rig.store.members.expire(1e9)
    assert rig.holders(1) == {}
    stream.beat({"tier": "pool", "stored": hashes(1)[:1]})
    await until(lambda: rig.holders(1) == {"u1": (256, 256, 1024)})


async def test_a_new_stream_may_overtake_the_end_of_the_old_one(rig):
    await rig.start()
    old = Stream(rig, member("u1"), pool=[*hashes(1), *hashes(2)])
    await rig.settled(1, 8)
    Stream(rig, member("u1"), host=hashes(1))
    await rig.settled(1, 12)
    assert (rig.holders(1), rig.holders(2)) == ({"u1": (0, 1024, 1024)}, {})
    old.task.cancel()
    await rig.settled(1, 4)
    assert rig.holders(1) == {"u1": (0, 1024, 1024)}


async def test_short_prompts_and_a_lone_worker_need_no_lookup_and_equal_prompts_share_one(rig):
    await rig.start()
    Stream(rig, member("u1"))
    await rig.settled(1, 0)
    await rig.worker_for(prompt(1))
    Stream(rig, member("u2"))
    await rig.settled(2, 0)
    await rig.worker_for(prompt(2, 256))
    assert rig.store.queries == 0
    await rig.placement([rig.route(prompt(3)) for _ in range(5)][-1])
    assert rig.store.queries == 1


async def test_a_lookup_keeps_the_order_of_arrival_the_queue_limit_and_aborts(rig):
    await rig.start(max_queue=1)
    for name in ("u1", "u2"):
        Stream(rig, member(name, max_running=1))
    await rig.settled(2, 0)
    rig.store.thawed.clear()
    aborted, long, short, waiting, refused = (
        rig.route(prompt(number, length)) for number, length in enumerate((1100, 1100, 9, 1100, 9))
    )
    await until(lambda: rig.store.queries)
    rig.release(aborted)
    await asyncio.sleep(0.05)
    assert not rig.placed
    rig.store.thawed.set()
    assert (await rig.placement(refused)).refusal == REFUSAL_QUEUE_FULL
    assert list(rig.placed) == [long, short, refused] and not rig.placed[short].refusal
    rig.release(long)
    assert not (await rig.placement(waiting)).refusal


async def test_a_request_that_waits_is_placed_by_a_fresh_answer(rig, monkeypatch):
    monkeypatch.setattr(service, "REFRESH_SECONDS", 0)
    await rig.start()
    streams = [Stream(rig, member(name, max_running=1)) for name in ("u1", "u2")]
    await rig.settled(2, 0)
    *running, waiting = rig.route([1]), rig.route([2]), rig.route(prompt(1))
    await rig.placement(running[1])
    streams[1].beat({"tier": "host", "stored": hashes(1)})
    await rig.settled(2, 4)
    streams[0].member.load.pages_cached = 1
    streams[0].beat()
    await until(lambda: any(each.need.answer.holders for each in rig.scheduler._queue))
    for number in running:
        rig.release(number)
    assert (await rig.placement(waiting)).decode.id == "u2"


async def test_a_frozen_store_is_waited_for_once_and_used_again_when_it_thaws(rig, monkeypatch):
    await rig.start()
    Stream(rig, member("u1"))
    Stream(rig, member("u2", running=1), pool=hashes(9))
    await rig.settled(2, 4)
    with monkeypatch.context() as patch:
        patch.setattr(lookups, "DEADLINE_SECONDS", DEADLINE)
        rig.store.thawed.clear()
        began = time.monotonic()
        assert await rig.worker_for(prompt(1)) == "u1"
        assert DEADLINE / 2 < time.monotonic() - began < 1
    assert [await rig.worker_for(prompt(number)) for number in (1, 2, 3)] == ["u1"] * 3
    rig.store.thawed.set()
    await rig.settled(2, 4)
    assert rig.store.queries == 1
    assert await rig.worker_for(prompt(9)) == "u2"


@pytest.mark.slow
async def test_a_store_that_stays_slow_is_tried_less_and_less_often(rig, monkeypatch):
    await rig.start()
    for name in ("u1", "u2"):
        Stream(rig, member(name))
    await rig.settled(2, 0)
    monkeypatch.setattr(lookups, "DEADLINE_SECONDS", DEADLINE)
    rig.store.delay = 2 * DEADLINE
    for number in range(100):
        assert await rig.worker_for(prompt(number))
    assert 2 <= rig.store.queries <= 8


async def test_a_store_dies_under_a_lookup_and_its_successor_learns_all_from_the_workers(rig, monkeypatch):
    monkeypatch.setattr(prefixes, "LAG_SECONDS", 0)
    await rig.start()
    Stream(rig, member("u1"))
    Stream(rig, member("u2", running=1), pool=hashes(1))
    await rig.settled(2, 4)
    assert await rig.worker_for(prompt(1)) == "u2"
    rig.store.thawed.clear()
    number = rig.route(prompt(1))
    await until(lambda: rig.store.queries == 2)
    await rig.store_server.stop()
    assert (await rig.placement(number)).decode.id == "u2"
    rig.release(number)

    await rig.start_store()
    Stream(rig, member("u1"))
    await rig.settled(1, 0)
    assert await rig.worker_for(prompt(1)) == "u2"  # this store has not heard from it, so the estimate stands
    Stream(rig, member("u2", running=1), host=hashes(2))
    await rig.settled(2, 4)
    assert [await rig.worker_for(prompt(number)) for number in (1, 2)] == ["u1", "u2"]
