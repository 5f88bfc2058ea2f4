"""The queue of sequences that wait for capacity. Plain policy: the caller passes the time in."""

import heapq
from bisect import insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Generic

from kvbaton.cluster.fair_share import light_below

from ..routing.fleet import Fleet
from ..routing.placement import Choice, Miss, Placer
from .admission import Admission
from .fairness import Fairness
from .isolation import Isolation
from .shares import Shares
from .ticket import T, Ticket


class Queue(Generic[T]):
    """Each tenant has a line, by arrival time adjusted for priority. The tenant with the lowest level is served first.

    No ticket overtakes one that waits for the same workers.
    """

    def __init__(self, fleet: Fleet, placer: Placer, limit: int, admission: Admission) -> None:
        self._admission = admission
        self._lines = defaultdict[str, list[Ticket[T]]](list)  # the earliest due first
        self._shares = Shares[T]()
        self._fairness = Fairness[T]()
        self._isolation = Isolation[T](fleet, placer)
        self._fleet = fleet
        self._placer = placer
        self._limit = limit
        self._latest = 0.0  # arrival

    def __len__(self) -> int:
        return (
            sum(map(len, self._lines.values()))
            + self._fairness.waiting.total()
            + len(self._isolation.waiting)
        )

    def __iter__(self) -> Iterator[Ticket[T]]:
        in_turns = filter(None, chain.from_iterable(zip_longest(*self._lines.values())))
        return iter([*self._isolation.waiting, *in_turns, *self._fairness.backlog()])

    def add(self, ticket: Ticket[T]) -> None:
        self._latest = max(self._latest, ticket.arrival)
        self._admission.receive(ticket)
        if ticket.isolated:
            self._isolation.add(ticket)
        elif self._fairness.add(ticket):
            insort(self._lines[ticket.tenant], ticket, key=lambda each: each.due)

    def remove(self, ticket: Ticket[T]) -> None:
        """Withdraw a ticket that waits."""
        if ticket.isolated:
            self._isolation.waiting.remove(ticket)
        elif not self._fairness.withdraw(ticket):
            self._pop(line := self._lines[ticket.tenant], line.index(ticket))

    def end(self, ticket: Ticket[T], choice: Choice, now: float, generated: int = 0) -> None:
        """Free the capacity of a ticket that was placed."""
        choice.end(now)
        self._shares.end(ticket, generated, now)
        if ticket.isolated:
            del self._isolation.running[ticket]
        elif ticket.call:
            self._fairness.count(choice, -1)

    def serve(self, now: float, *, rooms: bool) -> Iterator[tuple[Ticket[T], Choice | Miss]]:
        """Place all that can be placed, in order. BUSY here means that the ticket is pushed out of a full queue."""
        yield from self._isolation.serve()
        yield from self._serve_lines(rooms, now)
        while len(self) > self._limit and (ticket := self._shed()):
            yield ticket, Miss.BUSY

    def expire(self, now: float) -> Iterator[tuple[Ticket[T], Miss]]:
        """Refuse the tickets that have waited past the TTFT target."""
        for line in self._lines.values():
            for index in reversed(range(len(line))):
                if self._admission.expires(line[index], now):
                    yield self._pop(line, index), Miss.LATE

    def _serve_lines(self, rooms: bool, now: float) -> Iterator[tuple[Ticket[T], Choice | Miss]]:
        self._lines = defaultdict(list, {tenant: line for tenant, line in self._lines.items() if line})
        if not self._lines:
            return
        suspended = self._isolation.calls()
        full: set[str] = set()  # groups in which an earlier ticket waits: nobody may overtake it
        no_share: set[int] = set()  # API servers whose multi-sequence calls have reached the headroom
        threshold = light_below(levels := self._shares.levels(now))
        # Each tenant's level, and its place in its line.
        turns = sorted((levels.get(tenant, 0.0), tenant, 0) for tenant in self._lines)
        while turns:
            level, tenant, index = heapq.heappop(turns)
            ticket = (line := self._lines[tenant])[index]
            ticket.light = level < threshold
            if ticket.call and (
                ticket.call in suspended or (id(ticket.model) in no_share and not ticket.pinned)
            ):
                index += 1
            elif (result := self._place(ticket, full, no_share, rooms, now)) is None:
                index += 1
                if full and len(full) == len(self._fleet.groups({})):
                    return
            else:
                if isinstance(result, Choice):
                    level += self._shares.begin(ticket, result)
                    if ticket.call:
                        self._fairness.count(result, 1)
                yield self._pop(line, index), result
            if index < len(line):
                heapq.heappush(turns, (level, tenant, index))

    def _place(
        self, ticket: Ticket[T], full: set[str], no_share: set[int], rooms: bool, now: float
    ) -> Choice | Miss | None:
        """None if it must wait. Then `full` or `no_share` says what it waits for."""
        groups = self._fleet.groups(ticket.model, ticket.pinned, strictly=ticket.need.migration)
        if not (allowed := self._fairness.allowed(ticket, groups)) and groups:
            no_share.add(id(ticket.model))
            return None
        reserved = self._isolation.reserved
        free, need = [group for group in allowed if group.id not in full], ticket.need
        if reserved or ticket.tenant:
            need = replace(need, avoid=need.avoid | reserved, headroom=self._shares.headroom(ticket))
        plan = self._placer.plan(
            need, free, rooms=rooms, priority=ticket.priority, waited=now - ticket.arrival
        )
        if not isinstance(plan, Miss):
            return self._placer.take(plan) if self._admission.admits(ticket, plan, now) else Miss.LATE
        if plan is Miss.BUSY or reserved or len(free) < len(groups):
            full.update(group.id for group in allowed)
            return None
        return plan

    def _shed(self) -> Ticket[T] | None:
        """Drop from the tenant with the most tickets: from its largest backlog first, then from the end of its line.

        Never drop a stream that has begun.
        """
        waiting = self._fairness.waiting
        tenant = max(self._lines, key=lambda each: len(self._lines[each]) + waiting[each], default="")
        if ticket := self._fairness.shed(tenant):
            return ticket
        line = self._lines[tenant]
        index = next((index for index in reversed(range(len(line))) if not line[index].pinned), None)
        return None if index is None else self._pop(line, index)

    def _pop(self, line: list[Ticket[T]], index: int) -> Ticket[T]:
        ticket = line.pop(index)
        if successor := self._fairness.successor(ticket):
            successor.arrival = self._latest  # it joins behind all who wait now
            insort(line, successor, lo=index, key=lambda each: each.due)
        return ticket
