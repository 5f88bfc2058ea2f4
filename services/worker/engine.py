"""The engine loop: plans on the event loop, and leaves tensors to two threads of their own.

All policy state lives on the event loop, so it needs no lock. One thread launches steps and another
waits for them, which lets step n+1 be planned and launched while the GPU runs step n.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

from kvbaton.lifecycle import Signal

from . import metrics
from .batching.planner import Planner
from .batching.sequence import Sequence, State
from .batching.step import Fault, Score, Step

log = logging.getLogger(__name__)
Result = tuple[list[int], list[list[Score]], list[Fault]]


class Launched(Protocol):
    def wait(self) -> list[int]: ...
    def scores(self) -> list[list[Score]]: ...
    def faults(self) -> list[Fault]: ...


class Listener(Protocol):
    def on_scores(self, position: int, scores: list[Score]) -> None:
        """Logprobs from this position on. They come before the token that they concern."""

    def on_token(self) -> None:
        """The sequence has grown by one token."""

    def on_fault(self, fault: Fault) -> None:
        """The sequence cannot go on. Remove it."""

    def on_change(self) -> None:
        """Its state has changed, or while it is lent, its progress."""


class Engine:
    def __init__(
        self,
        planner: Planner,
        launch: Callable[[Step], Launched],
        launcher: ThreadPoolExecutor,
        *,
        overlap: bool,
    ) -> None:
        self.planner = planner
        self.busy_since: float | None = None  # when the oldest step in flight became the oldest
        self._launch = launch
        self._launcher = launcher
        self._waiter = ThreadPoolExecutor(1, "step-waiter")
        self._depth = 2 if overlap else 1
        self._results: deque[asyncio.Future[Result]] = deque()
        self._listeners: dict[Sequence, Listener] = {}
        self._wake = Signal()

    def add(self, sequence: Sequence, listener: Listener) -> None:
        self._listeners[sequence] = listener
        self.planner.add(sequence)
        self.poke()

    def remove(self, sequence: Sequence) -> None:
        if self._listeners.pop(sequence, None):
            self.planner.remove(sequence)
            self.poke()

    def poke(self) -> None:
        """Call after changing the planner or one of its sequences."""
        self._announce()
        self._wake.set()

    async def run(self) -> None:
        while True:
            await self._wake.wait()
            self._wake.clear()
            while self._results and self._results[0].done():
                self._commit(*self._results.popleft().result())
            while len(self._results) < self._depth and (step := self.planner.plan()):
                self._start(step)
            self._announce()
            if self.planner.idle and (leaks := self.planner.leaks()):
                metrics.LEAKED.set(sum(leaks.values()))
                log.critical("LEAK: no request is here, but these are neither free nor cached: %s", leaks)

    def _start(self, step: Step) -> None:
        launched = self._launcher.submit(self._launch, step)
        result = asyncio.get_running_loop().run_in_executor(self._waiter, _wait, launched)
        result.add_done_callback(lambda _: self._wake.set())
        self._results.append(result)
        self.busy_since = self.busy_since or time.monotonic()
        metrics.COMPUTED_TOKENS.inc(len(step.tokens))

    def _commit(self, tokens: list[int], scores: list[list[Score]], faults: list[Fault]) -> None:
        now = time.monotonic()
        metrics.STEP_SECONDS.observe(now - (self.busy_since or now))
        self.busy_since = now if self._results else None
        plan = self.planner.in_flight[0]
        for fault in faults:
            if (sequence := plan.sequences[fault.row]).state is State.RUNNING:
                self._listeners[sequence].on_fault(fault)
        for scoring, scored in zip(plan.step.scorings, scores, strict=True):
            if (sequence := plan.sequences[scoring.row]).state is State.RUNNING:
                self._listeners[sequence].on_scores(
                    plan.step.rows[scoring.row].start + scoring.offset + 1, scored
                )
        grown = self.planner.commit(tokens)
        for sequence in grown:
            self._listeners[sequence].on_token()
        metrics.SAMPLED_TOKENS.inc(len(grown))

    def _announce(self) -> None:
        changed, self.planner.changed = self.planner.changed, {}
        for sequence in changed:
            if listener := self._listeners.get(sequence):
                listener.on_change()


def _wait(launched: "Future[Launched]") -> Result:
    step = launched.result()
    return step.wait(), step.scores(), step.faults()
