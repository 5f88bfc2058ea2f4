"""Gives a worker of its own to each sequence that may have killed workers. Plain policy."""

from bisect import insort
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Generic

from ..routing.candidates import Need, can_run
from ..routing.fleet import Fleet, Group
from ..routing.placement import Choice, Miss, Placer
from .ticket import T, Ticket


class Isolation(Generic[T]):
    """The least busy worker gets no other work until it is empty, and then runs the sequence alone.

    That is usually a prefill worker, or the replacement of a dead one. At most half of the workers are
    reserved like this, or else the only one.
    """

    def __init__(self, fleet: Fleet, placer: Placer) -> None:
        self.waiting: list[Ticket[T]] = []
        self.running: dict[Ticket[T], str] = {}  # with the incarnation of its worker
        self.reserved: set[str] = set()  # incarnations, as of the last `serve`
        self._fleet = fleet
        self._placer = placer

    def add(self, ticket: Ticket[T]) -> None:
        insort(self.waiting, ticket, key=lambda each: each.due)

    def calls(self) -> set[Hashable]:
        """The multi-sequence calls with an isolated sequence. Their others may kill workers too, so they wait."""
        return {ticket.call for ticket in (*self.waiting, *self.running) if ticket.call}

    def serve(self) -> Iterator[tuple[Ticket[T], Choice | Miss]]:
        self.reserved = set(self.running.values())
        for ticket in list(self.waiting):
            if len(self.reserved) >= max(1, len(self._fleet.workers) // 2):
                return
            if ticket.call and any(each.call == ticket.call for each in self.running):
                continue
            result = self._place(ticket.need, self._fleet.groups(ticket.model, ticket.pinned))
            if result is not Miss.BUSY:
                self.waiting.remove(ticket)
                if isinstance(result, Choice):
                    self.running[ticket] = result.decode.incarnation
                yield ticket, result

    def _place(self, need: Need, groups: list[Group]) -> Choice | Miss:
        workers = [each for group in groups for each in group.ready]
        able = [each for each in workers if can_run(each, need, need.max_new_tokens)]
        free = [each for each in able if each.incarnation not in self.reserved]
        chosen = min(free, key=lambda each: each.requests, default=None)
        if chosen:
            self.reserved.add(chosen.incarnation)
        if able and (chosen is None or chosen.requests):
            return Miss.BUSY
        others = frozenset(each.incarnation for each in workers if each is not chosen)
        return self._placer.place(replace(need, avoid=others), groups, rooms=False)
