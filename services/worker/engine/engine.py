"""The engine loop: plans on the event loop, and leaves tensors to two threads of their own.

All policy state lives on the event loop, so it needs no lock. One thread launches steps and another
waits for them, which lets step n+1 be planned and launched while the GPU runs step n.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

from kvbaton.rpc.lifecycle import Signal

from .. import metrics
from ..batching.batch_builder import Plan
from ..batching.scheduler import Scheduler
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Fault, LateMask, MaskResult, Notice, PositionLogprobs, SchedulerOutput
from ..protocol.sequence import Sequence, SequenceState
from .colocation import CoreOwners, DecodeThrottle

log = logging.getLogger(__name__)
Result = tuple[list[int], list[list[PositionLogprobs]], list[Notice]]


class Launched(Protocol):
    def wait(self) -> list[int]: ...
    def scores(self) -> list[list[PositionLogprobs]]: ...
    def faults(self) -> Iterable[Notice]: ...


class Listener(Protocol):
    def on_scores(self, position: int, scores: list[PositionLogprobs]) -> None:
        """Logprobs from this position on. They come before the token that they concern."""

    def on_tokens(self, count: int) -> None:
        """The sequence has grown."""

    def on_fault(self, fault: Fault) -> None:
        """The sequence cannot go on. Remove it."""

    def on_rewind(self) -> None:
        """The sequence is about to give up its pages, even if it is lent."""

    def on_change(self) -> None:
        """Its state has changed, or while it is lent, its progress."""


class Engine:
    """Data-parallel replicas have a planner each, and take every step together."""

    def __init__(
        self,
        schedulers: list[Scheduler],
        launch: Callable[[list[SchedulerOutput]], Iterable[Launched]],
        launcher: ThreadPoolExecutor,
        *,
        depth: int,
        beside_prefill: bool = False,
        core_owners: CoreOwners | None = None,
    ) -> None:
        """`depth` is the most steps in flight."""
        self.schedulers = schedulers
        self.busy_since: float | None = None  # when the oldest step in flight became the oldest
        self.on_activity: Callable[[], object] = lambda: None
        self.turned = Signal()  # after each turn of the loop
        self._launch = launch
        self._launcher = launcher
        self._waiter = ThreadPoolExecutor(1, "step-waiter")
        self._depth = depth
        self._beside_prefill, self._core_owners = beside_prefill, core_owners
        # With the results, which planners have a part in the step.
        self._results: deque[tuple[asyncio.Future[list[Result]], list[bool]]] = deque()
        self._listeners: dict[Sequence, Listener] = {}
        self._wake = Signal()
        self._pacer = DecodeThrottle(self._wake.set)

    def scheduler_of(self, sequence: Sequence) -> Scheduler:
        return self.schedulers[sequence.replica]

    def add(self, sequence: Sequence, listener: Listener) -> None:
        self._listeners[sequence] = listener
        self.scheduler_of(sequence).add(sequence)
        self.poke()

    def remove(self, sequence: Sequence) -> None:
        if self._listeners.pop(sequence, None):
            self.scheduler_of(sequence).remove(sequence)
            self.poke()

    def poke(self) -> None:
        """Call after changing a planner or one of its sequences."""
        self._announce()
        self._wake.set()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._results and self._results[0][0].done():
                self._end_step()
            while self._may_plan() and any(steps := self._plan()):
                self._start(steps)
            self._announce()
            self.on_activity()
            self.turned.set()
            for scheduler in self.schedulers:
                if scheduler.idle and (leaks := scheduler.leaks()):
                    metrics.LEAKED.set(sum(leaks.values()))
                    log.critical("LEAK: no request is here, but these are neither free nor cached: %s", leaks)

    def _plan(self) -> list[SchedulerOutput | None]:
        # Replicas pad their steps to the largest, and a draft would guess for all the padding of a prompt.
        beside = len(self.schedulers) > 1 and self.schedulers[0].speculation
        may_guess = not (beside and any(scheduler.has_prompts for scheduler in self.schedulers))
        return [scheduler.plan(may_guess=may_guess) for scheduler in self.schedulers]

    def _may_plan(self) -> bool:
        guessing = (
            scheduler.in_flight and scheduler.in_flight[-1].speculative for scheduler in self.schedulers
        )
        waits = len(self.schedulers) > 1 and any(guessing)  # or those that cannot chain would sit a step out
        if waits or len(self._results) >= self._depth:
            return False
        admitted = (each for scheduler in self.schedulers for each in scheduler.admitted)
        return not (self._beside_prefill and self._pacer.pauses(list(admitted)))

    def _start(self, steps: list[SchedulerOutput | None]) -> None:
        whole = [step or SchedulerOutput() for step in steps]
        if self._core_owners and self._core_owners.need_cores(self._listeners):
            whole = [replace(step, spares_threads=True) for step in whole]
        launched = self._launcher.submit(self._launch, whole)
        result = asyncio.get_running_loop().run_in_executor(self._waiter, _wait, launched)
        result.add_done_callback(lambda _: self._wake.set())
        self._results.append((result, list(map(bool, steps))))
        self._pacer.started = time.monotonic()
        self.busy_since = self.busy_since or self._pacer.started
        metrics.COMPUTED_TOKENS.inc(sum(len(step.tokens) for step in steps if step))

    def _end_step(self) -> None:
        (results, planned), now = self._results.popleft(), time.monotonic()
        seconds = self._pacer.step_seconds = now - (self.busy_since or now)
        metrics.STEP_SECONDS.observe(seconds)
        self.busy_since = now if self._results else None
        for scheduler, result, has_part in zip(self.schedulers, results.result(), planned, strict=True):
            if has_part:
                self._commit(scheduler, *result, seconds)

    def _commit(
        self,
        scheduler: Scheduler,
        tokens: list[int],
        scores: list[list[PositionLogprobs]],
        notices: list[Notice],
        seconds: float,
    ) -> None:
        plan = scheduler.in_flight[0]
        for notice in notices:
            self._heed(scheduler, plan, notice)
        scored = [
            (sequence, plan.step.rows[scoring.row].start + scoring.offset + 1, found)
            for scoring, found in zip(plan.step.scorings, scores, strict=True)
            if (sequence := plan.sequences[scoring.row]).state is SequenceState.RUNNING
        ]
        grown = Counter(scheduler.commit(tokens))
        for sequence, position, found in scored:
            if position < len(sequence.tokens):  # if not, it rests on a wrong guess, or lies beyond the end
                self._tell_scores(sequence, position, found)
        for sequence, count in grown.items():
            if listener := self._listeners.get(sequence):  # unless its scores have failed
                listener.on_tokens(count)
        metrics.SAMPLED_TOKENS.inc(grown.total())
        if scheduler.speculation and grown and plan.step.rows[-1].size == 1:
            scheduler.speculation.note(plan.speculative, len(grown), grown.total(), seconds)
            _count_guesses(plan, grown)

    def _heed(self, scheduler: Scheduler, plan: Plan, notice: Notice) -> None:
        if isinstance(notice, MaskResult):
            sequence, length = plan.asked[notice.ask]
            if sequence.resident and notice.problem:
                self._listeners[sequence].on_fault(Fault(-1, "grammar", notice.problem))
            elif sequence.resident:
                scheduler.probation.note_mask(sequence, length, notice.seconds)
            return
        sequence = plan.sequences[notice.row]
        if isinstance(notice, Fault) and not notice.option:
            scheduler.distrust(sequence)
        if sequence.state is not SequenceState.RUNNING:
            return
        if isinstance(notice, LateMask):
            metrics.LATE_MASKS.inc()
            self._listeners[sequence].on_rewind()
            scheduler.rewind(sequence)
        else:
            self._listeners[sequence].on_fault(notice)

    def _tell_scores(self, sequence: Sequence, position: int, scores: list[PositionLogprobs]) -> None:
        if listener := self._listeners.get(sequence):
            try:
                listener.on_scores(position, scores)
            except Exception as error:
                listener.on_fault(Fault(-1, "", log_failure("reporting scores", error)))

    def _announce(self) -> None:
        for scheduler in self.schedulers:
            changed, scheduler.changed = scheduler.changed, {}
            for sequence in changed:
                if listener := self._listeners.get(sequence):
                    listener.on_change()


def result_of(step: Launched) -> Result:
    return step.wait(), step.scores(), list(step.faults())


def _wait(launched: "Future[Iterable[Launched]]") -> list[Result]:
    return list(map(result_of, launched.result()))


def _count_guesses(plan: Plan, grown: Counter[Sequence]) -> None:
    decoded = sum(len(sequence.tokens) - count > sequence.prompt_length for sequence, count in grown.items())
    metrics.DECODE_TURNS.labels(str(plan.speculative).lower()).inc(decoded)
    metrics.GUESSED_TOKENS.inc(plan.step.guesses)
    metrics.ACCEPTED_TOKENS.inc(grown.total() - len(grown))
