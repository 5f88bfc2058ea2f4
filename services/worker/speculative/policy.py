"""Schedules speculative decoding: when a step carries draft tokens, how many, and what a rejection undoes."""

from collections import Counter
from collections.abc import Callable, Iterable

from .. import metrics
from ..batching.batch_builder import Batch, BatchBuilder, Queues, RowOutput
from ..batching.scheduler import Scheduler
from ..protocol.scheduler_output import REJECTED, SchedulerOutput
from ..protocol.sequence import Sequence
from .backoff import Backoff

# Beyond this a step's time grows with its rows, and a draft token costs as much as a real one.
MOST_ROWS = 128
Propose = Callable[[Sequence, int], list[int]]  # up to that many draft tokens


def propose_on_device(sequence: Sequence, count: int) -> list[int]:
    """Placeholders, which the runner's draft model overwrites."""
    return [0] * count


class SpeculativeBuilder(BatchBuilder):
    """Follows each decode row with a row for each draft token. It leaves all other steps to `plain`."""

    def __init__(
        self, plain: BatchBuilder, propose: Propose, max_drafts: int, backoff: Backoff | None, *, chains: bool
    ) -> None:
        """`chains` if the proposer runs on the device, and so need not wait for the output of the step before."""
        super().__init__(plain.kv, plain.limits)
        self.plain, self.enabled = plain, True
        self._propose, self._max_drafts, self._backoff, self._chains = propose, max_drafts, backoff, chains

    def follow_up(self, queues: Queues) -> Batch | None:
        """Chain a second speculative step to the one in flight, if there is nothing else to do."""
        in_flight = queues.in_flight
        if not (in_flight and in_flight[-1].exclusive):
            return self.plain.follow_up(queues)
        if not self._chains or len(in_flight) > 1:
            return None
        queues.admit()
        ready, before = queues.ready(), set(in_flight[-1].sequences)
        if queues.preempted or queues.must_copy or not (count := self._num_drafts(ready)):
            return None
        if not all(each in before and _may_chain(each, count) for each in ready):
            return None
        self._fill_with_drafts(batch := Batch(SchedulerOutput(chained=True)), ready, count)
        return batch

    def fill(self, batch: Batch, ready: list[Sequence], queues: Queues) -> None:
        if not (self.enabled and (count := self._num_drafts(ready))):
            self.plain.fill(batch, ready, queues)
        elif not queues.in_flight:  # a proposer needs the tokens that those steps sample
            self._fill_with_drafts(batch, ready, count)

    def _num_drafts(self, ready: list[Sequence]) -> int:
        """For each sequence. 0 beside a prompt, and where drafts could take the pages of a real token."""
        if not ready or ready[-1].num_unscheduled_tokens > 1:
            return 0
        count = min(self._max_drafts, min(MOST_ROWS, self.limits.chunk_tokens) // len(ready) - 1)
        if count < 1 or not self.kv.can_grow(len(ready), count + 1):
            return 0
        return count if not self._backoff or self._backoff.should_speculate(len(ready)) else 0

    def _fill_with_drafts(self, batch: Batch, ready: list[Sequence], most: int) -> None:
        batch.exclusive, step = True, batch.step
        for sequence in ready:
            self.add_row(batch, sequence, sequence.num_scheduled_tokens, 1)
            # A draft model has its state only once it has seen an output token. A sender must not take more pages.
            barred = (
                not sequence.num_output_tokens or sequence.transfer.sending or sequence.masks.num_quick_needed
            )
            if not barred and (count := min(most, sequence.end - sequence.num_tokens - 1)):
                for position, token in enumerate(self._propose(sequence, count), sequence.num_tokens):
                    self.add_row(batch, sequence, position, 1)
                    step.tokens[-1] = token
                    step.num_draft_tokens += 1

    def dispatch(self, batch: Batch) -> tuple[Batch, SchedulerOutput]:
        return self.plain.dispatch(batch)

    def split_output(self, batch: Batch, tokens: list[int]) -> tuple[Iterable[RowOutput], Iterable[Sequence]]:
        if not batch.step.num_draft_tokens:
            return self.plain.split_output(batch, tokens)
        rows = list(zip(batch.sequences, batch.step.rows, tokens, strict=True))
        return [row for row in rows if row[2] != REJECTED], [row[0] for row in rows if row[2] == REJECTED]

    def observe(self, batch: Batch, new_tokens: Counter[Sequence], seconds: float) -> None:
        self.plain.observe(batch, new_tokens, seconds)
        if not new_tokens or batch.step.rows[-1].size > 1:
            return
        total = new_tokens.total()
        if self._backoff:
            self._backoff.observe(batch.exclusive, len(new_tokens), total, seconds)
        decoded = sum(sequence.num_output_tokens > count for sequence, count in new_tokens.items())
        metrics.DECODE_STEPS.labels(str(batch.exclusive).lower()).inc(decoded)
        metrics.DRAFT_TOKENS.inc(batch.step.num_draft_tokens)
        metrics.ACCEPTED_TOKENS.inc(total - len(new_tokens))


def _may_chain(sequence: Sequence, num_drafts: int) -> bool:
    """Whether the device can continue from draft tokens whose verification the host has not seen."""
    sampling, output = sequence.request.sampling, sequence.num_output_tokens
    bans_stops = sampling.stop_token_ids and output < sampling.min_tokens
    fits = sequence.num_tokens + num_drafts < sequence.end
    return (
        output > 0
        and fits
        and not (
            sampling.depends_on_output or bans_stops or sequence.request.logprobs or sequence.transfer.sending
        )
    )


def schedule_in_lockstep(schedulers: list[Scheduler]) -> list[SchedulerOutput | None]:
    """The next step of each of several DP ranks that speculate."""
    if any(each.in_flight and each.in_flight[-1].exclusive for each in schedulers):
        return []  # or the ranks that cannot chain would miss a step
    # Ranks pad their steps to the largest, and a draft model would run over all the padding of a prompt.
    enabled = not any(each.has_prompts for each in schedulers)
    for scheduler in schedulers:
        assert isinstance(scheduler.builder, SpeculativeBuilder)
        scheduler.builder.enabled = enabled
    return [scheduler.schedule() for scheduler in schedulers]
