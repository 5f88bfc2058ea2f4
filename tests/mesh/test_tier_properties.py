"""Aborts, evictions, flushes and new weights, in the middle of loads and writes.

New weights give other KV, so a page from before would change a stream, as one that was reused too early would.
"""

import asyncio
import random
import threading
from collections import Counter

import pytest

from kvbaton.worker.kv_tiers import storage_tier
from kvbaton.worker.kv_tiers.disk import DiskStorage
from tests import toy_model
from tests.mesh.rig import eventually
from tests.mesh.test_tiers import ROOMY, history, stored

HOST_PAGES = 200


class Mischief:
    def __init__(self, rig, seed):
        self.rig, self.rng, self.seen = rig, random.Random(seed), Counter()
        self.loop, self.doomed = asyncio.get_running_loop(), []
        self.writes = threading.Event()
        self.writes.set()

    def during(self, name, call):
        """Something happens on the event loop after the call has been made, and before it moves its bytes."""

        def disturbed(*given, **options):
            asyncio.run_coroutine_threadsafe(self.strike(name), self.loop).result(10)
            return call(*given, **options)

        return disturbed

    def held(self, call):
        def write(*given):
            self.seen["update in a write"] += not self.writes.is_set()
            self.writes.wait(10)
            return call(*given)

        return write

    async def strike(self, name):
        rng = self.rng
        if self.doomed and name != "save":
            self.seen["abort in a load"] += 1
            self.doomed.pop().close()
        if rng.random() < 0.15 and self.rig.workers:
            self.seen["eviction in a read"] += 1
            victim = rng.choice(list(self.rig.workers.values()))
            host, cache = victim.hosts[0], victim.caches[0]
            taken = host.take(rng.randint(0, host.available))
            victim.model.host.values[taken] = -9
            host.allocator.give_back(taken)
            taken = cache.allocate(rng.randint(0, cache.available))
            for page in taken:
                victim.model.memory[page] = [-9] * 4
            cache.allocator.give_back(taken)
        await asyncio.sleep(0.001)

    async def request(self):
        rng = self.rng
        stream = self.rig.submit(history(rng.randrange(2)) + history(rng.random(), rng.randrange(9)), 3)
        if rng.random() < 0.6:
            await self.rig.read(stream)
        else:
            self.doomed.append(stream)


@pytest.mark.parametrize(
    ("stores", "seed"),
    [
        ("full", 0),
        *(
            pytest.param(kind, seed, marks=pytest.mark.slow)
            for kind in toy_model.kv_specs(1)
            for seed in (1, 2, 3)
        ),
    ],
)
async def test_every_stream_is_right_and_nothing_leaks(rig, tmp_path, monkeypatch, source, stores, seed):
    mischief = Mischief(rig, seed)
    monkeypatch.setattr(storage_tier, "_BATCH_BYTES", 40 * 32)
    monkeypatch.setattr(DiskStorage, "read", mischief.during("disk", DiskStorage.read))
    monkeypatch.setattr(DiskStorage, "write", mischief.held(DiskStorage.write))
    options = {"host_pages": HOST_PAGES, "disk_cache": str(tmp_path), "stores": stores, "pages": 200}
    await rig.start("p1", "d1", "u1", **ROOMY | options)
    workers = list(rig.workers.values())
    for each in workers:
        copy, host = each.model.host.copy, each.model.host
        host.copy = lambda pairs, save, copy=copy: mischief.during("save" if save else "load", copy)(
            pairs, save=save
        )
        each.model.write = mischief.during("peer", each.model.write)
    for turn in range(1, 21):
        forgetful = mischief.rng.sample(workers, 2)
        source.worker = None if turn % 2 else next(each for each in workers if each not in forgetful)
        for each in forgetful:
            each.caches[0].flush()
            each.hosts[0].flush()
        await asyncio.gather(*(mischief.request() for _ in range(3)))
        if turn % 10 == 0:
            while mischief.doomed:
                mischief.doomed.pop().close()
            await stored(rig)
            mischief.writes.clear()
            held = mischief.seen["update in a write"]
            while mischief.seen["update in a write"] == held:
                await rig.read(rig.submit(history(0) + history(mischief.rng.random(), 40), 3))
            await eventually(lambda: all(each.connections.idle for each in workers))
            monkeypatch.setattr(toy_model, "WEIGHTS", turn)
            for each in workers:
                each.worker.tiers.set_weights({"weights": str(turn)})
            mischief.writes.set()
            await rig.read(rig.submit(history(0), 3))
    await rig.assert_clean()
    await eventually(lambda: all(each.hosts[0].available == HOST_PAGES for each in workers))
    seen = sum((Counter(each.hits) for each in workers), mischief.seen)
    assert seen["abort in a load"] and seen["eviction in a read"] and seen["disk"] + seen["peer"], seen
