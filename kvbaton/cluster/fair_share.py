"""What tenants have used lately, by which the scheduler and each worker decide who goes first. Plain policy.

A tenant's level is its tokens divided by its weight. Serving the lowest level first keeps the tenants that want more
than they get at one level, which divides the tokens by weight. Those that want less stay below it.
"""

import math
from collections.abc import Mapping

OUTPUT_COST = 4  # in prompt tokens; about their ratio in a full batch on a GPU
MEMORY_SECONDS = 300.0  # after which a tenant that has used nothing is forgotten
_FADE_SECONDS = 0.25


class RecentUse:
    """The level of each tenant that has been served lately."""

    def __init__(self, half_life: float) -> None:
        self._half_life = half_life  # in seconds
        self.levels: dict[str, float] = {}
        self._charged: dict[str, float] = {}  # when each last was
        self._faded = -math.inf

    def charge(self, tenant: str, amount: float, now: float) -> None:
        self.fade(now)
        self.levels[tenant] = self.levels.get(tenant, 0.0) + amount
        self._charged[tenant] = now

    def fade(self, now: float) -> None:
        if now - self._faded >= _FADE_SECONDS:
            kept, self._faded = 0.5 ** ((now - self._faded) / self._half_life), now
            self._charged = {name: at for name, at in self._charged.items() if now - at < MEMORY_SECONDS}
            self.levels = {name: kept * self.levels[name] for name in self._charged}


def light_below(levels: Mapping[str, float]) -> float:
    """A tenant below this level is light: it uses far less than it could claim, and should not notice the others."""
    return max(levels.values(), default=0.0) / 2
