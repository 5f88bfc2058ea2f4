"""Simulate multi-turn chat on a large fleet with the real queue and placement code.

It compares placement with the KV store's index, by the scheduler's estimates alone, and round robin. Each simulated
worker has the real radix cache, so a hit is one that the worker would have had. Events reach the index at once.
"""

import argparse
import heapq
import json
import random
import time
from collections import Counter, OrderedDict
from collections.abc import Container, Iterator
from dataclasses import dataclass, fields
from functools import partial
from itertools import count, cycle, takewhile
from typing import Any

from kvbaton.cluster.prefix_hash import BLOCK_TOKENS, HOST, INDEX_TOKENS, PEER, POOL, block_hashes, indexed
from kvbaton.config.settings import QueueSettings, TargetSettings
from kvbaton.kvstore.index import Index
from kvbaton.scheduler.queueing.ticket import Ticket
from kvbaton.scheduler.router import Router
from kvbaton.scheduler.routing.candidates import Need
from kvbaton.scheduler.routing.fleet import Visit
from kvbaton.scheduler.routing.placement import Choice
from kvbaton.scheduler.routing.prefixes import IndexAnswer, Reach
from kvbaton.v1.kvstore_pb2 import CacheEvents
from kvbaton.v1.mesh_pb2 import Member
from kvbaton.worker.kvcache.keys import labels
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec

PAGE_SIZE = BLOCK_TOKENS
HOST_COST = 0.08
POLICIES = ("index", "estimates", "round robin")
PREFILL_TOKENS_PER_SECOND, DECODE_TOKENS_PER_SECOND = 40_000, 100  # the second is for each stream


@dataclass(frozen=True)
class Traffic:
    """The size of the simulated fleet and of its chat workload."""

    workers: int = 1000  # a quarter of them prefill
    pool_tokens: int = 200_000
    host_tokens: int = 0
    peer_cost: float = 1.5  # of reading a token from a peer, as a share of computing it
    conversations: int = 10_000
    arrival_seconds: float = 20.0  # over which they begin
    turns: int = 5
    system_prompts: int = 20


def make_fleet(traffic: Traffic) -> list[Member]:
    return [
        Member(
            peer={"id": str(index), "incarnation": str(index)},
            role="ROLE_DECODE" if index % 4 else "ROLE_PREFILL",
            state="WORKER_STATE_READY",
            max_length=traffic.pool_tokens,
            pages=traffic.pool_tokens // PAGE_SIZE,
            page_size=PAGE_SIZE,
            max_running=256,
            reserve_tokens=512,
            prefix_cache=True,
            load={"tiers": [{"name": HOST, "cost": HOST_COST}, {"name": PEER, "cost": traffic.peer_cost}]},
        )
        for index in range(traffic.workers)
    ]


class Caches:
    """One worker's pool, and its host memory, to which it writes all that it computes."""

    def __init__(self, member: Member, traffic: Traffic, index: Index[str]) -> None:
        self._name, self._index, self._host_pages = member.peer.id, index, traffic.host_tokens // PAGE_SIZE
        self._pool = RadixCache(member.pages, KVCacheSpec(PAGE_SIZE))
        self._pool.on_change.append(partial(self._report, POOL))
        self._host: OrderedDict[bytes, None] = OrderedDict()
        index.add(self._name, sparse=False)

    def reach(self, keys: list[bytes]) -> tuple[int, int]:
        """The leading tokens in its pool, and with its host memory too."""
        pool = len(self._pool.match(keys))
        host = pool + len(list(takewhile(self._host.__contains__, keys[pool:])))
        return pool * PAGE_SIZE, host * PAGE_SIZE

    def keep(self, keys: list[bytes]) -> None:
        path = self._pool.match(keys)
        self._pool.share(path)
        self._pool.release(keys, path + self._pool.allocate(len(keys) + 1 - len(path)), len(path))
        if self._host_pages:
            self._report(HOST, [key for key in keys if key not in self._host], [])
            for key in reversed(keys):
                self._host[key] = None
                self._host.move_to_end(key)
            excess = len(self._host) - self._host_pages
            self._report(HOST, [], [self._host.popitem(last=False)[0] for _ in range(excess)])

    def _report(self, tier: str, stored: list[bytes], removed: list[bytes]) -> None:
        self._index.update(
            self._name, [CacheEvents(tier=tier, stored=labels(stored), removed=labels(removed))]
        )


def keys_of(blocks: list[int]) -> list[bytes]:
    """Page keys with the labels of real ones. A page here is one of the scheduler's blocks."""
    ends = set(indexed(blocks))
    return [bytes(32) + each.to_bytes(8) + bytes([each in ends]) for each in blocks]


def ask(index: Index[str], blocks: list[int], now: float, covers: Container[str]) -> IndexAnswer:
    while index.has_work:
        index.work()
    found, others = index.lookup(indexed(blocks))
    holders = {name: Reach(*(each * INDEX_TOKENS for each in depth)) for name, depth in found}
    return IndexAnswer(now, holders, others * INDEX_TOKENS, covers)


def simulate(traffic: Traffic, policy: str) -> dict[str, Any]:
    router = Router[None](QueueSettings(), TargetSettings(), random.Random(0))
    rng, fleet, members = random.Random(0), router.fleet, make_fleet(traffic)
    for member in members:
        fleet.update(member)
    index, round_robin = Index[str](fleet.workers, random.Random(0)), policy == "round robin"
    caches = {member.peer.id: Caches(member, traffic, index) for member in members}
    (group,) = fleet.groups({})
    rotations = [cycle(pool.ready) for pool in (group.prefill, group.generating)]

    def words(low: int, high: int) -> list[int]:
        return rng.choices(range(256), k=rng.randint(low, high))

    def place(need: Need, now: float) -> tuple[Any, Any, Choice | None]:
        if round_robin:
            return next(rotations[0]), next(rotations[1]), None
        router.add(Ticket(need, {}, "", 0, now, None))
        ((_, choice),) = router.serve(now)
        assert isinstance(choice, Choice)
        return choice.prefill, choice.decode, choice

    systems = [words(300, 700) for _ in range(traffic.system_prompts)]
    order: Iterator[int] = count()
    events: list[tuple[float, int, str, Any]] = [
        (rng.uniform(0, traffic.arrival_seconds), next(order), "turn", (rng.choice(systems), traffic.turns))
        for _ in range(traffic.conversations)
    ]
    heapq.heapify(events)
    totals: Counter[str] = Counter()
    served: Counter[str] = Counter()
    seconds = 0.0  # of CPU, inside the scheduler's code
    while events:
        now, _, kind, subject = heapq.heappop(events)
        if kind == "turn":
            history, turns = subject
            prompt, answer = history + words(50, 400), words(100, 300)
            blocks, whole = block_hashes("", prompt), block_hashes("", prompt + answer)
            known = ask(index, blocks, now, fleet.workers) if policy == "index" else None
            need, keys = Need(len(prompt), len(answer), blocks, answer=known), keys_of(blocks)
            began = time.process_time()
            prefill, decode, choice = place(need, now)
            seconds += time.process_time() - began
            in_pool, own = caches[prefill.incarnation].reach(keys)
            source = choice.source if choice else None
            lent = caches[source.worker.incarnation].reach(keys)[1] if source else 0
            cached = max(own, lent) if traffic.peer_cost < 1 else own
            present = caches[decode.incarnation].reach(keys)[1]
            caches[prefill.incarnation].keep(keys)
            caches[decode.incarnation].keep(keys_of(whole))
            totals.update(placements=1, tokens=len(prompt), cached=cached, present=present)
            totals.update(host=own - in_pool, peer=cached - own, needless=bool(source) and lent <= own)
            served[decode.incarnation] += 1
            prefilled = now + (len(prompt) - cached) / PREFILL_TOKENS_PER_SECOND
            done = prefilled + len(answer) / DECODE_TOKENS_PER_SECOND
            if choice:
                heapq.heappush(events, (prefilled, next(order), "prefilled", (choice, [])))
                heapq.heappush(events, (done, next(order), "done", (choice, whole)))
            if turns > 1:
                heapq.heappush(
                    events, (done + rng.uniform(1, 10), next(order), "turn", (prompt + answer, turns - 1))
                )
        else:
            began = time.process_time()
            if kind == "prefilled":
                subject[0].end_prefill(now)
            else:
                subject[0].end(now)
                subject[0].decode.remember(subject[1], Visit(computed=True, ended=now))
            seconds += time.process_time() - began
    figures = {
        "prefill_hit_rate": totals["cached"] / totals["tokens"],
        "hits_from_host": totals["host"] / totals["tokens"],
        "hits_from_peers": totals["peer"] / totals["tokens"],
        "needless_sources": totals["needless"] / totals["placements"],
        "decode_hit_rate": totals["present"] / totals["tokens"],
        "busiest_decode_over_mean": max(served.values()) * len(group.generating.ready) / totals["placements"],
    }
    return figures if round_robin else figures | {"placements_per_second": totals["placements"] / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for each in fields(Traffic):
        parser.add_argument(f"--{each.name.replace('_', '-')}", type=type(each.default), default=each.default)
    traffic = Traffic(**vars(parser.parse_args()))
    for policy in POLICIES:
        figures = {name: round(value, 3) for name, value in simulate(traffic, policy).items()}
        print(policy, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
