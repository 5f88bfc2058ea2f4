"""Which prompts a step serves, and how much of them. Plain policy: no clock and no torch.

Costs are counted in tokens at position 0. A later token costs more, because it attends to all before it. A prompt's
wait is the cost of the other prompts' chunks since it arrived.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from ..protocol.sequence import Sequence

_LONGEST_STEP = 0.105  # seconds; a new prompt waits for the two steps in flight
_LONGEST_OVER_SHORTEST = 8  # for a slow model, whose steps would otherwise be too small to be efficient
_IDLE_SHARE = 0.85  # of the shortest step, in which the GPU has compute to spare
_STEPS_FOR_A_BACKLOG = 8  # a backlog that needs more of the smallest steps gets up to twice their budget
_CROWD = 8  # waiting prompts, beyond which the budget grows with the square of their number
_STEPS_FOR_A_WAIT = 32  # the end of a crowd is not slowed down, since even its latest prompt has waited long
_LEAST_CHUNK = 64
_PATIENCE = 8  # once a prompt has waited this many times its cost, it is ahead of new ones of its priority
# For an 8B model, half of this is about the 10 s that a level is worth in the scheduler's queue. Length counts for no
# more than that half.
_COST_PER_PRIORITY = 1 << 20
_UNLIMITED = 1 << 40


class StepTimes(NamedTuple):
    """What a worker has measured of its steps, in seconds."""

    shortest: float  # of a step with a short prompt, which is mostly the time to read the weights
    token: float  # of each token in a large step, without its attention
    pair: float  # of the attention of one token to one position


@dataclass(frozen=True)
class Pacing:
    """A cost model, and the budgets of steps. By default only --chunk-tokens limits a step."""

    beside_decode: float = _UNLIMITED  # the budget while streams decode, and few prompts wait
    crowded: float = _UNLIMITED  # the most that it grows to as more wait
    alone: float = _UNLIMITED  # the budget while no stream decodes
    growth: float = 0.0  # of a token's cost, with each position
    aligned: bool = False  # whether a step's tokens should fill the tiles of a GPU's matmuls

    @classmethod
    def from_times(cls, times: StepTimes) -> "Pacing":
        """Beside decodes, prompts get about the compute that would idle while the step reads the weights."""
        most = max(_LONGEST_STEP, _LONGEST_OVER_SHORTEST * times.shortest) / times.token
        return cls(
            _IDLE_SHARE * times.shortest / times.token, 2 * most, most, times.pair / times.token, aligned=True
        )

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

    def budget(self, ready: list[Sequence], *, others_decode: bool) -> float:
        """Small steps keep streams even, and large ones end a queue sooner."""
        prompts = [each for each in ready if each.num_unscheduled_tokens > 1]
        if not prompts or (len(prompts) == len(ready) and not others_decode):
            return self.alone
        least = self.beside_decode
        for_backlog = min(2 * least, sum(map(self.cost_left, prompts)) / _STEPS_FOR_A_BACKLOG)
        for_crowd = least * (len(prompts) / _CROWD) ** 2
        for_wait = min(each.prefill_waited for each in prompts) / _STEPS_FOR_A_WAIT
        return min(max(least, for_backlog, for_crowd, for_wait), self.crowded)

    def cut(self, held: int, affordable: int, *, first: bool) -> int:
        """The chunk of a prompt that does not fit, for a step that holds some tokens already.

        A step's `first` prompt always advances, however costly its tokens.
        """
        if not self.aligned:
            return max(affordable, 2 * first)
        least = _LEAST_CHUNK * first
        tile = 256 if held + affordable < 1024 else 512
        size = (held + affordable) // tile * tile - held
        return max(size, least + -(held + least) % 256)
