"""Divides a worker's steps among tenants. Plain policy: the engine passes the time in."""

from collections import defaultdict

from kvbaton.cluster.fair_share import OUTPUT_COST, RecentUse, light_below

from ..protocol.scheduler_output import Row
from ..protocol.sequence import Sequence
from .pacing import Pace, Pacing

# A new flood goes first until it has caught up with a quiet tenant's level, so that must not be high. But a long
# prompt should not make its tenant heavy.
_HALF_LIFE_SECONDS = 1.5
_LIGHT_STEP = 1 / 2  # of the budget without streams: the least that a light tenant's prompts get
_HEAVY_STEP = 4  # times the budget beside streams: the most that others get while a light tenant may come


class Shares:
    """Without tenants, no level is ever set, and each method leaves things as they are."""

    def __init__(self) -> None:
        self._use = RecentUse(_HALF_LIFE_SECONDS)
        self._light_below = 0.0

    def charge(self, sequences: list[Sequence], rows: list[Row], now: float) -> None:
        """A step has computed these rows."""
        amounts = defaultdict[str, float](float)
        for sequence, row in zip(sequences, rows, strict=True):
            if tenant := sequence.request.tenant:
                amounts[tenant] += max(row.size, OUTPUT_COST) / sequence.request.weight
        for tenant, amount in amounts.items():
            self._use.charge(tenant, amount, now)
        self._use.fade(now)
        self._light_below = light_below(self._use.levels)

    def is_light(self, sequence: Sequence) -> bool:
        return self._level(sequence) < self._light_below

    def order(self, prompts: list[Sequence]) -> list[Sequence]:
        """The lowest level first, and otherwise as they are."""
        return sorted(prompts, key=self._level) if self._light_below else prompts

    def adjust(self, pace: Pace, prompts: list[Sequence], pacing: Pacing) -> Pace:
        """A light tenant's prompt waits for the steps in flight, and each of its own steps carries others' streams.

        So the former are kept short, and the latter few, unless a TPOT target has sized them. Its last step
        has no budget to spare for other prompts, which would delay its first token.
        """
        if not (prompts and self._light_below):
            return pace
        if backlog := sum(map(pacing.cost_left, filter(self.is_light, prompts))):
            budget = pace.budget if pacing.tpot else max(pace.budget, _LIGHT_STEP * pacing.alone)
            return pace._replace(budget=min(budget, backlog + 1))  # one more, against rounding
        if min(self._use.levels.values()) < self._light_below:
            return pace._replace(budget=min(pace.budget, _HEAVY_STEP * pacing.beside_decode))
        return pace

    def _level(self, sequence: Sequence) -> float:
        return self._use.levels.get(sequence.request.tenant, 0.0)
