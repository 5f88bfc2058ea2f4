"""Where and when grammars' masks are worked out.

A mask usually takes microseconds, and a step makes those of its rows while the device computes. But any mask can
take seconds, with no warning and no way to stop it. So a step waits only so long, and leaves the rest late. The planner
then keeps those sequences out of steps, and asks for their masks ahead.
"""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import groupby

import numpy as np
from torch import Tensor

from ..protocol.scheduler_output import MaskRequest, MaskResult
from .grammar import Grammar
from .matcher import Matcher, fill_masks

STEP_SECONDS, ROW_SECONDS = 0.05, 0.0005  # how long a step waits for masks, and for each mask more
_POLL_SECONDS = 0.02  # how long a step with nothing else to do waits for an answer
_BATCH = 32  # masks that are begun together, and cannot be called off
_TURN_SECONDS = 0.02
_ASK_SECONDS = 1.0  # an ask that no step repeats for this long has been withdrawn


class Masks:
    """Call it on the thread that launches steps."""

    def __init__(self) -> None:
        self.asked: list[Matcher] = []
        self._matchers: dict[int, Matcher] = {}  # by slot
        self._helpers = ThreadPoolExecutor(4, "masks")  # one works, unless others are stuck in late masks
        self._backlog = _Backlog(max(2, len(os.sched_getaffinity(0)) // 4))

    def matcher(self, slot: int, grammar: Grammar, output: list[int]) -> Matcher:
        matcher = self._matchers.get(slot)
        if matcher and matcher.can_follow(grammar, output):
            matcher.extend(output)
        else:
            matcher = self._matchers[slot] = Matcher(grammar, output)
        return matcher

    def ask(self, asks: list[MaskRequest]) -> None:
        """Work on these beside the steps, in place of those asked for before."""
        self.asked = [self.matcher(*ask) for ask in asks]
        self._backlog.replace(self.asked)

    def answers(self, *, idle: bool) -> list[MaskResult]:
        if idle:
            self._backlog.wait_for_any(_POLL_SECONDS)
        with self._backlog.lock:
            return [
                MaskResult(index, each.mask_seconds, each.problem)
                for index, each in enumerate(self.asked)
                if each.settled and not each.busy
            ]

    def fill(self, matchers: list[Matcher], masks: Tensor) -> set[int]:
        """masks: [matchers, words], int32, on the host. Returns the indices of those that hold."""
        good, todo, rows = set(), [], masks.numpy()
        for index, matcher in enumerate(matchers):
            if mask := matcher.mask:
                rows[index] = np.frombuffer(mask, np.int32, rows.shape[1])  # it may have a word more
                good.add(index)
            elif not (matcher.busy or matcher.problem):
                todo.append((matcher, index))
        if not todo:
            return good
        todo.sort(key=_is_slow)  # so that they do not make the quick ones late
        outcomes: list[bool] = []
        called_off = threading.Event()

        def work() -> None:
            with suppress(BaseException):  # a Rust panic; the backlog will find out whose it is
                for _, group in groupby(todo, _is_slow):
                    alike = list(group)
                    for at in range(0, len(alike), _BATCH):
                        if called_off.is_set():
                            return
                        batch = alike[at : at + _BATCH]
                        outcomes.extend(fill_masks(batch, masks.data_ptr(), rows[0].nbytes, len(rows)))

        wait([self._helpers.submit(work)], STEP_SECONDS + ROW_SECONDS * len(todo))
        called_off.set()
        done = outcomes[:]
        if abandoned := {matcher for matcher, _ in todo[len(done) :]}:  # the helper may still be at them
            self._matchers = {slot: each for slot, each in self._matchers.items() if each not in abandoned}
        return good | {index for (_, index), holds in zip(todo, done, strict=False) if holds}


def _is_slow(target: tuple[Matcher, int]) -> bool:
    return target[0].grammar.slow


def _give_way() -> None:
    """On Linux a priority is one thread's. Steps get the cores first."""
    os.nice(5)


class _Backlog:
    """Threads that work on matchers outside the steps. Grammars take turns, and slow ones leave a thread free."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Condition()
        self._size, self._threads = threads, ThreadPoolExecutor(threads, "mask-backlog", _give_way)
        self._queue: list[Matcher] = []
        self._until = 0.0
        self._working: dict[Grammar, bool] = {}  # and whether it was slow; its matchers share a lock

    def replace(self, matchers: list[Matcher]) -> None:
        with self.lock:
            self._queue, self._until = matchers, time.monotonic() + _ASK_SECONDS
            self._hand_out()

    def wait_for_any(self, seconds: float) -> None:
        with self.lock:
            self.lock.wait_for(lambda: any(each.settled and not each.busy for each in self._queue), seconds)

    def _hand_out(self) -> None:
        while len(self._working) < self._size and (now := time.monotonic()) < self._until:
            takes_slow = sum(self._working.values()) < self._size - 1
            free = (each for each in self._queue if not (each.grammar in self._working or each.settled))
            matcher = min(free, key=lambda each: (each.grammar.slow, each.grammar.last_turn), default=None)
            if matcher is None or (matcher.grammar.slow and not takes_slow):
                return
            matcher.busy, matcher.grammar.last_turn = True, now
            self._working[matcher.grammar] = matcher.grammar.slow
            self._threads.submit(self._take_turn, matcher)

    def _take_turn(self, matcher: Matcher) -> None:
        began = time.monotonic()
        matcher.work(_TURN_SECONDS)
        with self.lock:
            if matcher.mask:
                matcher.grammar.note_mask(matcher.mask_seconds)
            elif time.monotonic() - began > 3 * _TURN_SECONDS:  # over a single token
                matcher.grammar.slow = True
            matcher.busy = False
            del self._working[matcher.grammar]
            self._hand_out()
            self.lock.notify_all()
