"""Runs the batch scheduler without a model: `python -m benchmarks.planning` prints its CPU time for a step."""

import time
from typing import NamedTuple

from kvbaton.worker.batching.batch_builder import Limits
from kvbaton.worker.batching.scheduler import Scheduler
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.sequence import Sequence
from kvbaton.worker.speculative.policy import Speculation


class Counts(NamedTuple):
    steps: int
    most_held: int  # pages, by all sequences at once
    cached: int  # pages, at the end


def prefill(kv_spec: KVCacheSpec, pages: int, lengths: list[int], chunk_tokens: int = 8192) -> Counts:
    """With two steps in flight, as in the engine."""
    scheduler, steps, most_held = (
        Scheduler(RadixCache(pages, kv_spec), Limits(256, chunk_tokens, 512, 0)),
        0,
        0,
    )
    for index, length in enumerate(lengths):
        scheduler.add(Sequence(str(index), [index] * length, length, length + 1))
    while not scheduler.idle:
        while len(scheduler.in_flight) < 2 and scheduler.plan():
            steps += 1
        most_held = max(most_held, sum(each.held for each in scheduler.admitted))
        for sequence in scheduler.commit([0] * len(scheduler.in_flight[0].sequences)):
            scheduler.remove(sequence)
    return Counts(steps, most_held, scheduler.cache.cached)


def decode(kv_spec: KVCacheSpec, batch_size: int, drafts: int = 0, steps: int = 400) -> float:
    """The CPU seconds that it takes to schedule one decode step and to take its output."""
    speculation = Speculation(drafts, drafted=True, backs_off=False) if drafts else None
    scheduler = Scheduler(RadixCache(200_000, kv_spec), Limits(256, 8192, 512, 0), speculation)
    for index in range(batch_size):
        scheduler.add(Sequence(str(index), [index] * (20 + index % 16), 20 + index % 16, 10**6))
    began = time.process_time()
    for _ in range(steps):
        while len(scheduler.in_flight) < 2 and scheduler.plan():
            pass
        scheduler.commit([0] * len(scheduler.in_flight[0].sequences))
    return (time.process_time() - began) / steps


CASES = {
    "1 sequence": (KVCacheSpec(16), 1),
    "32 sequences": (KVCacheSpec(16), 32),
    "256 sequences": (KVCacheSpec(16), 256),
    "32 sequences, sliding window": (KVCacheSpec(16, window=128, window_groups=5), 32),
    "32 sequences, Mamba": (KVCacheSpec(16, state_pages=8), 32),
    "8 sequences, 3 draft tokens": (KVCacheSpec(16), 8, 3),
}

if __name__ == "__main__":
    for name, case in CASES.items():
        print(f"{name:32}{1e6 * min(decode(*case) for _ in range(5)):8.1f} µs a step")
