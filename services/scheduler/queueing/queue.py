"""The queue of sequences that wait for capacity. Plain policy: the caller passes the time in."""

from bisect import insort
from collections.abc import Iterator
from dataclasses import replace
from typing import Generic

from ..routing.fleet import Fleet
from ..routing.placement import Choice, Miss, Placer
from .admission import Admission
from .fairness import Fairness
from .isolation import Isolation
from .ticket import T, Ticket


class Queue(Generic[T]):
    """Serves tickets by arrival time, adjusted for priority. None overtakes one that waits for the same workers."""

    def __init__(self, fleet: Fleet, placer: Placer, limit: int, admission: Admission) -> None:
        self._admission = admission
        self._line: list[Ticket[T]] = []  # the earliest due first
        self._fairness = Fairness[T]()
        self._isolation = Isolation[T](fleet, placer)
        self._fleet = fleet
        self._placer = placer
        self._limit = limit
        self._latest = 0.0  # arrival

    def __len__(self) -> int:
        return len(self._line) + self._fairness.waiting + len(self._isolation.waiting)

    def __iter__(self) -> Iterator[Ticket[T]]:
        return iter([*self._isolation.waiting, *self._line, *self._fairness.backlog()])

    def add(self, ticket: Ticket[T]) -> None:
        self._latest = max(self._latest, ticket.arrival)
        self._admission.receive(ticket)
        if ticket.isolated:
            self._isolation.add(ticket)
        elif self._fairness.add(ticket):
            insort(self._line, ticket, key=lambda each: each.due)

    def remove(self, ticket: Ticket[T]) -> None:
        """Withdraw a ticket that waits."""
        if ticket.isolated:
            self._isolation.waiting.remove(ticket)
        elif not self._fairness.withdraw(ticket):
            self._pop(self._line.index(ticket))

    def end(self, ticket: Ticket[T], choice: Choice, now: float) -> None:
        """Free the capacity of a ticket that was placed."""
        choice.end(now)
        if ticket.isolated:
            del self._isolation.running[ticket]
        elif ticket.call:
            self._fairness.count(choice, -1)

    def serve(self, now: float, *, rooms: bool) -> Iterator[tuple[Ticket[T], Choice | Miss]]:
        """Place all that can be placed, in order. BUSY here means that the ticket is pushed out of a full queue."""
        yield from self._isolation.serve()
        yield from self._serve_line(rooms, now)
        # Drop from the largest backlog first, then from the end of the line. Never drop a stream that has begun.
        while len(self) > self._limit and (ticket := self._fairness.shed()):
            yield ticket, Miss.BUSY
        for index in reversed(range(len(self._line))):
            if len(self) <= self._limit:
                break
            if not self._line[index].pinned:
                yield self._pop(index), Miss.BUSY

    def expire(self, now: float) -> Iterator[tuple[Ticket[T], Miss]]:
        """Refuse the tickets that have waited past the TTFT target."""
        for index in reversed(range(len(self._line))):
            if self._admission.expires(self._line[index], now):
                yield self._pop(index), Miss.LATE

    def _serve_line(self, rooms: bool, now: float) -> Iterator[tuple[Ticket[T], Choice | Miss]]:
        reserved, suspended = self._isolation.reserved, self._isolation.calls()
        full: set[str] = set()  # groups in which an earlier ticket waits: nobody may overtake it
        no_share: set[int] = set()  # API servers whose multi-sequence calls have reached the headroom
        index = 0
        while index < len(self._line):
            ticket = self._line[index]
            if ticket.call and (
                ticket.call in suspended or (id(ticket.model) in no_share and not ticket.pinned)
            ):
                index += 1
                continue
            groups = self._fleet.groups(ticket.model, ticket.pinned, strictly=ticket.need.migration)
            if not (allowed := self._fairness.allowed(ticket, groups)) and groups:
                no_share.add(id(ticket.model))
                continue
            free = [group for group in allowed if group.id not in full]
            need = replace(ticket.need, avoid=ticket.need.avoid | reserved) if reserved else ticket.need
            plan = self._placer.plan(
                need, free, rooms=rooms, priority=ticket.priority, waited=now - ticket.arrival
            )
            if isinstance(plan, Miss):
                result: Choice | Miss = plan
            else:
                result = self._placer.take(plan) if self._admission.admits(ticket, plan, now) else Miss.LATE
            if plan is Miss.BUSY or (isinstance(plan, Miss) and (reserved or len(free) < len(groups))):
                full.update(group.id for group in allowed)
                index += 1
                if len(full) == len(self._fleet.groups({})):
                    break
            else:
                if ticket.call and isinstance(result, Choice):
                    self._fairness.count(result, 1)
                yield self._pop(index), result

    def _pop(self, index: int) -> Ticket[T]:
        ticket = self._line.pop(index)
        if successor := self._fairness.successor(ticket):
            successor.arrival = self._latest  # it joins behind all who wait now
            insort(self._line, successor, lo=index, key=lambda each: each.due)
        return ticket
