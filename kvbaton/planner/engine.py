"""A worker's steps on the virtual clock. The worker's own pacing chooses every chunk.

Streams are kept in aggregate, so a step costs the same however many there are, and a run of steps without a prompt
is computed at once.
"""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from functools import partial
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from kvbaton.cluster.step_costs import Division, Streams
from kvbaton.config.settings import EngineSettings
from kvbaton.worker.batching.pacing import Pacing
from kvbaton.worker.batching.prefill_budget import PrefillBudget
from kvbaton.worker.batching.side_by_side import tokens_aside
from kvbaton.worker.protocol.sequence import Request, Sequence

from .clock import Clock
from .deployment import WorkerSpec
from .job import Job

_REMEMBERED_STEPS = 16  # of a run, that count towards the credit


class Listener(NamedTuple):
    on_chunk: Callable[[Job, int], None]  # with the tokens of its prompt that are computed
    on_finish: Callable[[Job], None]


class Chunk(NamedTuple):
    job: Job
    start: int
    size: int
    decodes: bool  # it ends its prompt, and the request goes on here


class Aside(NamedTuple):
    """A step of prompts whose forward pass runs beside the streams' steps."""

    ends: float
    chunks: list[Chunk]
    tokens: int
    division: Division


class Engine:
    def __init__(self, clock: Clock, spec: WorkerSpec, pacing: Pacing, listener: Listener) -> None:
        self.prefill_tokens = 0  # still to compute
        self._clock, self._costs, self._pacing, self._listener = clock, spec.costs, pacing, listener
        self._chunk_tokens = spec.chunk_tokens
        self._prompts: dict[Sequence, tuple[Job, bool]] = {}
        self._streams: list[tuple[int, int, Job]] = []  # a heap, by the number of each one's last step
        self._context = self._steps = self._turn = 0
        self._order = count()
        # Of the latest step. Two are in flight, so the next is scheduled when this one starts.
        self._starts = self._ends = 0.0
        self._credit = self._unearned = 0.0  # the second is the latest step's time, if it has streams
        self._aside: deque[Aside] = deque()
        self._plain_steps = 0  # that will follow, unless something happens first
        self._alarm = math.inf

    @property
    def streams(self) -> Streams:
        self._catch_up()
        return Streams(len(self._streams), self._context)

    def add_prompt(self, job: Job, cached: int, *, decodes: bool) -> None:
        length = job.request.input_tokens
        sequence = Sequence(Request("", length, length + job.request.output_tokens), range(length))
        sequence.num_scheduled_tokens = cached
        self._catch_up()
        self._prompts[sequence] = job, decodes and job.request.output_tokens > 1
        self.prefill_tokens += length - cached
        self._schedule()

    def add_stream(self, job: Job) -> None:
        """It has its first token, and wants more."""
        self._catch_up()
        self._join(job)
        self._schedule()

    def _join(self, job: Job) -> None:
        heappush(self._streams, (self._steps + job.request.output_tokens - 1, next(self._order), job))
        self._context += job.request.input_tokens + 1

    def _wake(self) -> None:
        if self._alarm == self._clock.now:
            self._alarm = math.inf
            self._catch_up()
            self._schedule()

    def _schedule(self) -> None:
        now, aside = self._clock.now, self._aside
        while self._starts <= now:
            while aside and aside[0].ends <= now:
                self._end_with(aside.popleft().chunks, [])
            chunks = self._fill() if self._prompts else []
            if not (chunks or self._streams):
                break
            self._step(chunks)
        alarm, self._plain_steps = math.inf, 0
        if self._streams and not (self._prompts or (aside and aside[0].ends <= self._starts)):
            self._plain_steps = self._streams[0][0] - self._steps - 1
        if self._streams or self._starts > now:
            alarm = self._start_of(self._plain_steps, *self._plain_seconds())
        if aside and (self._plain_steps or alarm == math.inf):
            alarm = min(alarm, aside[0].ends)
        if alarm != self._alarm and alarm < math.inf:
            self._clock.at(alarm, self._wake)
        self._alarm = alarm

    def _fill(self) -> list[Chunk]:
        """The chunks for the streams' next step. Others may be put aside first, as by `SideBySideBuilder`."""
        aside, streams = self._aside, Streams(len(self._streams), self._context)
        while prompts := list(self._prompts):
            if len(prompts) > 1:
                prompts.sort(key=partial(self._pacing.due, aged=self._turn % 3 == 0))
            pace = self._pacing.pace(prompts, streams, self._credit, divided=bool(aside))
            if not (pace.division or aside):
                return self._cut(prompts, pace.budget, streams.rows, self._chunk_tokens)
            queued = [each.tokens for each in aside]
            if not (pace.division and (most := tokens_aside(prompts, self._pacing, pace, queued))):
                break
            tokens, pairs = _work(chunks := self._cut(prompts, None, 0, min(self._chunk_tokens, most)))
            seconds = (self._costs.token * most + self._costs.pair * pairs) / pace.division.prefill_speed
            starts = max(self._clock.now, self._ends, aside[-1].ends if aside else 0)
            aside.append(Aside(starts + seconds, chunks, tokens, pace.division))
            self._turn += 1
        return []

    def _cut(self, prompts: list[Sequence], cost: float | None, held: int, most: int) -> list[Chunk]:
        """As `BatchBuilder.fill`, for a step that holds some tokens already."""
        pacing = Pacing() if cost is None else self._pacing
        budget = PrefillBudget(pacing, pacing.alone if cost is None else cost, EngineSettings.page_size, None)
        chunks, spent = list[Chunk](), 0.0
        for each in prompts:
            start, left = each.num_scheduled_tokens, each.num_unscheduled_tokens
            if not (size := budget.take(each, min(left, most - held), held)):
                break
            if size == 1 and chunks:  # a row of one token cannot follow a longer one
                continue
            job, decodes = self._prompts.pop(each) if size == left else self._prompts[each]
            chunks.append(Chunk(job, start, size, decodes and size == left))
            held, spent = held + size, spent + (own := self._pacing.cost(start, size))
            each.num_scheduled_tokens += size
            each.prefill_waited -= own
        for each in self._prompts:
            each.prefill_waited += spent
        return chunks

    def _step(self, chunks: list[Chunk]) -> None:
        """Schedule a token for each stream, and these chunks in the same step."""
        streams, ended = self._streams, []
        if chunks:
            tokens, pairs = _work(chunks)
            seconds = self._costs.step_seconds(len(streams) + tokens, pairs, self._context)
        else:
            seconds = self._plain_seconds()[0]
        self._starts = max(self._clock.now, self._ends)
        self._ends = self._starts + seconds
        self._earn(seconds if streams else 0)
        self._advance(1)
        while streams and streams[0][0] == self._steps:
            ended.append(job := heappop(streams)[2])
            self._context -= job.request.input_tokens + job.request.output_tokens
        if chunks or ended:
            self._end_with(chunks, ended)

    def _end_with(self, chunks: list[Chunk], ended: list[Job]) -> None:
        """Their tokens are sampled at the end of the latest step."""
        for chunk in chunks:
            if chunk.decodes:
                self._join(chunk.job)
        self._clock.at(max(self._clock.now, self._ends), self._end_step, chunks, ended)

    def _earn(self, seconds: float) -> None:
        """When a step is scheduled, the one before it is the last to end before the next is."""
        if self._unearned:
            self._credit = self._pacing.earn(self._credit, self._unearned)
        self._unearned = seconds

    def _advance(self, steps: int) -> None:
        self._steps, self._turn = self._steps + steps, self._turn + steps
        self._context += steps * len(self._streams)

    def _end_step(self, chunks: list[Chunk], ended: list[Job]) -> None:
        for job, start, size, _ in chunks:
            self.prefill_tokens -= size
            self._listener.on_chunk(job, start + size)
        for job in ended:
            self._listener.on_finish(job)

    # Runs of steps in which no prompt advances and no stream ends

    def _plain_seconds(self) -> tuple[float, float]:
        """The time of the next such step, and by how much each is longer than the one before."""
        costs, rows = self._aside[0].division if self._aside else self._costs, len(self._streams)
        return costs.decode_seconds(Streams(rows, self._context)), costs.context * rows

    def _start_of(self, step: int, first: float, growth: float) -> float:
        """When the step that is so many ahead will start. Step 0 is the latest that is scheduled."""
        before = step - 1
        return self._ends + before * (first + growth * (before - 1) / 2) if step else self._starts

    def _catch_up(self) -> None:
        """Count those that have been scheduled by now."""
        if not self._plain_steps or self._starts > self._clock.now:
            return
        first, growth = self._plain_seconds()
        start_of = partial(self._start_of, first=first, growth=growth)
        steps = bisect_right(range(self._plain_steps), self._clock.now, key=start_of)
        self._starts, self._ends = start_of(steps), start_of(steps + 1)
        self._plain_steps -= steps
        self._advance(steps)
        for step in range(max(0, steps - _REMEMBERED_STEPS), steps):
            self._earn(first + step * growth)


def _work(chunks: list[Chunk]) -> tuple[int, float]:
    """Their tokens, and the pairs of positions in their attention."""
    tokens, pairs = 0, 0.0
    for _, start, size, _ in chunks:
        tokens, pairs = tokens + size, pairs + size * (start + size / 2)
    return tokens, pairs
