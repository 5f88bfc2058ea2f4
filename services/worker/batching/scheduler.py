"""The batch scheduler: decides which sequences each step computes.

There are no prefill or decode phases here. A step lets a sequence's `num_computed_tokens` catch up with its
`num_tokens`, which covers chunked prefill, prefix hits, decode and resuming alike.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, count
from typing import NamedTuple

from kvbaton.cluster.step_costs import Streams

from ..kvcache.manager import KVCacheManager
from ..protocol.scheduler_output import Fault, LateMask, MaskResult, Notice, PositionLogprobs, SchedulerOutput
from ..protocol.sequence import Sequence, SequenceState
from .batch_builder import Batch, BatchBuilder, RowOutput
from .mask_wait import MaskWait
from .shares import Shares
from .tower import TowerScheduler

PREALLOC, TRANSFER, WAITING, RUNNING, PREEMPTED, FINISHED, REMOVED = SequenceState


class ModelRunnerOutput(NamedTuple):
    """The result of a step."""

    tokens: list[int]  # one for each row
    logprobs: list[list[PositionLogprobs]]  # one list for each that the step asked for
    notices: list[Notice]


class StepResult(NamedTuple):
    """What a step's output means for the requests."""

    faults: list[tuple[Sequence, Fault]]  # these sequences have been removed
    logprobs: list[tuple[Sequence, int, list[PositionLogprobs]]]  # with the position of the first
    new_tokens: Counter[Sequence]


class Scheduler:
    """Holds one DP rank's queues, and writes each sequence's state and counters."""

    def __init__(
        self, kv: KVCacheManager, builder: BatchBuilder, tower: TowerScheduler | None = None
    ) -> None:
        self.kv, self.builder, self.tower = kv, builder, tower
        # Dicts serve as ordered sets.
        self.prealloc: dict[Sequence, None] = {}
        self.admitted = kv.admitted
        self.preempted: dict[Sequence, None] = {}
        self.in_flight: deque[Batch] = deque()
        self.aside: deque[Batch] = deque()  # prompts that run beside those steps, until one finishes them
        self.changed: dict[Sequence, None] = {}  # sequences with news; the engine clears it
        # Called when something between steps may have made work, or news. The engine sets it.
        self.on_change: Callable[[], object] = lambda: None
        self.mask_wait = MaskWait()
        self.shares = Shares()
        self.num_preemptions = 0
        self.other_streams = Streams()  # of the busiest other DP rank, which wait for this one's steps too
        self._next = Batch()  # collects the page copies of admissions until the next step is scheduled
        self._arrivals = count()
        self._turn = 0  # counts steps, which take turns in how they order prompts

    @property
    def idle(self) -> bool:
        """Pages may still be in quarantine."""
        return not (self.prealloc or self.admitted or self.preempted or self.in_flight)

    @property
    def has_prompts(self) -> bool:
        """Whether its next step may hold a row of several tokens."""
        return any(
            each.num_unscheduled_tokens > 1 and not each.transfer.receiving and each.num_tokens < each.end
            for each in chain(self.prealloc, self.preempted, self.admitted)
        )

    @property
    def streams(self) -> Streams:
        """The sequences that decode here. One that only awaits its handoff does not."""
        lengths = [
            each.num_tokens
            for each in self.admitted
            if each.resident and each.num_output_tokens and each.num_tokens < each.end
        ]
        return Streams(len(lengths), sum(lengths))

    @property
    def must_copy(self) -> bool:
        """Whether the next step has pages to copy before its rows."""
        return bool(self._next.copying)

    # Changes between steps

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        """Queue a sequence whose `end` fits the pool."""
        sequence.arrival = next(self._arrivals)
        if first:
            self.prealloc = {sequence: None} | self.prealloc
        self.prealloc[sequence] = None
        if first or len(self.prealloc) == 1:
            self.admit()
        self.on_change()

    def remove(self, sequence: Sequence) -> None:
        self._remove(sequence)
        self.on_change()

    def pause(self, sequence: Sequence) -> None:
        """Stop a resident sequence as soon as only its last token lacks KV."""
        sequence.pause_at = sequence.num_tokens + (sequence.num_unscheduled_tokens != 1)

    def unpause(self, sequence: Sequence) -> None:
        sequence.pause_at = None
        self.kv.reservations.invalidate()  # its reserve is no longer cut short by the pause
        self.on_change()

    def finish_handoff(self, sequence: Sequence, tokens: list[int]) -> None:
        """The pages now hold the KV of all these tokens but the last."""
        sequence.tokens = tokens
        sequence.num_tokens = sequence.next_logprob = len(tokens)
        self._leave_transfer(sequence, len(tokens) - 1)
        self.on_change()

    def begin_copy(self, sequence: Sequence) -> None:
        """Something writes to the pages of a sequence in TRANSFER, so it keeps them until `end_copy`."""
        sequence.num_steps_in_flight += 1

    def end_copy(self, sequence: Sequence, num_tokens: int = 0) -> None:
        """Its pages of full attention now hold this many tokens, which other sequences can share at once."""
        if num_tokens:
            sequence.num_computed_tokens = sequence.num_scheduled_tokens = num_tokens
            self.kv.cache_full_pages(sequence)
        sequence.num_steps_in_flight -= 1
        self.changed[sequence] = None
        self._free_if_unused(sequence)
        self.on_change()

    def finish_load(self, sequence: Sequence, num_tokens: int) -> None:
        """A tier has supplied a prefix in the background. With 0 it could not, and the sequence looks again."""
        if sequence.state is TRANSFER and num_tokens:
            sequence.num_cached_tokens = num_tokens
            self._leave_transfer(sequence, num_tokens)
        elif sequence.state is TRANSFER:
            self.preempted[sequence] = None
            self._move(sequence, PREEMPTED)
        self.end_copy(sequence)

    def _leave_transfer(self, sequence: Sequence, num_tokens: int) -> None:
        sequence.num_computed_tokens = sequence.num_scheduled_tokens = num_tokens
        self.kv.finish_load(sequence)
        self._move(sequence, WAITING)
        self.mask_wait.on_admission(sequence)

    def lift_quarantine(self, pages: list[int]) -> None:
        self.kv.lift_quarantine(pages)
        self.on_change()

    # Scheduling

    def schedule(self) -> SchedulerOutput | None:
        """The next step, or None if nothing can run until something changes."""
        batch, step = self.builder.follow_up(self), None
        if not (batch or (self.in_flight and self.in_flight[-1].exclusive)):
            batch = self._next_batch()
        if batch:
            self._update_after_schedule(batch)
            batch, step = self.builder.dispatch(batch)
            if step.aside:
                self.aside.append(batch)
                return step
            self.in_flight.append(batch)
        if self.mask_wait.sequences and (unmasked := self.mask_wait.unmasked()):
            if not self.in_flight:
                self.in_flight.append(Batch(step := SchedulerOutput()))
            if step:
                self.in_flight[-1].mask_requests, step.mask_requests = self.mask_wait.requests_for(unmasked)
        return step

    def _next_batch(self) -> Batch | None:
        batch = self._next
        while not batch.copying and (victim := self.choose_victim()):
            if self.in_flight or self.aside:
                return None  # the victim's pages are in use, and those steps may free others
            self._preempt(victim)
        if not any(each.state is PREEMPTED for each in batch.copying):  # pages being saved are not free yet
            self._resume()
            self.admit()
            self.builder.fill(batch, self.ready(), self)
        if not (batch.sequences or batch.copying or batch.step.tower):
            return None
        self._next, self._turn = Batch(), self._turn + 1
        return batch

    def choose_victim(self) -> Sequence | None:
        """Whom to preempt so that the next step gets its pages; None if it has them, or if that cannot help."""
        if self.kv.can_decode():
            return None
        candidates = [each for each in self.admitted if each.resident and not each.transfer.sending]
        # A lone candidate would only free pages for itself. It waits: handoffs free theirs in bounded time.
        return min(candidates, key=self._precedence) if len(candidates) > 1 else None

    def _preempt(self, sequence: Sequence, *, for_space: bool = True) -> None:
        self.kv.preempt(sequence, self._next, save=for_space)
        sequence.num_steps_in_flight += sequence in self._next.copying
        sequence.num_preemptions += for_space
        self.num_preemptions += for_space
        self.preempted[sequence] = None
        self._move(sequence, PREEMPTED)
        self._free_if_unused(sequence)

    def _resume(self) -> None:
        while self.preempted:
            sequence = max(self.preempted, key=self._precedence)
            if sequence.num_steps_in_flight or not self._allocate(sequence):
                return
            del self.preempted[sequence]

    def admit(self) -> None:
        """Admit new sequences in order of arrival, unless a preempted one is waiting."""
        while self.prealloc and not self.preempted and self._allocate(sequence := next(iter(self.prealloc))):
            del self.prealloc[sequence]

    def _allocate(self, sequence: Sequence) -> bool:
        if not (hit := self.kv.admit(sequence, self._next)):
            return False
        sequence.num_computed_tokens = hit.num_tokens
        sequence.num_cached_tokens = 0 if sequence.transfer.receiving else hit.reach
        sequence.num_scheduled_tokens = self._next.copying.get(sequence, hit.num_tokens)
        sequence.num_steps_in_flight += sequence in self._next.copying
        self._move(sequence, TRANSFER if hit.in_background else WAITING)
        self.mask_wait.on_admission(sequence)
        return True

    def ready(self) -> list[Sequence]:
        """The sequences with tokens to compute. Decodes go first, so a prompt delays them by one chunk at most.

        The prompts of multi-sequence requests go before all others in every second step, so neither kind starves.
        Age counts in every third step, so that a backlog of old prompts cannot keep a short one waiting.
        """
        ready, prompts = [], []
        for each in self.admitted:
            if each.resident and each.num_scheduled_tokens < each.num_tokens < each.end:
                if each.num_tokens - each.num_scheduled_tokens == 1:
                    ready.append(each)
                else:
                    prompts.append(each)
        if prompts:
            first, due = self._turn % 2, partial(self.builder.limits.pacing.due, aged=self._turn % 3 == 0)
            prompts.sort(key=lambda each: (each.request.multi_sequence != first, due(each)))
            ready += self.shares.order(prompts)
        if not self.builder.limits.overlaps:
            ready = [each for each in ready if not each.num_output_placeholders]
        return self.mask_wait.cleared(ready) if self.mask_wait.sequences else ready

    def _update_after_schedule(self, batch: Batch) -> None:
        rows = batch.step.rows
        for sequence, (_, _, size, samples) in zip(batch.sequences, rows, strict=True):
            sequence.num_scheduled_tokens += size
            sequence.num_tokens += samples
            sequence.num_steps_in_flight += 1
            if sequence.state is WAITING:
                self._move(sequence, RUNNING)
        if rows and rows[-1].size > 1:
            self._age_prompts(batch)
        for wanted in batch.step.logprobs:
            batch.sequences[wanted.row].next_logprob = rows[wanted.row].start + rows[wanted.row].size + 1

    def _age_prompts(self, batch: Batch) -> None:
        cost, rows = self.builder.limits.pacing.cost, zip(batch.sequences, batch.step.rows, strict=True)
        chunks = {sequence: cost(row.start, row.size) for sequence, row in rows if row.size > 1}
        total = sum(chunks.values())
        for each in chain(self.prealloc, self.preempted, self.admitted):
            if each.num_unscheduled_tokens > 1:
                each.prefill_waited += total - chunks.get(each, 0)

    # Outputs

    def update_from_output(self, output: ModelRunnerOutput, seconds: float = 0.0) -> StepResult:
        """Take the output of the oldest step in flight, which took `seconds`."""
        faults = [fault for notice in output.notices if (fault := self._take_notice(notice))]
        batch = self.in_flight.popleft()
        logprobs = [
            (sequence, position, found)
            for (sequence, position), found in zip(batch.logprob_starts(), output.logprobs, strict=True)
            if sequence.state is RUNNING
        ]
        self.kv.finish_step(batch)
        for sequence, num_tokens in batch.copying.items():
            sequence.num_steps_in_flight -= 1
            sequence.num_computed_tokens = num_tokens
            if sequence.resident:
                self.kv.cache_full_pages(sequence)
            self.changed[sequence] = None
            self._free_if_unused(sequence)
        accepted, rolled_back = self.builder.split_output(batch, output.tokens)
        new_tokens = Counter(self._finish_rows(accepted))
        for sequence in rolled_back:
            sequence.num_steps_in_flight -= 1
            sequence.num_tokens -= 1
            sequence.num_scheduled_tokens -= 1
            sequence.next_logprob = min(sequence.next_logprob, sequence.num_scheduled_tokens + 1)
            self._free_if_unused(sequence)
        self.builder.observe(batch, new_tokens, seconds)
        # The others belong to rows that were rolled back, or that lie beyond the sequence's end.
        return StepResult(faults, [each for each in logprobs if each[1] < len(each[0].tokens)], new_tokens)

    def _finish_rows(self, rows: Iterable[RowOutput]) -> list[Sequence]:
        """Returns the sequence of each new token."""
        grown, finish_row = [], self.kv.finish_row
        for sequence, (_, _, size, samples), token in rows:
            sequence.num_steps_in_flight -= 1
            sequence.num_computed_tokens += size
            if sequence.state is not RUNNING:  # it ended or was preempted while this step was in flight
                sequence.num_tokens -= samples
                self._free_if_unused(sequence)
                continue
            finish_row(sequence, size)
            if sequence.transfer.sending:  # the sender waits for full pages
                self.changed[sequence] = None
            if samples:
                sequence.tokens.append(token)
                grown.append(sequence)
                request = sequence.request
                if len(sequence.tokens) == request.max_length or token in request.sampling.stop_token_ids:
                    self._move(sequence, FINISHED)
        return grown

    def _take_notice(self, notice: Notice) -> tuple[Sequence, Fault] | None:
        batch = self.in_flight[0]
        if isinstance(notice, MaskResult):
            sequence, length = batch.mask_requests[notice.request]
            if not sequence.resident:
                return None
            if not notice.problem:
                self.mask_wait.on_mask(sequence, length, notice.seconds)
                return None
            notice = Fault(-1, "grammar", notice.problem)
        else:
            sequence = batch.sequences[notice.row]
            if isinstance(notice, Fault) and not notice.option:
                self.kv.mark_corrupt(sequence)
            if sequence.state is not RUNNING:
                return None
        if isinstance(notice, LateMask):
            self.rewind(sequence)
            return None
        self._remove(sequence)
        return sequence, notice

    def rewind(self, sequence: Sequence) -> None:
        """Its mask was late, so the steps in flight give it nothing. It resumes from the prefix cache."""
        for each, position in chain.from_iterable(batch.logprob_starts() for batch in self.in_flight):
            if each is sequence:
                sequence.next_logprob = min(sequence.next_logprob, position)
        self.mask_wait.on_late_mask(sequence)
        self._preempt(sequence, for_space=False)

    def _remove(self, sequence: Sequence) -> None:
        self.prealloc.pop(sequence, None)
        self.preempted.pop(sequence, None)
        sequence.state = REMOVED
        self._free_if_unused(sequence)

    def _free_if_unused(self, sequence: Sequence) -> None:
        """Free what a preempted or removed sequence holds, once no step can touch it."""
        if sequence.num_steps_in_flight or sequence.state not in (PREEMPTED, REMOVED):
            return
        if sequence in self.admitted:
            self.kv.free(sequence)
            self.mask_wait.forget(sequence)
            sequence.num_computed_tokens = sequence.num_scheduled_tokens = 0
        if sequence.state is REMOVED:
            self.kv.release_external(sequence)

    def _move(self, sequence: Sequence, state: SequenceState) -> None:
        sequence.state = state
        self.changed[sequence] = None

    def _precedence(self, sequence: Sequence) -> tuple[bool, int, int]:
        """The lowest is preempted first and resumed last: a heavy tenant's, low priority, then late arrival."""
        return self.shares.is_light(sequence), sequence.request.priority, -sequence.arrival
