"""The queue of sequences that wait for room. Plain policy: the caller brings the time."""

from bisect import insort
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from .fleet import Fleet
from .placement import Choice, Miss, Need, Placer

T = TypeVar("T")
# Each level of priority is worth this much waiting, so a low priority is delayed and never starved.
SECONDS_PER_PRIORITY = 10.0


@dataclass(eq=False, slots=True)
class Ticket(Generic[T]):
    need: Need
    model: Mapping[str, str]
    pinned: str  # the fingerprint that its stream began on, if it has begun
    priority: int
    arrival: float
    owner: T

    @property
    def due(self) -> float:
        return self.arrival - self.priority * SECONDS_PER_PRIORITY


class Queue(Generic[T]):
    def __init__(self, fleet: Fleet, placer: Placer, limit: int) -> None:
        self.tickets: list[Ticket[T]] = []
        self._fleet = fleet
        self._placer = placer
        self._limit = limit

    def add(self, ticket: Ticket[T]) -> None:
        insort(self.tickets, ticket, key=lambda each: each.due)

    def serve(self, *, rooms: bool) -> Iterator[tuple[Ticket[T], Choice | Miss]]:
        """Place all that can be placed, in order. BUSY here means that the ticket is pushed out of a full queue."""
        full: set[str] = set()  # groups in which an earlier ticket waits: nobody may overtake it
        index = 0
        while index < len(self.tickets):
            ticket = self.tickets[index]
            groups = self._fleet.groups(ticket.model, ticket.pinned, strictly=ticket.need.migration)
            free = [group for group in groups if group.id not in full]
            result = self._placer.place(ticket.need, free, rooms=rooms)
            if result is Miss.BUSY or (isinstance(result, Miss) and len(free) < len(groups)):
                full.update(group.id for group in groups)
                index += 1
                if len(full) == len(self._fleet.groups({})):
                    break
            else:
                yield self.tickets.pop(index), result
        # The last in line go first. A stream that has begun is never pushed out.
        for index in reversed(range(len(self.tickets))):
            if len(self.tickets) <= self._limit:
                break
            if not self.tickets[index].pinned:
                yield self.tickets.pop(index), Miss.BUSY
