"""A sequence's place in the queue."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..routing.candidates import Need

T = TypeVar("T")
# Each level of priority is worth this much waiting, so a low priority is delayed and never starved.
SECONDS_PER_PRIORITY = 10.0


@dataclass(eq=False, slots=True)
class Ticket(Generic[T]):
    """A sequence that waits to be placed."""

    need: Need
    model: Mapping[str, str]
    pinned: str  # the fingerprint that its stream began on, if it has begun
    priority: int
    arrival: float
    owner: T
    call: Hashable = None  # names its call, if that has several sequences
    isolated: bool = False  # it must run alone on a worker
    patient: bool = False  # it is not refused for the TTFT target
    tenant: str = ""  # and `weight`, as in scheduler.proto
    weight: float = 1.0
    light: bool = False  # whether its tenant was light when the queue last tried to place it
    handicap: float = 0.0  # it counts as having arrived so much later

    @property
    def due(self) -> float:
        return self.arrival + self.handicap - self.priority * SECONDS_PER_PRIORITY
