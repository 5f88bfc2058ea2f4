"""Each tenant's use of the fleet, as this scheduler sees it. Plain policy."""

from collections import Counter
from typing import Generic

from kvbaton.cluster.fair_share import OUTPUT_COST, RecentUse

from ..routing.candidates import HEADROOM
from ..routing.placement import Choice
from .ticket import T, Ticket

HALF_LIFE_SECONDS = 5.0
EXPECTED_OUTPUT = 256  # tokens


class Shares(Generic[T]):
    """A running sequence counts in full, by an estimate. Once it has ended, it counts by what it took, and fades."""

    def __init__(self) -> None:
        self._ended = RecentUse(HALF_LIFE_SECONDS)
        self._running: dict[Ticket[T], int] = {}  # with the prompt tokens that it had to compute
        self._estimates: dict[str, float] = {}
        self._counts = Counter[str]()

    def levels(self, now: float) -> dict[str, float]:
        self._ended.fade(now)
        ended = self._ended.levels
        return ended | {tenant: held + ended.get(tenant, 0.0) for tenant, held in self._estimates.items()}

    def headroom(self, ticket: Ticket[T]) -> float:
        """Light tenants get the headroom, but leave a quarter of it to those that have nothing running."""
        if not ticket.tenant:
            return 0.0
        if not ticket.light:
            return 1 / HEADROOM
        return 1 / HEADROOM / 4 if ticket.tenant in self._counts else 0.0

    def begin(self, ticket: Ticket[T], choice: Choice) -> float:
        """Returns what it adds to its tenant's level."""
        if not (tenant := ticket.tenant):
            return 0.0
        work = self._running[ticket] = choice.prefilling.prefill_tokens
        estimate = _estimate(ticket, work)
        self._estimates[tenant] = self._estimates.get(tenant, 0.0) + estimate
        self._counts[tenant] += 1
        return estimate

    def end(self, ticket: Ticket[T], generated: int, now: float) -> None:
        if (work := self._running.pop(ticket, None)) is None:
            return
        tenant = ticket.tenant
        self._ended.charge(tenant, (work + OUTPUT_COST * generated) / ticket.weight, now)
        self._estimates[tenant] -= _estimate(ticket, work)
        self._counts[tenant] -= 1
        if not self._counts[tenant]:
            del self._estimates[tenant], self._counts[tenant]


def _estimate(ticket: Ticket[T], work: int) -> float:
    return (work + OUTPUT_COST * min(ticket.need.max_new_tokens, EXPECTED_OUTPUT)) / ticket.weight
