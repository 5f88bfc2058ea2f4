"""Keeps a call with many sequences (a batch, or n above 1) from starving other calls. Plain policy."""

from bisect import insort
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Generic

from ..routing.candidates import HEADROOM
from ..routing.fleet import Group
from ..routing.placement import Choice
from .ticket import T, Ticket

IN_LINE = 8  # the most tickets of one call in the main queue


class Fairness(Generic[T]):
    """A multi-sequence call has only a few tickets in the line at once. The others wait in its backlog.

    A stream that has begun is exempt: it goes straight to the line, and may use the headroom.
    """

    def __init__(self) -> None:
        self.waiting = Counter[str]()  # in all backlogs, by tenant
        self._in_line = Counter[Hashable]()
        self._backlogs: dict[Hashable, list[Ticket[T]]] = {}
        # What their placed sequences hold, by the incarnation of the worker that generates them.
        self._slots = Counter[str]()
        self._kv_tokens = Counter[str]()

    def backlog(self) -> Iterator[Ticket[T]]:
        return (ticket for backlog in self._backlogs.values() for ticket in backlog)

    def add(self, ticket: Ticket[T]) -> bool:
        """Returns whether it may join the line now."""
        if not ticket.call or ticket.pinned:
            return True
        if self._in_line[ticket.call] < IN_LINE:
            self._in_line[ticket.call] += 1
            return True
        insort(self._backlogs.setdefault(ticket.call, []), ticket, key=lambda each: each.due)
        self.waiting[ticket.tenant] += 1
        return False

    def successor(self, ticket: Ticket[T]) -> Ticket[T] | None:
        """The ticket of the same call that joins the line in place of one that has left it."""
        if not ticket.call or ticket.pinned:
            return None
        if ticket.call in self._backlogs:
            return self._take(ticket.call, 0)
        self._in_line -= {ticket.call: 1}  # this form drops a count of zero
        return None

    def withdraw(self, ticket: Ticket[T]) -> bool:
        """Returns False if it is in no backlog."""
        backlog = self._backlogs.get(ticket.call, [])
        return ticket in backlog and bool(self._take(ticket.call, backlog.index(ticket)))

    def shed(self, tenant: str) -> Ticket[T] | None:
        """Drop the last ticket of the tenant's longest backlog."""
        if not (calls := [call for call, backlog in self._backlogs.items() if backlog[0].tenant == tenant]):
            return None
        return self._take(max(calls, key=lambda call: len(self._backlogs[call])), -1)

    def count(self, choice: Choice, sign: int) -> None:
        worker = choice.decode.incarnation
        self._slots[worker] += sign
        self._kv_tokens[worker] += sign * choice.generating.kv_tokens
        if not self._slots[worker]:
            del self._slots[worker], self._kv_tokens[worker]

    def allowed(self, ticket: Ticket[T], groups: list[Group]) -> list[Group]:
        """The groups in which placing it would leave the headroom free."""
        if not ticket.call or ticket.pinned or ticket.light:
            return groups
        return [group for group in groups if self._has_share(ticket, group)]

    def _has_share(self, ticket: Ticket[T], group: Group) -> bool:
        """The headroom is kept in the pool where placement looks first. A single request may not get another."""
        need = ticket.need
        by_prefill = need.max_new_tokens == 1 and group.prefill.ready
        workers = by_prefill or group.generating.ready or group.prefill.ready
        if not (taken := sum(self._slots[each.incarnation] for each in workers)):
            return True
        slots, capacity = sum(each.max_running for each in workers), sum(each.capacity for each in workers)
        uncached = 0 if need.near else need.length  # a sample shares the pages of the first one's prompt
        kv_tokens = sum(self._kv_tokens[each.incarnation] for each in workers)
        kv_tokens += workers[0].kv_tokens_for(need.length, uncached, need.max_new_tokens)
        return taken < slots - slots // HEADROOM and kv_tokens <= capacity - capacity // HEADROOM

    def _take(self, call: Hashable, index: int) -> Ticket[T]:
        ticket = self._backlogs[call].pop(index)
        self.waiting[ticket.tenant] -= 1
        if not self._backlogs[call]:
            del self._backlogs[call]
        return ticket
