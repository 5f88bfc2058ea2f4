"""A worker's two state machines, and the state that it reports as a result. Plain policy."""

from enum import Enum, auto
from typing import Literal

from kvbaton.v1 import mesh_pb2


class Phase(Enum):
    """Where the process is in its life."""

    STARTING = auto()
    SERVING = auto()
    DRAINING = auto()


class WeightState(Enum):
    """Where the weights are in an update."""

    WHOLE = auto()  # all are of one version
    QUIESCING = auto()  # new ones are staged, and running requests finish first
    WRITING = auto()
    MIXED = auto()  # a write has failed, so they are of no version

    @property
    def changing(self) -> bool:
        return self in (WeightState.QUIESCING, WeightState.WRITING)


PhaseEvent = Literal["caught up", "drain"]
WeightEvent = Literal["staged", "idle", "written", "failed"]

PHASES: dict[tuple[Phase, PhaseEvent], Phase] = {
    (Phase.STARTING, "caught up"): Phase.SERVING,
    (Phase.STARTING, "drain"): Phase.DRAINING,
    (Phase.SERVING, "drain"): Phase.DRAINING,
    (Phase.DRAINING, "caught up"): Phase.DRAINING,
    (Phase.DRAINING, "drain"): Phase.DRAINING,
}
WEIGHTS: dict[tuple[WeightState, WeightEvent], WeightState] = {
    (WeightState.WHOLE, "staged"): WeightState.QUIESCING,
    (WeightState.QUIESCING, "idle"): WeightState.WRITING,
    (WeightState.WRITING, "written"): WeightState.WHOLE,
    (WeightState.WRITING, "failed"): WeightState.MIXED,
    (WeightState.MIXED, "staged"): WeightState.QUIESCING,
}


def reported_state(
    phase: Phase, weights: WeightState, *, outdated: bool, staged: bool, paused: bool, released: bool
) -> mesh_pb2.WorkerState:
    """`outdated`: the desired state names other weights. `staged`: this worker has those ready to write."""
    by_precedence = (
        (phase is Phase.DRAINING, mesh_pb2.WORKER_STATE_DRAINING),
        (phase is Phase.STARTING, mesh_pb2.WORKER_STATE_STARTING),
        (weights.changing or staged, mesh_pb2.WORKER_STATE_UPDATING),
        (weights is WeightState.MIXED or outdated, mesh_pb2.WORKER_STATE_STALE),
        (paused, mesh_pb2.WORKER_STATE_PAUSED),  # before released, so that paused streams keep waiting
        (released, mesh_pb2.WORKER_STATE_RELEASED),
    )
    return next((state for applies, state in by_precedence if applies), mesh_pb2.WORKER_STATE_READY)
