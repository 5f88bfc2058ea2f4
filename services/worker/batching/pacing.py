"""Which prompts a step serves, and how much of them. Plain policy: no clock and no torch.

Costs are counted in tokens at position 0. A later token costs more, because it attends to all before it. A prompt's
wait is the cost of the other prompts' chunks since it arrived.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from kvbaton.cluster.step_costs import TPOT_SHARE, Division, StepCosts, Streams

from ..protocol.sequence import Sequence

_LONGEST_STEP = 0.105  # seconds; a new prompt waits for the two steps in flight
_LONGEST_OVER_SHORTEST = 8  # for a slow model, whose steps would otherwise be too small to be efficient
_SHORT_STEP = 128  # tokens; such a step still takes about as long as reading the weights
_IDLE_SHARE = 0.9  # of that step, in which the GPU has compute to spare
_STEPS_IN_A_TTFT = 8
_CREDITS, _CREDIT_SPENT = (-2, 1), 0.4  # its bounds, in TPOT targets, and the share that one step may use
_STEPS_FOR_A_BACKLOG = 8  # a backlog that needs more of the smallest steps gets up to twice their budget
_CROWD = 8  # waiting prompts, beyond which the budget grows with the square of their number
_STEPS_FOR_A_WAIT = 32  # the end of a crowd is not slowed down, since even its latest prompt has waited long
_LEAST_CHUNK, _LEAST_CPU_CHUNK = 64, 16
_PATIENCE = 8  # once a prompt has waited this many times its cost, it is ahead of new ones of its priority
# For an 8B model, half of this is about the 10 s that a level is worth in the scheduler's queue. Length counts for no
# more than that half.
_COST_PER_PRIORITY = 1 << 20
_UNLIMITED = 1 << 40


class Pace(NamedTuple):
    """What the next step gives to prompts."""

    budget: float
    division: Division | None = None  # with one, they get a step of their own, beside those of the streams


@dataclass(frozen=True)
class Pacing:
    """A cost model, and the budgets of steps. By default only --chunk-tokens limits a step."""

    beside_decode: float = _UNLIMITED  # the budget while streams decode, and few prompts wait
    crowded: float = _UNLIMITED  # the most that it grows to as more wait
    alone: float = _UNLIMITED  # the budget while no stream decodes
    growth: float = 0.0  # of a token's cost, with each position
    aligned: bool = False  # whether a step's tokens should fill the tiles of a GPU's matmuls
    costs: StepCosts | None = None  # without them there are no targets, and no divisions
    tpot: float | None = None  # the targets, in seconds
    ttft: float | None = None

    @classmethod
    def from_costs(cls, costs: StepCosts, tpot: float | None = None, ttft: float | None = None) -> "Pacing":
        """For a GPU. Beside decodes, prompts get about the compute that would idle while the step reads the weights."""
        shortest = costs.step_seconds(_SHORT_STEP)
        longest = max(_LONGEST_STEP, _LONGEST_OVER_SHORTEST * shortest)
        if ttft:
            longest = min(longest, max(ttft / _STEPS_IN_A_TTFT, _LONGEST_OVER_SHORTEST / 2 * shortest))
        least, most = _IDLE_SHARE * shortest / costs.token, longest / costs.token
        return cls(least, 2 * most, most, costs.pair / costs.token, True, costs, tpot, ttft)

    def cost(self, start: int, size: int) -> float:
        return size * (1 + self.growth * (start + size / 2))

    def affordable(self, start: int, budget: float) -> int:
        """The inverse of `cost`."""
        first = 1 + self.growth * start
        return max(0, int(2 * budget / (first + math.sqrt(first**2 + 2 * self.growth * max(budget, 0)))))

    def cost_left(self, prompt: Sequence) -> float:
        return self.cost(prompt.num_scheduled_tokens, prompt.num_unscheduled_tokens)

    def due(self, prompt: Sequence, *, aged: bool) -> tuple[bool, float]:
        """The lowest goes first: a stream that resumes, a higher priority, and then a shorter prompt.

        In a step that counts how prompts have `aged`, their waits make up for length and priority, so none starves.
        """
        cost, priority = self.cost_left(prompt), _COST_PER_PRIORITY * prompt.request.priority
        if aged:
            cost = min(_PATIENCE * cost, _COST_PER_PRIORITY / 2) - prompt.prefill_waited
        return not prompt.num_output_tokens, min(cost, _COST_PER_PRIORITY / 2) - priority

    def pace(
        self, prompts: list[Sequence], streams: Streams, credit: float = 0.0, *, divided: bool = False
    ) -> Pace:
        """Prompts get all the time that a TPOT target leaves, in the way that gets the most of them done.

        The GPU is not divided for what one step can take along, unless it is `divided` already.
        """
        if not (prompts and streams.rows):
            return Pace(self.alone)
        costs, backlog = self.costs, sum(map(self.cost_left, prompts))
        if costs and self.tpot:
            seconds = TPOT_SHARE * self.tpot + _CREDIT_SPENT * credit
            budget = min(costs.tokens_within(streams, seconds), self.crowded)
        else:
            budget = self._even_budget(prompts, streams, backlog)
            seconds = costs.step_seconds(streams.rows + budget, context=streams.context) if costs else 0
        if costs and (divided or backlog > budget) and (division := costs.share(streams, seconds).division):
            return Pace(self.alone / 2, division)
        return Pace(budget)

    def earn(self, credit: float, seconds: float) -> float:
        """The credit after a step of streams: how far the latest steps are ahead of the TPOT target.

        TPOT is a mean, so later steps can make up for whole tiles and for errors of the costs.
        """
        if not self.tpot:
            return 0.0
        least, most = (each * self.tpot for each in _CREDITS)
        return min(max(least, credit + TPOT_SHARE * self.tpot - seconds), most)

    def _even_budget(self, prompts: list[Sequence], streams: Streams, backlog: float) -> float:
        """Small steps keep streams even, and large ones end a queue sooner."""
        least = self.beside_decode
        for_backlog = min(2 * least, backlog / _STEPS_FOR_A_BACKLOG)
        for_crowd = least * (len(prompts) / _CROWD) ** 2
        for_wait = min(each.prefill_waited for each in prompts) / _STEPS_FOR_A_WAIT
        for_ttft = 0.0
        if self.costs and self.ttft:  # so few steps that the backlog ends within half of the target
            spare = self.ttft / 2 - backlog * self.costs.token
            for_ttft = backlog * self.costs.decode_seconds(streams) / spare if spare > 0 else self.crowded
        return min(max(least, for_backlog, for_crowd, for_wait, for_ttft), self.crowded)

    def cut(self, held: int, affordable: int, *, first: bool) -> int:
        """The chunk of a prompt that does not fit, for a step that holds some tokens already.

        A step's `first` prompt always advances, however costly its tokens.
        """
        if not self.aligned:
            return max(affordable, (_LEAST_CPU_CHUNK if self.tpot else 2) * first)
        least, total = _LEAST_CHUNK * first, held + affordable
        # A step below 256 tokens is little quicker, so only a tight target is worth it.
        smallest = 64 if self.tpot and total < 256 else 256
        tile = smallest if total < 1024 else 512
        return max(total // tile * tile - held, least + -(held + least) % smallest)
