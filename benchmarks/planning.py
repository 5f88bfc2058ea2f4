"""Runs the real planner without a model, to count the steps and pages that prompts take."""

from typing import NamedTuple

from kvbaton.worker.batching.plan import Limits
from kvbaton.worker.batching.planner import Planner
from kvbaton.worker.batching.sequence import Sequence
from kvbaton.worker.cache.footprint import Footprint
from kvbaton.worker.cache.prefix import PageCache


class Counts(NamedTuple):
    steps: int
    most_held: int  # pages, by all sequences at once
    cached: int  # pages, at the end


def prefill(footprint: Footprint, pages: int, lengths: list[int], chunk_tokens: int = 8192) -> Counts:
    """With two steps in flight, as in the engine."""
    planner, steps, most_held = Planner(PageCache(pages, footprint), Limits(256, chunk_tokens, 512, 0)), 0, 0
    for index, length in enumerate(lengths):
        planner.add(Sequence(str(index), [index] * length, length, length + 1))
    while not planner.idle:
        while len(planner.in_flight) < 2 and planner.plan():
            steps += 1
        most_held = max(most_held, sum(each.held for each in planner.admitted))
        for sequence in planner.commit([0] * len(planner.in_flight[0].sequences)):
            planner.remove(sequence)
    return Counts(steps, most_held, planner.cache.cached)
