"""Runs the real planner without a model, to count the steps and pages that prompts take."""

from typing import NamedTuple

from kvbaton.worker.batching.batch_builder import Limits
from kvbaton.worker.batching.scheduler import Scheduler
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.sequence import Sequence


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
