"""Fills a step with rows, and gives each the pages that it grows into."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from ..kvcache import hybrid
from ..kvcache.allocator import pages_for
from ..kvcache.radix_cache import RadixCache
from ..kvcache.snapshots import Snapshot
from ..kvcache.spec import WINDOW_LEAD
from ..protocol.scheduler_output import (
    PENDING,
    NewRequestData,
    PageWrite,
    Row,
    ScheduledLogprobs,
    SchedulerOutput,
)
from ..protocol.sequence import Sequence, SequenceState
from ..speculative.policy import MOST_ROWS, Speculation
from .admission import missing_pages
from .prefill_budget import PrefillBudget

# The default of --chunk-tokens on a CPU. It takes even a small model a second, which running streams must not wait.
CPU_CHUNK = 512


@dataclass(frozen=True)
class Limits:
    max_running: int
    chunk_tokens: int
    reserve_tokens: int
    host_pages: int
    whole: bool = False  # a prompt cannot be cut into chunks
    overlaps: bool = True  # whether a sequence can be in a step before its last token is known here
    layers: int = 1
    layerwise_tokens: int = 0
    beside_streams: int = 0  # if not 0, the most tokens of prompts in a step that also decodes


@dataclass(slots=True)
class Plan:
    """A step in flight, and whose it is."""

    step: SchedulerOutput = field(default_factory=SchedulerOutput)
    sequences: list[Sequence] = field(default_factory=list)  # one for each row
    seated: list[Sequence] = field(default_factory=list)  # those of them whose first step it is
    swapping: list[Sequence] = field(default_factory=list)  # or being restored
    snapshots: list[Snapshot] = field(default_factory=list)  # that it copies to or from
    speculative: bool = False  # until its result is known, only a chained step may follow
    lags: Counter[Sequence] = field(default_factory=Counter)  # if chained: wrong guesses in the step before
    asked: list[tuple[Sequence, int]] = field(default_factory=list)  # for each mask ask, with the length then


def unscore(sequence: Sequence, plans: Iterable[Plan]) -> None:
    """What these steps score of it will be dropped, so later ones must score it again."""
    for plan in plans:
        for scoring in plan.step.scorings:
            if plan.sequences[scoring.row] is sequence:
                first = plan.step.rows[scoring.row].start + scoring.offset + 1
                sequence.unscored = min(sequence.unscored, first)


def ready_ones(admitted: Collection[Sequence], limits: Limits, wide_first: bool) -> list[Sequence]:
    """Rows of one token go first, so that a long prompt delays running streams by one chunk at most.

    The prompts of wide calls go before or after all others. Alternate that, and neither kind starves.
    """
    ready = [each for each in admitted if each.resident and each.planned < each.known < each.end]
    ready.sort(key=lambda each: each.known - each.planned > 1 and 1 + (each.wide != wide_first))
    return ready if limits.overlaps else [each for each in ready if not each.pending]


def room_for_guesses(ready: list[Sequence], most: int, cache: RadixCache, limits: Limits) -> int:
    """How many each may have. None while a prompt is computed, or where they could take the pages of a real token."""
    if not ready or ready[-1].known - ready[-1].planned > 1:
        return 0
    most, kv_spec = min(most, min(MOST_ROWS, limits.chunk_tokens) // len(ready) - 1), cache.kv_spec
    pages = len(ready) * (1 + kv_spec.window_groups) * pages_for(most + 1, kv_spec.page_size)
    return most if most > 0 and pages <= cache.available else 0


def may_chain(sequence: Sequence, guesses: int) -> bool:
    """Whether the device can go on from guesses that the host has not seen checked."""
    sampling, output = sequence.sampling, len(sequence.tokens) - sequence.prompt_length
    followed = sampling.grammar or sampling.processor or sequence.logprobs or sampling.penalised
    banning = sampling.stop_token_ids and output < sampling.min_tokens
    return (
        output > 0 and sequence.known + guesses < sequence.end and not (followed or banning or sequence.lent)
    )


def fill_with_guesses(
    plan: Plan, ready: list[Sequence], most: int, source: Speculation, cache: RadixCache
) -> None:
    plan.speculative = True
    for sequence in ready:
        _add_row(sequence, 1, True, plan, cache)
        # A draft has its state only once it has seen an output token. A lent sequence must not hold more pages.
        count = min(most, sequence.end - sequence.known)
        if (
            count
            and len(sequence.tokens) > sequence.prompt_length
            and not (sequence.lent or sequence.probation)
        ):
            for token in source.guess(sequence, count):
                _add_row(sequence, 1, True, plan, cache)
                plan.step.tokens[-1] = token
                plan.step.guesses += 1


def fill(plan: Plan, ready: list[Sequence], cache: RadixCache, limits: Limits) -> None:
    budget, kv_spec = limits.chunk_tokens, cache.kv_spec
    prefill_budget = None
    for sequence in ready:
        size = min(sequence.known - sequence.planned, budget)
        if not size or (limits.whole and size < sequence.known):
            break
        if kv_spec.window_groups:
            size = min(size, max(0, WINDOW_LEAD - (sequence.planned - sequence.computed)))
        if sequence.snapshots_at:
            size = min(size, sequence.snapshots_at[-1] - sequence.planned)
        grows = kv_spec.has_tail or sequence.planned + size > len(sequence.pages) * kv_spec.page_size
        while (
            grows
            and size
            and sum(missing_pages(sequence, sequence.planned + size, kv_spec)) > cache.available
        ):
            size //= 2
        if (size > 1 or sequence.planned < sequence.prompt_length) and not limits.whole:
            if not prefill_budget:
                tokens = limits.beside_streams if plan.step.rows else 0
                prefill_budget = PrefillBudget(limits.chunk_tokens, tokens or budget)
            size = prefill_budget.take(sequence, size)
        if size > 1 or (size and not (plan.step.rows and plan.step.rows[-1].size > 1)):
            _add_row(sequence, size, grows, plan, cache)
            budget -= size


def _add_row(sequence: Sequence, size: int, grows: bool, plan: Plan, cache: RadixCache) -> None:
    step, start = plan.step, sequence.planned
    if grows or sequence.state is SequenceState.WAITING:
        _give_pages(sequence, start + size, plan, cache)
    if sequence.snapshots_at and sequence.snapshots_at[-1] == start + size:
        plan.snapshots += filter(None, [hybrid.take_snapshot(sequence, cache, step)])
    samples = start + size == sequence.known
    if sequence.logprobs and sequence.unscored <= start + size:
        first, sequence.unscored = sequence.unscored, start + size + 1
        known = sequence.tokens[first : sequence.unscored - samples]
        step.scorings.append(
            ScheduledLogprobs(len(step.rows), first - 1 - start, known, samples, sequence.logprobs)
        )
    step.rows.append(Row(sequence.slot, start, size, samples))
    step.tokens += sequence.tokens[start : start + size] or [PENDING]
    plan.sequences.append(sequence)
    sequence.planned += size
    sequence.pending += samples
    sequence.steps += 1


def _give_pages(sequence: Sequence, tokens: int, plan: Plan, cache: RadixCache) -> None:
    """Those that it lacks for this many tokens, and with its first step, its seat."""
    step, known = plan.step, len(sequence.pages)
    full, tail = missing_pages(sequence, tokens, cache.kv_spec)
    sequence.pages += cache.allocate(full)
    sequence.tail += cache.allocate(tail)
    if sequence.state is SequenceState.WAITING and plan.seated[-1:] != [sequence]:
        known = sequence.tail_listed = 0
        new_request = NewRequestData(
            sequence.slot, sequence.sampling, sequence.tokens[:], sequence.prompt_length, sequence.extras
        )
        step.new_requests.append(new_request)
        plan.seated.append(sequence)
    if len(sequence.pages) > known:
        step.page_writes.append(PageWrite(sequence.slot, known, sequence.pages[known:]))
    if sequence.tail:
        step.page_writes += hybrid.list_tail(sequence, cache.kv_spec, tokens)
