"""Where and when grammars' token masks are computed.

A mask usually takes microseconds, and a step computes those of its rows while the device is busy. But any mask can take
seconds, with no warning and no way to stop it. So a step waits only briefly, and reports the rest as late. The batch
scheduler then keeps those sequences out of steps, and requests their masks ahead of time.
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
_POLL_SECONDS = 0.02  # how long a step with nothing else to do waits for a result
_BATCH = 32  # masks that are started together, and cannot be cancelled
_SLICE_SECONDS = 0.02  # how long one matcher keeps a background thread
_REQUEST_SECONDS = 1.0  # a request that no step repeats for this long has been withdrawn


class Masks:
    """Computes masks within a deadline, or in the background. Call it on the thread that launches steps."""

    def __init__(self) -> None:
        self.requested: list[Matcher] = []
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

    def request(self, requests: list[MaskRequest]) -> None:
        """Compute these in the background, in place of those requested before."""
        self.requested = [self.matcher(*each) for each in requests]
        self._backlog.replace(self.requested)

    def results(self, *, idle: bool) -> list[MaskResult]:
        if idle:
            self._backlog.wait_for_any(_POLL_SECONDS)
        with self._backlog.lock:
            return [
                MaskResult(index, each.mask_seconds, each.problem)
                for index, each in enumerate(self.requested)
                if each.settled and not each.busy
            ]

    def fill(self, matchers: list[Matcher], masks: Tensor) -> set[int]:
        """masks: [matchers, words], int32, on the host. Returns the indices of the masks that are ready and valid."""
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
        cancelled = threading.Event()

        def work() -> None:
            with suppress(BaseException):  # a Rust panic; the backlog will find out whose it is
                for _, group in groupby(todo, _is_slow):
                    alike = list(group)
                    for at in range(0, len(alike), _BATCH):
                        if cancelled.is_set():
                            return
                        batch = alike[at : at + _BATCH]
                        outcomes.extend(fill_masks(batch, masks.data_ptr(), rows[0].nbytes, len(rows)))

        wait([self._helpers.submit(work)], STEP_SECONDS + ROW_SECONDS * len(todo))
        cancelled.set()
        done = outcomes[:]
        if abandoned := {matcher for matcher, _ in todo[len(done) :]}:  # the thread may still be using them
            self._matchers = {slot: each for slot, each in self._matchers.items() if each not in abandoned}
        return good | {index for (_, index), holds in zip(todo, done, strict=False) if holds}


def _is_slow(target: tuple[Matcher, int]) -> bool:
    return target[0].grammar.slow


def _lower_priority() -> None:
    """On Linux this affects only the calling thread, so steps get the cores first."""
    os.nice(5)


class _Backlog:
    """Threads that work on matchers in the background, round-robin by grammar. Slow grammars leave one free."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.Condition()
        self._size, self._threads = threads, ThreadPoolExecutor(threads, "mask-backlog", _lower_priority)
        self._queue: list[Matcher] = []
        self._until = 0.0
        self._working: dict[Grammar, bool] = {}  # and whether it was slow; its matchers share a lock

    def replace(self, matchers: list[Matcher]) -> None:
        with self.lock:
            self._queue, self._until = matchers, time.monotonic() + _REQUEST_SECONDS
            self._dispatch()

    def wait_for_any(self, seconds: float) -> None:
        with self.lock:
            self.lock.wait_for(lambda: any(each.settled and not each.busy for each in self._queue), seconds)

    def _dispatch(self) -> None:
        while len(self._working) < self._size and (now := time.monotonic()) < self._until:
            takes_slow = sum(self._working.values()) < self._size - 1
            free = (each for each in self._queue if not (each.grammar in self._working or each.settled))
            matcher = min(free, key=lambda each: (each.grammar.slow, each.grammar.last_served), default=None)
            if matcher is None or (matcher.grammar.slow and not takes_slow):
                return
            matcher.busy, matcher.grammar.last_served = True, now
            self._working[matcher.grammar] = matcher.grammar.slow
            self._threads.submit(self._run_slice, matcher)

    def _run_slice(self, matcher: Matcher) -> None:
        began = time.monotonic()
        matcher.work(_SLICE_SECONDS)
        with self.lock:
            if matcher.mask:
                matcher.grammar.note_mask(matcher.mask_seconds)
            elif time.monotonic() - began > 3 * _SLICE_SECONDS:  # over a single token
                matcher.grammar.slow = True
            matcher.busy = False
            del self._working[matcher.grammar]
            self._dispatch()
            self.lock.notify_all()
