"""The engine loop: it schedules on the event loop, and leaves tensors to two threads of their own.

All policy state lives on the event loop, so it needs no lock. One thread launches steps and another
waits for them, which lets step n+1 be scheduled and launched while the GPU runs step n.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Protocol

from kvbaton.rpc.lifecycle import Signal

from .. import metrics
from ..batching.batch_builder import Batch
from ..batching.scheduler import ModelRunnerOutput, Scheduler, StepResult
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Fault, Notice, PositionLogprobs, SchedulerOutput
from ..protocol.sequence import Sequence

log = logging.getLogger(__name__)
_TIMED_TOKENS = 200  # a step with fewer of prompts mostly waits for the weights
_REMEMBERED_TOKENS = 16384


class Launched(Protocol):
    """A step that the runner has queued. `wait` blocks until it has ended."""

    def wait(self) -> list[int]: ...
    def logprobs(self) -> list[list[PositionLogprobs]]: ...
    def faults(self) -> Iterable[Notice]: ...


# These have one step for each DP rank. None is a rank with nothing to do.
Schedule = Callable[[], list[SchedulerOutput | None]]
Launch = Callable[[list[SchedulerOutput]], Iterable[Launched]]


class Listener(Protocol):
    """Hears what happens to one sequence."""

    def on_logprobs(self, position: int, logprobs: list[PositionLogprobs]) -> None:
        """Logprobs from this position on. They come before the token that they concern."""

    def on_tokens(self, count: int) -> None:
        """The sequence has grown."""

    def on_fault(self, fault: Fault) -> None:
        """The sequence cannot continue. Remove it."""

    def on_change(self) -> None:
        """Its state has changed, or while it is being sent, its progress."""


class _InFlight(NamedTuple):
    outputs: "asyncio.Future[list[ModelRunnerOutput]]"
    scheduled: list[bool]  # which schedulers have a part in it
    brief: bool  # too short to keep the GPU busy until the next step is launched


class Engine:
    """Runs steps and reports their results. DP ranks have a scheduler each, and take every step together."""

    def __init__(self, schedulers: list[Scheduler], launcher: ThreadPoolExecutor, *, depth: int) -> None:
        """`depth` is the most steps in flight."""
        self.schedulers = schedulers
        self.step_seconds = 0.0  # of the latest step that has ended
        self.token_seconds = 0.0  # of a prompt's token in recent steps; 0 until there has been one
        self.on_iteration: list[Callable[[], object]] = []  # called after each iteration of the loop
        # Called with each step that ends, and the seconds that it took.
        self.on_step: Callable[[SchedulerOutput, float], object] = lambda *_: None
        self._launcher, self._waiter = launcher, ThreadPoolExecutor(1, "step-waiter")
        self._depth = depth
        self._in_flight = deque[_InFlight]()
        self._since: float | None = None  # when the oldest of them became the oldest
        # The forward passes that run beside those steps, each with the time of its launch.
        self._aside: deque[tuple[asyncio.Future[list[ModelRunnerOutput]], Batch, float]] = deque()
        self._aside_waiter = ThreadPoolExecutor(1, "aside-waiter")
        self._listeners: dict[Sequence, Listener] = {}
        self._wake = Signal()
        for scheduler in schedulers:
            scheduler.on_change = self.wake

    @property
    def busy_since(self) -> float | None:
        """It changes whenever the work that has run longest ends. Any thread may read it."""
        times = [self._since, *(launched for _, _, launched in self._aside.copy())]
        return min(filter(None, times), default=None)

    def add(self, sequence: Sequence, listener: Listener) -> None:
        self._listeners[sequence] = listener
        self.schedulers[sequence.dp_rank].add(sequence)

    def remove(self, sequence: Sequence) -> None:
        if self._listeners.pop(sequence, None):
            self.schedulers[sequence.dp_rank].remove(sequence)

    def wake(self) -> None:
        """Run the loop soon. A scheduler does this by itself whenever it is changed."""
        self._announce_changes()
        self._wake.set()

    async def run(self, schedule: Schedule, launch: Launch) -> None:
        """`launch` is called on the launcher's thread."""
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._in_flight and self._in_flight[0].outputs.done():
                self._end_step()
            while self._aside and self._aside[0][0].done():
                ended, batch, _ = self._aside.popleft()
                batch.computed = bool(ended.result())
            while sum(not each.brief for each in self._in_flight) < self._depth and any(steps := schedule()):
                self._start_step(launch, steps)
            self._announce_changes()
            for callback in self.on_iteration:
                callback()
            for scheduler in self.schedulers:
                if scheduler.idle and (leaks := scheduler.kv.leaks()):
                    metrics.LEAKED.set(sum(leaks.values()))
                    log.critical("LEAK: no request is here, but these are neither free nor cached: %s", leaks)

    def _start_step(self, launch: Launch, steps: list[SchedulerOutput | None]) -> None:
        first, *_ = whole = [step or SchedulerOutput() for step in steps]
        launched, waiter = (
            self._launcher.submit(launch, whole),
            self._aside_waiter if first.aside else self._waiter,
        )
        outputs = asyncio.get_running_loop().run_in_executor(waiter, _wait, launched)
        outputs.add_done_callback(lambda _: self._wake.set())
        if first.aside:
            self._aside.append((outputs, self.schedulers[0].aside[-1], time.monotonic()))
            metrics.SIDE_BY_SIDE_TOKENS.labels(first.aside).inc(len(first.tokens))
        else:
            self._in_flight.append(_InFlight(outputs, list(map(bool, steps)), first.finishes_aside))
            self._since = self._since or time.monotonic()
        metrics.COMPUTED_TOKENS.inc(sum(len(step.tokens) for step in whole))

    def _end_step(self) -> None:
        (outputs, scheduled, brief), now = self._in_flight.popleft(), time.monotonic()
        if not brief:  # a brief step's time counts as the next one's, as it does for the streams
            self.step_seconds, self._since = now - (self._since or now), now
            metrics.STEP_SECONDS.observe(self.step_seconds)
        if not self._in_flight:
            self._since = None
        # DP ranks end a step together, so it takes as long as their largest.
        steps = (
            each.in_flight[0].step
            for each, has_part in zip(self.schedulers, scheduled, strict=True)
            if has_part
        )
        self.on_step(max(steps, key=lambda each: len(each.tokens)), self.step_seconds)
        for scheduler, output, has_part in zip(self.schedulers, outputs.result(), scheduled, strict=True):
            if has_part:
                batch = scheduler.in_flight[0]
                self._time_tokens(batch.step)
                scheduler.shares.charge(batch.sequences, batch.step.rows, now)
                self._report(scheduler.update_from_output(output, self.step_seconds))

    def _time_tokens(self, step: SchedulerOutput) -> None:
        if len(step.tokens) - len(step.rows) >= _TIMED_TOKENS and not (step.swap_in or step.aside):
            weight = min(1, len(step.tokens) / _REMEMBERED_TOKENS) if self.token_seconds else 1
            self.token_seconds += weight * (self.step_seconds / len(step.tokens) - self.token_seconds)

    def _report(self, result: StepResult) -> None:
        for sequence, fault in result.faults:
            self._listeners[sequence].on_fault(fault)
        for sequence, position, logprobs in result.logprobs:
            if listener := self._listeners.get(sequence):
                try:
                    listener.on_logprobs(position, logprobs)
                except Exception as error:
                    listener.on_fault(Fault(-1, "", log_failure("reporting logprobs", error)))
        for sequence, count in result.new_tokens.items():
            if listener := self._listeners.get(sequence):  # unless its logprobs have failed
                listener.on_tokens(count)
        metrics.SAMPLED_TOKENS.inc(result.new_tokens.total())

    def _announce_changes(self) -> None:
        for scheduler in self.schedulers:
            changed, scheduler.changed = scheduler.changed, {}
            for sequence in changed:
                if listener := self._listeners.get(sequence):
                    listener.on_change()


def result_of(step: Launched) -> ModelRunnerOutput:
    return ModelRunnerOutput(step.wait(), step.logprobs(), list(step.faults()))


def _wait(launched: "Future[Iterable[Launched]]") -> list[ModelRunnerOutput]:
    return list(map(result_of, launched.result()))
