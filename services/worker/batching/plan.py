"""Fills a step with rows, and gives each the pages that it grows into."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..cache.footprint import WINDOW_LEAD
from ..cache.prefix import PageCache
from ..cache.snapshots import Snapshot
from . import tails
from .admission import missing_pages
from .sequence import Sequence, State
from .step import PENDING, PageWrite, Row, Scoring, Seat, Step


@dataclass(frozen=True)
class Limits:
    max_running: int
    chunk_tokens: int
    reserve_tokens: int
    host_pages: int
    whole: bool = False  # a prompt cannot be cut into chunks


@dataclass(slots=True)
class Plan:
    """A step in flight, and whose it is."""

    step: Step = field(default_factory=Step)
    sequences: list[Sequence] = field(default_factory=list)  # one for each row
    seated: list[Sequence] = field(default_factory=list)  # those of them whose first step it is
    swapping: list[Sequence] = field(default_factory=list)  # or being restored
    snapshots: list[Snapshot] = field(default_factory=list)  # that it copies to or from


def fill(plan: Plan, admitted: Collection[Sequence], cache: PageCache, limits: Limits) -> None:
    """Rows of one token go first, so that a long prompt delays running streams by one chunk at most."""
    ready = [each for each in admitted if each.resident and each.planned < each.known < each.end]
    ready.sort(key=lambda each: each.known - each.planned > 1)
    budget, footprint = limits.chunk_tokens, cache.footprint
    for sequence in ready:
        size = min(sequence.known - sequence.planned, budget)
        if not size or (limits.whole and size < sequence.known):
            break
        if footprint.window_lanes:
            size = min(size, max(0, WINDOW_LEAD - (sequence.planned - sequence.computed)))
        if sequence.snapshots_at:
            size = min(size, sequence.snapshots_at[-1] - sequence.planned)
        grows = footprint.has_tail or sequence.planned + size > len(sequence.pages) * footprint.page_size
        while (
            grows
            and size
            and sum(missing_pages(sequence, sequence.planned + size, footprint)) > cache.available
        ):
            size //= 2
        if size > 1 or (size and not (plan.step.rows and plan.step.rows[-1].size > 1)):
            _add_row(sequence, size, grows, plan, cache)
            budget -= size


def _add_row(sequence: Sequence, size: int, grows: bool, plan: Plan, cache: PageCache) -> None:
    step, start = plan.step, sequence.planned
    if grows or sequence.state is State.WAITING:
        _give_pages(sequence, start + size, plan, cache)
    if sequence.snapshots_at and sequence.snapshots_at[-1] == start + size:
        plan.snapshots += filter(None, [tails.take_snapshot(sequence, cache, step)])
    samples = start + size == sequence.known
    if sequence.logprobs and sequence.unscored <= start + size:
        first, sequence.unscored = sequence.unscored, start + size + 1
        known = sequence.tokens[first : sequence.unscored - samples]
        step.scorings.append(Scoring(len(step.rows), first - 1 - start, known, samples, sequence.logprobs))
    step.rows.append(Row(sequence.slot, start, size, samples))
    step.tokens += sequence.tokens[start : start + size] or [PENDING]
    plan.sequences.append(sequence)
    sequence.planned += size
    sequence.pending += samples
    sequence.steps += 1


def _give_pages(sequence: Sequence, tokens: int, plan: Plan, cache: PageCache) -> None:
    """Those that it lacks for this many tokens, and with its first step, its seat."""
    step, known = plan.step, len(sequence.pages)
    full, tail = missing_pages(sequence, tokens, cache.footprint)
    sequence.pages += cache.allocate(full)
    sequence.tail += cache.allocate(tail)
    if sequence.state is State.WAITING:
        known = sequence.tail_listed = 0
        seat = Seat(
            sequence.slot, sequence.sampling, sequence.tokens[:], sequence.prompt_length, sequence.extras
        )
        step.seats.append(seat)
        plan.seated.append(sequence)
    if len(sequence.pages) > known:
        step.page_writes.append(PageWrite(sequence.slot, known, sequence.pages[known:]))
    if sequence.tail:
        step.page_writes += tails.list_tail(sequence, cache.footprint, tokens)
