"""Fills a step with rows: continuous batching with chunked prefill, and the seam for other ways to fill one."""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from kvbaton.cluster.step_costs import Streams

from ..kvcache.manager import KVCacheManager, KVStep
from ..protocol.scheduler_output import PENDING, NewRequestData, Row, ScheduledLogprobs, SchedulerOutput
from ..protocol.sequence import Sequence, SequenceState
from .pacing import Pace, Pacing
from .prefill_budget import PrefillBudget
from .shares import Shares
from .tower import TowerScheduler

# The default of --chunk-tokens on a CPU. Even a small model needs a second for it, which is too long an ITL.
CPU_CHUNK = 512
_WAITING = SequenceState.WAITING
RowOutput = tuple[Sequence, Row, int]  # with the sampled token


@dataclass
class Limits:
    """What one step may hold. A builder shares it with those that it wraps."""

    chunk_tokens: int
    chunked_prefill: bool = True  # False if a prompt must be computed in one step
    overlaps: bool = True  # whether a sequence can be scheduled before its last token has reached the host
    pacing: Pacing = field(default_factory=Pacing)


@dataclass(slots=True)
class Batch(KVStep):
    """A step, with the sequences that its output belongs to."""

    sequences: list[Sequence] = field(default_factory=list)  # one for each row
    exclusive: bool = False  # until its output is in, only a builder's `follow_up` may be scheduled
    mask_requests: list[tuple[Sequence, int]] = field(default_factory=list)  # with their lengths at the time
    computed: bool = False  # it was put aside, and its forward pass has ended

    def logprob_starts(self) -> list[tuple[Sequence, int]]:
        """For each request for logprobs in the step: whose it is, and the first position that it covers."""
        rows = self.step.rows
        return [
            (self.sequences[each.row], rows[each.row].start + each.offset + 1) for each in self.step.logprobs
        ]


class Queues(Protocol):
    """The part of the scheduler that a builder may use."""

    in_flight: deque[Batch]
    aside: deque[Batch]
    preempted: dict[Sequence, None]
    other_streams: Streams
    shares: Shares
    tower: TowerScheduler | None

    @property
    def must_copy(self) -> bool: ...
    def admit(self) -> None: ...
    def ready(self) -> list[Sequence]: ...
    def choose_victim(self) -> Sequence | None: ...


class BatchBuilder:
    """Chooses the rows of a step. It reads the sequences' counters, and the scheduler advances them afterwards.

    Side-by-side prefill, layer-wise prefill and speculative decoding are subclasses.
    """

    def __init__(self, kv: KVCacheManager, limits: Limits) -> None:
        self.kv, self.limits = kv, limits
        self._credit = 0.0

    def follow_up(self, queues: Queues) -> Batch | None:
        """A step that continues earlier ones, and so comes before any preemption or page copy."""
        return None

    def fill(self, batch: Batch, ready: list[Sequence], queues: Queues) -> None:
        """Add rows for the sequences of `ready`, in order, while the token budget and the pages last."""
        self.fill_at(None, batch, ready, queues)

    def pace(self, ready: list[Sequence], queues: Queues) -> Pace:
        prompts = [each for each in ready if each.num_unscheduled_tokens > 1]
        decodes = ready[: len(ready) - len(prompts)]
        streams = Streams(len(decodes), sum(each.num_tokens for each in decodes))
        streams = max(streams, queues.other_streams)
        pace = self.limits.pacing.pace(prompts, streams, self._credit, divided=bool(queues.aside))
        return queues.shares.adjust(pace, prompts, self.limits.pacing)

    def fill_at(self, pace: Pace | None, batch: Batch, ready: list[Sequence], queues: Queues) -> None:
        """Without a `pace`, it is worked out once a prompt needs it."""
        limits, rows, limit_chunk = self.limits, batch.step.rows, self.kv.limit_chunk
        budget, prefill_budget = limits.chunk_tokens, None
        for sequence in ready:
            start = sequence.num_scheduled_tokens
            size = min(sequence.num_tokens - start, budget)
            if not size or not (limits.chunked_prefill or size == sequence.num_tokens):
                break
            size = limit_chunk(sequence, size)
            if (size > 1 or start < sequence.request.prompt_length) and limits.chunked_prefill:
                if not prefill_budget:
                    cost = (pace or self.pace(ready, queues)).budget
                    if queues.tower:
                        queues.tower.begin(batch.step, cost)
                    prefill_budget = PrefillBudget(limits.pacing, cost, self.kv.spec.page_size, queues.tower)
                size = prefill_budget.take(sequence, size, limits.chunk_tokens - budget)
            if size > 1 or (size and not (rows and rows[-1].size > 1)):  # rows of one token come first
                self.add_row(batch, sequence, start, size)
                budget -= size

    def add_row(self, batch: Batch, sequence: Sequence, start: int, size: int) -> None:
        step, request, slot, stop = batch.step, sequence.request, sequence.kv.slot, start + size
        if new_slot := sequence.state is _WAITING and start == sequence.num_scheduled_tokens:
            extras = request.extras.from_position(start)
            step.new_requests.append(
                NewRequestData(slot, request.sampling, sequence.tokens[:], request.prompt_length, extras)
            )
        self.kv.allocate_slots(sequence, stop, batch, new_slot)
        samples = stop >= sequence.num_tokens
        if request.logprobs and sequence.next_logprob <= stop:
            first = max(sequence.next_logprob, start + 1)
            known = sequence.tokens[first : stop + 1 - samples]
            step.logprobs.append(
                ScheduledLogprobs(len(step.rows), first - 1 - start, known, samples, request.logprobs)
            )
        step.rows.append(Row(slot, start, size, samples))
        step.tokens += sequence.tokens[start:stop] or [PENDING]
        batch.sequences.append(sequence)

    def dispatch(self, batch: Batch) -> tuple[Batch, SchedulerOutput]:
        """The step to launch for a filled batch, and the batch that this step's output will belong to."""
        return batch, batch.step

    def split_output(self, batch: Batch, tokens: list[int]) -> tuple[Iterable[RowOutput], Iterable[Sequence]]:
        """The rows that count, and the sequence of each row of one token that must be rolled back."""
        return zip(batch.sequences, batch.step.rows, tokens, strict=True), ()

    def observe(self, batch: Batch, new_tokens: Counter[Sequence], seconds: float) -> None:
        """A step has ended."""
        if batch.step.rows and batch.step.rows[0].size == 1 and not batch.computed:
            self._credit = self.limits.pacing.earn(self._credit, seconds)
