from itertools import product

from kvbaton.v1 import mesh_pb2
from kvbaton.worker.admin.states import PHASES, WEIGHTS, Phase, WeightState, reported_state

FLAGS = ("outdated", "staged", "paused", "released")


def test_a_drain_is_possible_in_every_phase_and_is_never_undone():
    assert {PHASES[phase, "drain"] for phase in Phase} == {Phase.DRAINING}
    assert {after for (before, _), after in PHASES.items() if before is Phase.DRAINING} == {Phase.DRAINING}


def test_only_a_finished_write_makes_the_weights_whole_and_only_an_idle_worker_writes():
    def ways_into(state):
        return {(before, event) for (before, event), after in WEIGHTS.items() if after is state}

    assert ways_into(WeightState.WHOLE) == {(WeightState.WRITING, "written")}
    assert {event for _, event in ways_into(WeightState.WRITING)} == {"idle"}
    assert WEIGHTS[WEIGHTS[WeightState.MIXED, "staged"], "idle"] is WeightState.WRITING


def test_a_worker_is_ready_only_if_nothing_stands_in_the_way():
    ready = [
        (phase, weights, flags)
        for phase, weights, flags in product(Phase, WeightState, product([False, True], repeat=4))
        if reported_state(phase, weights, **dict(zip(FLAGS, flags, strict=True)))
        == mesh_pb2.WORKER_STATE_READY
    ]
    assert ready == [(Phase.SERVING, WeightState.WHOLE, (False,) * 4)]
