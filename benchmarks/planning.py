"""Runs the batch scheduler without a model: `python -m benchmarks.planning` prints its CPU time for a step."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from kvbaton.worker.batching.batch_builder import BatchBuilder, Limits
from kvbaton.worker.batching.scheduler import ModelRunnerOutput, Scheduler
from kvbaton.worker.kvcache.manager import KVCacheManager
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.sequence import Request, Sequence
from kvbaton.worker.speculative.policy import SpeculativeBuilder, propose_on_device


class Counts(NamedTuple):
    """What computing some prompts took."""

    steps: int
    most_held: int  # pages, by all sequences at once
    cached: int  # pages, at the end


def _scheduler(
    kv_spec: KVCacheSpec, pages: int, lengths: list[int], new_tokens: int, chunk: int, drafts: int = 0
) -> Scheduler:
    kv = KVCacheManager(
        RadixCache(pages, kv_spec), [], num_slots=256, reserve_tokens=512, snapshot_spacing=chunk
    )
    builder = BatchBuilder(kv, Limits(chunk))
    if drafts:
        builder = SpeculativeBuilder(builder, propose_on_device, drafts, None, chains=True)
    scheduler = Scheduler(kv, builder)
    for index, length in enumerate(lengths):
        scheduler.add(Sequence(Request(str(index), length, length + new_tokens), [index] * length))
    return scheduler


def _finish_step(scheduler: Scheduler) -> Iterable[Sequence]:
    output = ModelRunnerOutput([0] * len(scheduler.in_flight[0].sequences), [], [])
    return scheduler.update_from_output(output).new_tokens


def prefill(kv_spec: KVCacheSpec, pages: int, lengths: list[int], chunk_tokens: int = 8192) -> Counts:
    """The steps and pages that these prompts take, with two steps in flight as in the engine."""
    scheduler, steps, most_held = _scheduler(kv_spec, pages, lengths, 1, chunk_tokens), 0, 0
    while not scheduler.idle:
        while len(scheduler.in_flight) < 2 and scheduler.schedule():
            steps += 1
        most_held = max(most_held, sum(each.num_pages for each in scheduler.admitted))
        for sequence in _finish_step(scheduler):
            scheduler.remove(sequence)
    return Counts(steps, most_held, scheduler.kv.cache.cached)


def decode(kv_spec: KVCacheSpec, batch_size: int, drafts: int = 0, steps: int = 400) -> float:
    """The CPU seconds that it takes to schedule one decode step and to take its output."""
    lengths = [20 + index % 16 for index in range(batch_size)]
    scheduler = _scheduler(kv_spec, 200_000, lengths, 10**6, 8192, drafts)
    began = time.process_time()
    for _ in range(steps):
        while len(scheduler.in_flight) < 2 and scheduler.schedule():
            pass
        _finish_step(scheduler)
    return (time.process_time() - began) / steps


CASES: dict[str, tuple[KVCacheSpec, int, int]] = {  # the spec, the batch size and the draft tokens
    "1 sequence": (KVCacheSpec(16), 1, 0),
    "32 sequences": (KVCacheSpec(16), 32, 0),
    "256 sequences": (KVCacheSpec(16), 256, 0),
    "32 sequences, sliding window": (KVCacheSpec(16, window=128, window_groups=5), 32, 0),
    "32 sequences, Mamba": (KVCacheSpec(16, state_pages=8), 32, 0),
    "8 sequences, 3 draft tokens": (KVCacheSpec(16), 8, 3),
}

if __name__ == "__main__":
    for name, case in CASES.items():
        print(f"{name:32}{1e6 * min(decode(*case) for _ in range(5)):8.1f} µs a step")
