"""What a step may spend on prompts: compute, prompt logprobs, and the vision tower's work."""

from ..kvcache.spec import SNAPSHOT_MARGIN
from ..protocol.scheduler_output import LogprobsParams
from ..protocol.sequence import Sequence
from .pacing import Pacing
from .tower import TowerScheduler

_LOGPROB_BYTES = 4 << 20  # of a step
_HIDDEN_STATE_BYTES = 16 << 10  # as in a model of 8B parameters


class PrefillBudget:
    """What is left of one step's budget. The first sequence to ask always gets some."""

    def __init__(self, pacing: Pacing, cost: float, page_size: int, tower: TowerScheduler | None) -> None:
        self._pacing, self._budget, self._page_size = pacing, cost, page_size
        self._spent, self._ends_prompt, self._full = 0.0, False, False
        self._bytes, self._tower = _LOGPROB_BYTES, tower

    def take(self, sequence: Sequence, size: int, held: int) -> int:
        """How many of its next `size` tokens the step can afford. The step has `held` tokens so far."""
        start, request = sequence.num_scheduled_tokens, sequence.request
        cost = min(_logprob_bytes(request.logprobs), _LOGPROB_BYTES)
        free = max(0, sequence.next_logprob - 1 - start)  # tokens before the first whose logits are wanted
        wanted, size = size, self._paced(sequence, size, held)
        paced = size
        if cost:
            size = min(size, free + self._bytes // cost)
        if self._tower:
            size = self._tower.take(sequence, size)
        self._bytes -= cost * max(0, size - free)
        self._spent += self._pacing.cost(start, size)
        self._full |= size == paced < wanted
        # A snapshot may hold back the prompt's last tokens.
        self._ends_prompt |= (
            size > 0 and sequence.num_unscheduled_tokens - size < self._page_size + SNAPSHOT_MARGIN
        )
        return size

    def _paced(self, sequence: Sequence, size: int, held: int) -> int:
        pacing, start, budget = self._pacing, sequence.num_scheduled_tokens, self._budget
        if self._full:
            return 0
        if self._ends_prompt and pacing.cost_left(sequence) > pacing.alone:
            # A first token should not wait for a long prompt's full chunk.
            budget = min(budget, pacing.beside_decode)
        if (affordable := pacing.affordable(start, budget - self._spent)) >= size:
            return size
        return min(size, pacing.cut(held, affordable, first=not self._spent))


def _logprob_bytes(wanted: LogprobsParams | None) -> int:
    """What one position takes on its way to the API server. Each number is a Python object first."""
    if wanted is None or wanted.states == "sum":
        return 0
    return 512 + 32 * (2 * wanted.top + len(wanted.token_ids)) + _HIDDEN_STATE_BYTES * bool(wanted.states)
