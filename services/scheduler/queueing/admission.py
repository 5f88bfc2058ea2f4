"""Which sequences an overloaded fleet refuses, so that the others meet the TTFT target. Plain policy.

Workers compute the cheapest prompt first, and with a target the queue favours short prompts too. So those that
would be late are the costliest, and refusing them saves the most work for each request that is lost.
"""

import math
from collections import defaultdict

from ..routing.candidates import Plan
from ..routing.demand import Demands
from ..routing.fleet import Fleet
from ..routing.forecast import Forecast
from .ticket import T, Ticket

BUSY = 0.8  # a group is overloaded once it is asked for this share of the prompts that it can compute
CROWD = 8  # a burst shows sooner, as so many prompts on the best worker
MARGIN = 1.2  # on a predicted wait
# A prompt gets cheaper as it runs, so only new ones below this share of its cost overtake it.
OVERTAKING = 0.6
TARGETS_PER_DOUBLING = 0.5  # a prompt of twice the length counts as having arrived so much later
DOUBLINGS_PER_PRIORITY = 24  # more than any length makes up for
_FORGOTTEN = 1e-4  # seconds of work


class Admission:
    """Refuses a sequence only if it would be late, and there is no room for late ones."""

    def __init__(self, fleet: Fleet, forecast: Forecast, demands: Demands) -> None:
        self._fleet, self._forecast, self._demands = fleet, forecast, demands
        self._full_at = -math.inf  # when a ticket last waited in vain
        self._admitted = defaultdict[int, float](float)  # the seconds of recent prompts, by priority
        self._faded_at: float | None = None

    def receive(self, ticket: Ticket[T]) -> None:
        if self._forecast.ttft < math.inf and not ticket.pinned:
            doublings = math.log2(max(1, ticket.need.length)) - DOUBLINGS_PER_PRIORITY * ticket.priority
            ticket.handicap = TARGETS_PER_DOUBLING * self._forecast.ttft * doublings

    def expires(self, ticket: Ticket[T], now: float) -> bool:
        """Whether to refuse a ticket that no worker has had capacity for. Ask this of every ticket on each tick."""
        if any(group.on_hold for group in self._fleet.groups(ticket.model, ticket.pinned)):
            ticket.patient = True
        if now - ticket.arrival <= self._forecast.ttft or not self._may_refuse(ticket):
            return False
        self._full_at = now
        return True

    def admits(self, ticket: Ticket[T], plan: Plan, now: float) -> bool:
        if not self._forecast.has_targets or ticket.need.migration:
            return True
        refused = self._is_late_and_crowded(ticket, plan, now) and self._may_refuse(ticket)
        self._demands.of(plan.job.group).add(ticket.need, plan.computing.prompt.seconds)
        if not refused:
            self._admitted[ticket.priority] += plan.computing.prompt.seconds
        return not refused

    def forget(self, now: float) -> None:
        kept, self._faded_at = math.exp(((self._faded_at or now) - now) / self._demands.horizon), now
        faded = {
            priority: kept * each for priority, each in self._admitted.items() if kept * each > _FORGOTTEN
        }
        self._admitted = defaultdict(float, faded)

    def _is_late_and_crowded(self, ticket: Ticket[T], plan: Plan, now: float) -> bool:
        forecast, demand = self._forecast, self._demands.of(plan.job.group)
        worker, prompt = plan.computing.worker, plan.computing.prompt
        crowded = (
            len(worker.prompts) >= CROWD * worker.dp
            or now - self._full_at < demand.horizon
            or demand.rate() > BUSY * demand.capacity
        )
        # Its last heartbeat may still show a request that has ended.
        idle = not worker.own.requests and worker.requests <= 1
        if not crowded or idle or plan.job.group.on_hold:
            return False
        overtaken = demand.rate(below=OVERTAKING * prompt.seconds) / demand.capacity
        return plan.job.waited + MARGIN * forecast.first_token(worker, prompt, overtaken) > forecast.ttft

    def _may_refuse(self, ticket: Ticket[T]) -> bool:
        """Refusing one sequence of a call would fail its others, which may have begun. A light tenant is not the cause.

        Lower priorities go first, while they are most of the work.
        """
        if ticket.patient or ticket.pinned or ticket.call or ticket.need.migration or ticket.light:
            return False
        lower = sum(seconds for priority, seconds in self._admitted.items() if priority < ticket.priority)
        return 2 * lower <= sum(self._admitted.values())
