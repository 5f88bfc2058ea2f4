"""Finds the best layout of each kind. It simulates a cell of a few workers, and scales that to a larger fleet."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from kvbaton.loadgen.goodput import Goodput, Targets
from kvbaton.loadgen.workload import Workload

from .deployment import Deployment, Layout
from .goodput import Simulated, find_goodput, run_trial
from .traffic import demand, overlay, sample
from .workers import Sized

CELL_WORKERS = 8
_FEWEST_WORKERS = 4  # in a cell whose requests are too many to simulate
_TRIAL_REQUESTS = 4000
_SECONDS = 30.0  # of a trial, as in `kvbaton bench`
_LIFETIMES = 5  # of a request, that a trial lasts at least, so that the streams build up
_STEP = 1.2
_MARGIN = 1.03  # by which a layout must beat a simpler one


class Goal(NamedTuple):
    """One of the two is given."""

    rate: float | None = None
    gpus: int | None = None


@dataclass(frozen=True)
class Option:
    sized: Sized
    layout: Layout
    goodput: float  # of that layout, in requests a second
    cell: Layout  # that was simulated
    found: Goodput[Simulated]  # of the cell

    @property
    def gpus(self) -> int:
        return self.layout.workers * self.sized.spec.tp

    @property
    def scaled(self) -> bool:
        return self.layout != self.cell


def best(options: list[Option], goal: Goal) -> Option | None:
    """`options` has the simplest first. None if no rate meets the targets."""
    if not (able := [each for each in options if each.goodput >= (goal.rate or 0) and each.goodput]):
        return None
    merits = [1 / each.gpus if goal.rate else each.goodput for each in able]
    return next(each for each, merit in zip(able, merits, strict=True) if merit * _MARGIN >= max(merits))


class Planner:
    """For one kind of worker."""

    def __init__(
        self,
        sized: Sized,
        workload: Workload,
        targets: Targets,
        link_speed: float,
        seconds: float | None = None,
    ) -> None:
        self._sized, self._targets, self._link_speed = sized, targets, link_speed
        self._requests = sample(workload, sized.spec.context_length).requests
        self._workload = replace(workload, trace=workload.trace and self._requests)
        self._demand = rough = demand(self._requests, sized.spec, targets)
        least = _LIFETIMES * rough.lifetime
        affordable = _TRIAL_REQUESTS / rough.rate  # in seconds of one worker
        self._seconds = seconds or max(least, min(_SECONDS, affordable / _FEWEST_WORKERS))
        self._cell = max(_FEWEST_WORKERS, min(CELL_WORKERS, round(affordable / _SECONDS)))
        self._found: dict[Layout, Goodput[Simulated]] = {}

    def unified(self, goal: Goal) -> list[Option]:
        return [self._for_goal(Layout(unified=self._cell_size(goal)), goal)]

    def split(self, goal: Goal) -> list[Option]:
        """The best fixed split, and the adaptive layout that starts from it. They need two workers."""
        if (size := self._cell_size(goal)) < 2:
            return []
        fixed = best_split(
            split_of(size, self._demand.prefill * self._demand.rate), self._goodput, self._passes
        )
        return [self._for_goal(each, goal) for each in (fixed, replace(fixed, adaptive=True))]

    def _cell_size(self, goal: Goal) -> int:
        most = goal.gpus // self._sized.spec.tp if goal.gpus else math.inf
        return int(most) if most <= CELL_WORKERS else self._cell

    def _for_goal(self, cell: Layout, goal: Goal) -> Option:
        if goal.rate:
            return self._carrying(cell, goal.rate)
        return self._option(cell, (goal.gpus or 0) // self._sized.spec.tp)

    def _carrying(self, cell: Layout, rate: float) -> Option:
        """The fewest workers. If they are no more than a cell, they are simulated themselves."""
        if not (goodput := self._goodput(cell).requests_per_second):
            return self._option(cell, cell.workers)
        size = math.ceil(rate / goodput * cell.workers)
        size = max(1 if cell.unified else 2, size - (size <= cell.workers))
        while (option := self._option(cell, size)).goodput < rate:
            size += 1
        return option

    def _option(self, cell: Layout, size: int) -> Option:
        layout = Layout(unified=size)
        if cell.prefill:
            layout = replace(split_of(size, cell.prefill / cell.workers), adaptive=cell.adaptive)
        if size <= cell.workers:
            cell = layout
        factor, found = size / cell.workers, self._goodput(cell)
        if cell.kind == "split":  # the role that has grown less limits it
            factor = min(layout.prefill / cell.prefill, layout.decode / cell.decode)
        return Option(self._sized, layout, factor * found.requests_per_second, cell, found)

    def _goodput(self, layout: Layout) -> Goodput[Simulated]:
        if layout not in self._found:
            self._found[layout] = self._search(layout)
        return self._found[layout]

    def _search(self, layout: Layout) -> Goodput[Simulated]:
        load = self._load(layout.workers, self._demand.rate * layout.workers)
        load = replace(load, requests=self._workload.requests)
        # A fixed split that is far behind is not worth more trials.
        trials = 8 if layout.kind == "split" else 14
        return find_goodput(self._deployment(layout), load, trials=trials, seconds=self._seconds, step=_STEP)

    def _passes(self, layout: Layout, rate: float) -> bool:
        return run_trial(self._deployment(layout), self._load(layout.workers, rate)).passed

    def _load(self, workers: int, rate: float) -> Workload:
        """A trace that would be over too soon is overlaid with copies of itself, unless --requests says how many."""
        load, wanted = replace(self._workload, rate=rate), max(20, round(rate * self._seconds))
        if load.requests:
            return load
        if load.trace is None:
            return replace(load, requests=wanted)
        copies = math.ceil(self._demand.rate * workers * self._seconds / len(self._requests))
        return replace(load, trace=overlay(self._requests, copies, len(self._requests)))

    def _deployment(self, layout: Layout) -> Deployment:
        return Deployment(self._sized.spec, layout, self._targets, self._link_speed)


def split_of(size: int, prefill_share: float) -> Layout:
    prefill = min(size - 1, max(1, round(prefill_share * size)))
    return Layout(prefill=prefill, decode=size - prefill)


def best_split(
    start: Layout,
    goodput: Callable[[Layout], Goodput[Simulated]],
    passes: Callable[[Layout, float], bool],
    stride: int = 1,
) -> Layout:
    """Moves workers from one role to the other while that carries more. One trial rules out most moves."""
    split = start
    for move in (stride, -stride):
        while 0 < split.prefill + move < split.workers:
            other, found = Layout(prefill=split.prefill + move, decode=split.decode - move), goodput(split)
            rate = found.requests_per_second
            if not passes(other, rate or found.trials[0].rate) or goodput(other).requests_per_second <= rate:
                break
            split = other
        if split != start:
            break
    return split
