"""Simulate multi-turn chat on a large fleet with the real queue and placement code, beside round robin.

Each simulated worker has the real radix cache, so a hit is one that the worker would have had.
"""

import argparse
import heapq
import json
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle
from typing import Any

from kvbaton.cluster.prefix_hash import block_hashes
from kvbaton.scheduler.queueing.queue import Queue
from kvbaton.scheduler.queueing.ticket import Ticket
from kvbaton.scheduler.routing.fleet import Fleet
from kvbaton.scheduler.routing.placement import Choice, Need, Placer
from kvbaton.v1.mesh_pb2 import Member
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec

PAGE_SIZE = 64
PREFILL_TOKENS_PER_SECOND, DECODE_TOKENS_PER_SECOND = 40_000, 100  # the second is for each stream


@dataclass(frozen=True)
class Traffic:
    """The size of the simulated fleet and of its chat workload."""

    workers: int = 1000  # a quarter of them prefill
    pool_tokens: int = 200_000
    conversations: int = 10_000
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
        )
        for index in range(traffic.workers)
    ]


def use_cache(cache: RadixCache, tokens: list[int], then: list[int]) -> int:
    """Serve a prompt, leave it in the cache with what followed, and return the tokens that were cached."""
    path, whole = cache.match("", tokens), tokens + then
    cache.share(path)
    cache.release(
        "", whole, len(whole), path + cache.allocate(len(whole) // PAGE_SIZE + 1 - len(path)), len(path)
    )
    return len(path) * PAGE_SIZE


def simulate(traffic: Traffic, *, round_robin: bool) -> dict[str, Any]:
    rng, fleet, members = random.Random(0), Fleet(), make_fleet(traffic)
    for member in members:
        fleet.update(member)
    queue: Queue[None] = Queue(fleet, Placer(0, random.Random(0)), limit=1 << 30)
    caches = {member.peer.id: RadixCache(member.pages, KVCacheSpec(PAGE_SIZE)) for member in members}
    (group,) = fleet.groups({})
    rotations = [cycle(pool.ready) for pool in (group.prefill, group.generating)]

    def words(low: int, high: int) -> list[int]:
        return rng.choices(range(256), k=rng.randint(low, high))

    def place(need: Need, now: float) -> tuple[Any, Any, Choice | None]:
        if round_robin:
            return next(rotations[0]), next(rotations[1]), None
        queue.add(Ticket(need, {}, "", 0, now, None))
        ((_, choice),) = queue.serve(rooms=True)
        assert isinstance(choice, Choice)
        return choice.prefill, choice.decode, choice

    systems = [words(300, 700) for _ in range(traffic.system_prompts)]
    order: Iterator[int] = count()
    events: list[tuple[float, int, str, Any]] = [
        (rng.uniform(0, 20), next(order), "turn", (rng.choice(systems), traffic.turns))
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
            need = Need(len(prompt), len(answer), block_hashes("", prompt))
            began = time.process_time()
            prefill, decode, choice = place(need, now)
            seconds += time.process_time() - began
            cached = use_cache(caches[prefill.incarnation], prompt, [])
            present = use_cache(caches[decode.incarnation], prompt, answer)
            totals.update(placements=1, tokens=len(prompt), cached=cached, present=present)
            served[decode.incarnation] += 1
            prefilled = now + (len(prompt) - cached) / PREFILL_TOKENS_PER_SECOND
            done = prefilled + len(answer) / DECODE_TOKENS_PER_SECOND
            if choice:
                heapq.heappush(events, (prefilled, next(order), "prefilled", (choice, [])))
                heapq.heappush(
                    events, (done, next(order), "done", (choice, block_hashes("", prompt + answer)))
                )
            if turns > 1:
                heapq.heappush(
                    events, (done + rng.uniform(1, 10), next(order), "turn", (prompt + answer, turns - 1))
                )
        else:
            began = time.process_time()
            if kind == "prefilled":
                subject[0].end_prefill()
            else:
                subject[0].end()
                subject[0].decode.remember(subject[1])
            seconds += time.process_time() - began
    figures = {
        "prefill_hit_rate": totals["cached"] / totals["tokens"],
        "decode_hit_rate": totals["present"] / totals["tokens"],
        "busiest_decode_over_mean": max(served.values()) * len(group.generating.ready) / totals["placements"],
    }
    return figures if round_robin else figures | {"placements_per_second": totals["placements"] / seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=Traffic.workers)
    parser.add_argument("--conversations", type=int, default=Traffic.conversations)
    traffic = Traffic(**vars(parser.parse_args()))
    for name, round_robin in (("kvbaton", False), ("round robin", True)):
        print(name, json.dumps(simulate(traffic, round_robin=round_robin)), flush=True)


if __name__ == "__main__":
    main()
