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
from typing import Protocol

from kvbaton.rpc.lifecycle import Signal

from .. import metrics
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


class Engine:
    """Runs steps and reports their results. DP ranks have a scheduler each, and take every step together."""

    def __init__(self, schedulers: list[Scheduler], launcher: ThreadPoolExecutor, *, depth: int) -> None:
        """`depth` is the most steps in flight."""
        self.schedulers = schedulers
        self.busy_since: float | None = None  # when the oldest step in flight became the oldest
        self.step_seconds = 0.0  # of the latest step that has ended
        self.token_seconds = 0.0  # of a prompt's token in recent steps; 0 until there has been one
        self.on_iteration: list[Callable[[], object]] = []  # called after each iteration of the loop
        self._launcher, self._waiter = launcher, ThreadPoolExecutor(1, "step-waiter")
        self._depth = depth
        # With each step's outputs, which schedulers have a part in it.
        self._in_flight: deque[tuple[asyncio.Future[list[ModelRunnerOutput]], list[bool]]] = deque()
        self._listeners: dict[Sequence, Listener] = {}
        self._wake = Signal()
        for scheduler in schedulers:
            scheduler.on_change = self.wake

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
            while self._in_flight and self._in_flight[0][0].done():
                self._end_step()
            while len(self._in_flight) < self._depth and any(steps := schedule()):
                self._start_step(launch, steps)
            self._announce_changes()
            for callback in self.on_iteration:
                callback()
            for scheduler in self.schedulers:
                if scheduler.idle and (leaks := scheduler.kv.leaks()):
                    metrics.LEAKED.set(sum(leaks.values()))
                    log.critical("LEAK: no request is here, but these are neither free nor cached: %s", leaks)

    def _start_step(self, launch: Launch, steps: list[SchedulerOutput | None]) -> None:
        launched = self._launcher.submit(launch, [step or SchedulerOutput() for step in steps])
        outputs = asyncio.get_running_loop().run_in_executor(self._waiter, _wait, launched)
        outputs.add_done_callback(lambda _: self._wake.set())
        self._in_flight.append((outputs, list(map(bool, steps))))
        self.busy_since = self.busy_since or time.monotonic()
        metrics.COMPUTED_TOKENS.inc(sum(len(step.tokens) for step in steps if step))

    def _end_step(self) -> None:
        (outputs, scheduled), now = self._in_flight.popleft(), time.monotonic()
        self.step_seconds = now - (self.busy_since or now)
        metrics.STEP_SECONDS.observe(self.step_seconds)
        self.busy_since = now if self._in_flight else None
        for scheduler, output, has_part in zip(self.schedulers, outputs.result(), scheduled, strict=True):
            if has_part:
                self._time_tokens(scheduler.in_flight[0].step)
                self._report(scheduler.update_from_output(output, self.step_seconds))

    def _time_tokens(self, step: SchedulerOutput) -> None:
        if len(step.tokens) - len(step.rows) >= _TIMED_TOKENS and not step.swap_in:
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
