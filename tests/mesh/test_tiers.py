"""A history comes back from every tier, and whatever goes wrong with a tier costs only a miss."""

import asyncio
import random
import threading

import pytest

from kvbaton.v1.admin_pb2 import FlushCacheRequest
from kvbaton.worker import metrics
from kvbaton.worker.kv_tiers import accounts
from kvbaton.worker.kv_tiers.disk import DiskStorage
from kvbaton.worker.kv_tiers.lender import Lender
from tests.mesh.rig import eventually
from tests.toy_model import kv_specs

LENGTH = 301  # its last snapshot and its last full page but one end at 296
ROOMY = {"pages": 170, "chunk": 128, "reserve_tokens": 0, "host_pages": 2000}


def history(seed, length=LENGTH):
    return random.Random(seed).choices(range(1000), k=length)


async def turn(rig, prompt, max_tokens=2, **fields):
    """Returns the tokens that were computed for it, on all workers."""
    before = sum(each.model.computed_tokens for each in rig.workers.values())
    await rig.read(rig.submit(prompt, max_tokens, **fields))
    await eventually(lambda: all(each.scheduler.idle for each in rig.workers.values()))
    return sum(each.model.computed_tokens for each in rig.workers.values()) - before


async def evict(rig):
    """Push everything out of the pools, as other conversations do."""
    for seed in range(4):
        await turn(rig, history(f"{rig.count} {seed}"))
    for parts in rig.workers.values():
        for connector in (each.connector for each in parts.worker.tiers._hosts):
            connector.saver.save(connector.cache.cool(connector.cache.total))
            await eventually(lambda connector=connector: not connector.saver.saving)
            connector.cache.flush()


async def heard():
    """Wait for the next heartbeats to reach the index and the scheduler, whose timers run on this event loop too."""
    for _ in range(25):
        await asyncio.sleep(0.01)


async def stored(rig):
    for parts in rig.workers.values():
        await parts.worker.tiers.finish_writing(10)


async def replace(rig, old, new, **options):
    await rig.kill(old)
    await rig.add(new, **options)
    await eventually(
        lambda: not rig.dispatcher.fleet.stand_in and rig.dispatcher.fleet.workers == len(rig.workers)
    )
    await turn(rig, [1, 2, 3])  # once this is placed, the scheduler knows of the change
    return rig.workers[new]


async def lender_and_borrower(rig, source, **options):
    """Only the lender has history 0, and only the borrower takes requests."""
    await rig.start("u1", **ROOMY | options)
    await turn(rig, history(0))
    borrower, source.worker = await rig.add("u2", **ROOMY | options), rig.workers["u1"]
    source.worker.reconciler.drain()
    await eventually(lambda: rig.dispatcher.fleet.workers == 1 and borrower.report().transport == "grpc")
    await heard()
    return source.worker, borrower


@pytest.mark.parametrize("stores", kv_specs(1))
async def test_histories_that_outgrow_the_pool_are_computed_once(rig, stores):
    await rig.start("p1", "d1", stores=stores, **ROOMY)
    prompts = [history(seed) for seed in range(4)]
    assert [await turn(rig, each) for each in prompts] == [LENGTH + 1] * 4
    again = [await turn(rig, [*each, 7]) for each in prompts]
    assert max(again) <= 7
    if stores == "sliding":  # whose snapshots are so small that the pool has kept them
        await evict(rig)
    before = rig.workers["p1"].model.computed_tokens
    await rig.read_all([rig.submit([*each, 8], 5) for each in prompts])  # at once, so in the background
    assert rig.workers["p1"].model.computed_tokens - before <= 4 * 6
    assert rig.workers["p1"].hits["host"] > 3 * 290
    await rig.assert_clean()


async def test_the_pool_and_host_memory_hold_different_pages(rig):
    await rig.start("u1", **ROOMY | {"pages": 400, "host_pages": 400})
    prompts = [history(seed) for seed in range(8)]  # 600 pages
    for each in prompts:
        await turn(rig, each)
    assert [await turn(rig, each) for each in prompts] == [2] * 8


async def test_decode_reads_only_what_its_own_host_memory_lacks(rig):
    await rig.start("p1", "d1", **ROOMY)
    await turn(rig, history(0))
    await evict(rig)
    received = rig.workers["d1"].report().load.pages_received
    await turn(rig, history(0) + history(1, 19))
    assert rig.workers["d1"].report().load.pages_received - received == 5


@pytest.mark.parametrize("checksums", [True, False])
async def test_prefill_reads_what_decode_generated(rig, checksums):
    await rig.start("p1", "d1", **ROOMY | {"pages": 300}, checksums=checksums)
    answer = await rig.read(rig.submit(history(0), 200))
    await eventually(lambda: rig.workers["d1"].scheduler.idle)
    assert await turn(rig, history(0) + answer.got + [5, 6, 7]) == 5
    assert rig.workers["p1"].hits == {"pool": 300, "peer": 200}
    await rig.assert_clean()


@pytest.mark.parametrize("path", ["grpc", "cuda_ipc"])
async def test_decode_lends_the_history_from_host_memory_in_a_pool_that_holds_it_only_once(rig, path):
    await rig.start("p1", "d1", **ROOMY | {"pages": 160})
    answer = await rig.read(rig.submit(history(0), 240))
    await evict(rig)
    await heard()
    decode = rig.workers["d1"]
    decode.worker.peers.path, received = path, decode.report().load.pages_received
    assert await turn(rig, history(0) + answer.got + [5, 6, 7]) == 5
    assert decode.report().load.pages_received - received == 1


async def test_requests_that_come_together_load_their_common_prefix_once(rig):
    await rig.start("u1", **ROOMY | {"pages": 400})
    await turn(rig, history(0))
    await evict(rig)
    await rig.read_all([rig.submit([*history(0), each], 2) for each in range(4)])
    assert rig.workers["u1"].hits == {"host": 300, "pool": 900}


@pytest.mark.parametrize("held_in", ["pool", "host"])
@pytest.mark.parametrize("stores", kv_specs(1))
async def test_a_new_worker_starts_warm(rig, stores, held_in):
    await rig.start("u1", stores=stores, **ROOMY)
    await turn(rig, history(0))
    if held_in == "host":
        await evict(rig)
    new = await rig.add("u2", stores=stores, **ROOMY)
    rig.workers["u1"].reconciler.drain()
    await eventually(lambda: rig.dispatcher.fleet.workers == 1 and new.report().transport == "grpc")
    await heard()
    assert await turn(rig, history(0)) <= 6
    assert new.hits == {"peer": 300 if stores == "full" else 296}
    await rig.assert_clean()


async def test_a_failover_reads_the_prompt_from_the_worker_that_survives(rig):
    await rig.start("u1", **ROOMY | {"pages": 400})
    await turn(rig, history(0))
    survivor = rig.workers["u1"]
    await rig.add("u2", **ROOMY | {"pages": 400}, delay=0.005)
    survivor.reconciler.drain()
    await eventually(lambda: rig.dispatcher.fleet.workers == 1)
    await heard()
    stream = await rig.read(rig.submit(history(0), 400), 3)
    heir = await rig.add("u3", **ROOMY | {"pages": 400})
    await rig.kill("u2")
    await rig.read(stream)
    assert heir.hits == {"peer": 300}


async def test_the_index_is_rebuilt_when_the_kv_store_restarts(rig):
    await rig.start("u1", **ROOMY)
    await turn(rig, history(0))
    for service in ("scheduler0", "kvstore0"):  # the scheduler's own estimates go too
        await rig.kill(service)
    await eventually(rig._connected)
    for service in ("kvstore0", "scheduler0"):
        rig._tasks[service] = asyncio.create_task(rig._starts[service]())
    new = await rig.add("u2", **ROOMY)
    await eventually(lambda: rig._connected() and rig.dispatcher.fleet.workers == 2)
    rig.workers["u1"].reconciler.drain()
    await eventually(lambda: rig.dispatcher.fleet.workers == 1)
    await heard()
    assert await turn(rig, history(0)) == 2 and new.hits == {"peer": 300}


@pytest.mark.parametrize("fault", ["stale", "damaged", "frozen", "killed", "full"])
async def test_a_lender_that_fails_costs_a_miss(rig, source, monkeypatch, fault):
    monkeypatch.setattr(accounts, "_UNMEASURED", 0.5)
    lender, borrower = await lender_and_borrower(rig, source)
    mismatches = metrics.CHECKSUM_MISMATCHES._value.get()
    if fault == "stale":
        lender.caches[0].flush()
        lender.hosts[0].flush()
    elif fault == "full":
        lender.scheduler.kv.reservations.fits = lambda *_: False
    borrower.model.damage = fault == "damaged"
    if fault in ("frozen", "killed"):
        borrower.model.landing_gate.clear()
    stream = rig.submit(history(0), 2)
    if fault == "killed":
        await eventually(lambda: borrower.model.landing)
        await rig.kill("u1")
    if fault == "frozen":
        await eventually(lambda: borrower.scheduler.kv.reservations.quarantined == 75)
    borrower.model.landing_gate.set()
    await rig.read(stream)
    assert fault == "killed" or (borrower.hits, borrower.model.computed_tokens) == ({}, LENGTH + 1)
    assert metrics.CHECKSUM_MISMATCHES._value.get() - mismatches == (fault == "damaged")
    await rig.assert_clean()


@pytest.mark.parametrize("fault", ["killed", "drained", "link dropped", "asleep"])
async def test_a_lender_that_goes_before_it_answers_costs_a_miss(rig, source, monkeypatch, fault):
    lender, borrower = await lender_and_borrower(rig, source)
    asked = asyncio.Event()

    async def never(*_):
        asked.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(Lender, "_has_room", never)
    stream, peers, peer = rig.submit(history(0), 2), borrower.worker.peers, lender.report().peer
    await asked.wait()
    if fault == "link dropped":
        peers.drop(peer, peers.link(peer))
    elif fault == "asleep":
        await lender.worker.peers.withdraw()
    else:
        await (rig.kill if fault == "killed" else rig.drain)("u1")
    await asyncio.wait_for(rig.read(stream), 5)
    source.worker = None
    await rig.assert_clean()


@pytest.mark.parametrize("tier", ["peer", "disk"])
async def test_requests_that_come_together_read_their_common_prefix_once(rig, source, tmp_path, tier):
    options = {"pages": 700, "disk_cache": str(tmp_path) if tier == "disk" else None}
    _, worker = await lender_and_borrower(rig, source, **options)
    if tier == "disk":
        source.worker = None
        await stored(rig)
        await rig.kill("u1")
        worker = await replace(rig, "u2", "u3", **ROOMY | options)
    await rig.read_all([rig.submit([*history(0), each], 2) for each in range(8)])
    assert {each.name: each.bytes_read for each in worker.report().load.tiers}[tier] == 75 * 32


async def test_a_storage_may_raise_anything(rig, tmp_path, monkeypatch):
    await rig.start("u1", **ROOMY, disk_cache=str(tmp_path))
    monkeypatch.setattr(DiskStorage, "find", lambda *_: [][0])
    assert await turn(rig, history(0)) == LENGTH + 1
    await stored(rig)
    await rig.assert_clean()


async def test_a_link_that_is_slower_than_computing_is_not_used(rig, source):
    lender, borrower = await lender_and_borrower(rig, source)
    borrower.worker.engine.token_seconds = 1e-6
    assert await turn(rig, history(0)) == LENGTH + 1
    borrower.caches[0].flush()
    borrower.hosts[0].flush()
    borrower.worker.engine.token_seconds = 1e-3
    assert await turn(rig, history(0)) == 2 and lender.clean


@pytest.mark.parametrize("stores", kv_specs(1))
async def test_a_history_comes_back_from_disk_after_a_kill(rig, tmp_path, stores):
    options = ROOMY | {"stores": stores, "disk_cache": str(tmp_path)}
    await rig.start("p1", "d1", **options)
    await turn(rig, history(0))
    await stored(rig)
    await replace(rig, "d1", "d2", **options)
    prefill = await replace(rig, "p1", "p2", **options)
    assert await turn(rig, history(0)) <= 6
    assert prefill.hits == {"disk": 300 if stores == "full" else 296}
    assert await turn(rig, history(0), cache_salt="another tenant") == LENGTH + 1


async def test_a_host_cache_smaller_than_a_prefix_passes_all_of_it_to_the_disk(rig, tmp_path):
    await rig.start("u1", **ROOMY | {"host_pages": 10, "disk_cache": str(tmp_path)})
    await turn(rig, history(0))
    await stored(rig)
    assert {each.name: each.pages_used for each in rig.workers["u1"].report().load.tiers}["disk"] == 75


async def test_a_flush_reaches_every_tier_and_a_disk_that_was_away(rig, tmp_path):
    here, away = (ROOMY | {"disk_cache": str(tmp_path / name)} for name in "ab")
    await rig.start("u1", **away)
    await turn(rig, history(0))
    await stored(rig)
    worker = await replace(rig, "u1", "u2", **here)
    await turn(rig, history(0))
    await evict(rig)
    await stored(rig)
    await rig.dispatcher.admin.FlushCache(FlushCacheRequest(), None)
    assert {each.pages_used for each in worker.report().load.tiers} == {0}
    assert await turn(rig, history(0)) == LENGTH + 1
    await replace(rig, "u2", "u3", **away)
    assert await turn(rig, history(0)) == LENGTH + 1
    await stored(rig)
    await replace(rig, "u3", "u4", **away)
    assert await turn(rig, history(0)) == 2


@pytest.mark.parametrize("fault", ["damaged", "find", "read", "write"])
async def test_a_disk_that_is_damaged_or_hangs_costs_a_miss(rig, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(accounts, "_UNMEASURED", 0.3)
    options, gate, calls = ROOMY | {"disk_cache": str(tmp_path)}, threading.Event(), []
    await rig.start("u1", **options)
    for seed in (0, 1):
        await turn(rig, history(seed))
    await stored(rig)
    worker = await replace(rig, "u1", "u2", **options)
    if fault == "damaged":
        with (tmp_path / "unified-0" / "pages").open("r+b") as file:
            file.write(b"\xff")
    else:
        call = getattr(DiskStorage, fault)
        monkeypatch.setattr(DiskStorage, fault, lambda *given: calls.append(gate.wait(30)) or call(*given))
    try:
        assert await turn(rig, history(2 if fault == "write" else 0)) == LENGTH + 1
        assert await turn(rig, history(1)) == (LENGTH + 1 if fault in ("find", "read") else 2)
        assert not calls
    finally:
        gate.set()
    await stored(rig)
    await eventually(lambda: worker.hosts[0].available == 2000)
    worker.caches[0].flush()
    worker.hosts[0].flush()
    assert await turn(rig, history(2 if fault == "write" else 0)) == 2
