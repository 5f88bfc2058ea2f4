"""The choice of a layout."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvbaton.loadgen import Targets, Workload
from kvbaton.planner.deployment import Deployment, Layout
from kvbaton.planner.goodput import run_trial
from kvbaton.planner.layouts import Goal, Planner, best, best_split
from kvbaton.planner.workers import Sized
from tests.planner.simulated import WORKER

LOAD, TARGETS = Workload(input_tokens=8000, output_tokens=40, seed=0), Targets(1500, 20)


@pytest.fixture(scope="module")
def planner():
    return Planner(Sized(WORKER, ""), LOAD, TARGETS, 50e9, seconds=8)


def options(planner, goal):
    return planner.unified(goal) + planner.split(goal)


@pytest.mark.parametrize("start", [1, 4, 7])
def test_the_best_split_is_found_from_either_side(start):
    def carried(layout):
        return min(3 * layout.prefill, 5 * layout.decode)

    found = best_split(
        Layout(prefill=start, decode=8 - start),
        lambda layout: SimpleNamespace(requests_per_second=carried(layout)),
        lambda layout, rate: carried(layout) >= rate,
    )
    assert found == Layout(prefill=5, decode=3)


def test_a_small_fleet_is_simulated_itself_and_has_no_worker_to_spare(planner):
    unified, *others = options(planner, Goal(rate=10))
    assert not any(each.scaled for each in (unified, *others))
    for workers, rate, passes in ((unified.gpus, 9, True), (unified.gpus - 1, 11, False)):
        load = replace(LOAD, rate=rate, requests=8 * rate)
        assert run_trial(Deployment(WORKER, Layout(unified=workers), TARGETS, 50e9), load).passed == passes


def test_a_large_fleet_is_scaled_from_a_cell(planner):
    for each in options(planner, Goal(gpus=1000)):
        assert (each.gpus, each.scaled) == (1000, True)
        assert each.goodput == pytest.approx(
            each.found.requests_per_second * 1000 / each.cell.workers, rel=0.01
        )
    for each in options(planner, Goal(rate=2000)):
        assert 2000 <= each.goodput < 2050


def test_a_layout_must_beat_a_simpler_one_clearly():
    simple, close, clear, unable = (SimpleNamespace(gpus=8, goodput=each) for each in (100, 102, 110, 0))
    assert best([simple, close], Goal(gpus=8)) is simple
    assert best([simple, close, clear], Goal(gpus=8)) is clear
    assert best([unable], Goal(gpus=8)) is None
