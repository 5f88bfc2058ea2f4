"""Keeps new sequences in order while the index is asked about some of them. Plain policy."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic

from .ticket import T, Ticket


class Arrivals(Generic[T]):
    """Tickets on their way to the queue. They do not wait for capacity, so its limit does not count them."""

    def __init__(self) -> None:
        self._held: OrderedDict[Ticket[T], bool] = OrderedDict()

    def add(self, ticket: Ticket[T], *, held: bool) -> None:
        self._held[ticket] = held

    def let_go(self, ticket: Ticket[T]) -> None:
        if ticket in self._held:
            self._held[ticket] = False

    def withdraw(self, ticket: Ticket[T]) -> bool:
        """Returns False if it has moved on."""
        return self._held.pop(ticket, None) is not None

    def take(self) -> Iterator[Ticket[T]]:
        """Those that came before the first one that is held."""
        while self._held and not next(iter(self._held.values())):
            yield self._held.popitem(last=False)[0]
