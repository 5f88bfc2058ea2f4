"""What a step may spend on prompts: tokens, prompt logprobs, and image tiles for the vision encoder."""

from ..protocol.scheduler_output import LogprobsParams
from ..protocol.sequence import Sequence, SequenceState

_LOGPROB_BYTES = 4 << 20  # of a step
_HIDDEN_STATE_BYTES = 16 << 10  # as in a model of 8B parameters
_TOKENS_PER_TILE = 128  # a step encodes one tile for this many of --chunk-tokens


class PrefillBudget:
    """What is left of one step's budget. The first sequence to ask always gets some."""

    def __init__(self, chunk_tokens: int, prompt_tokens: int) -> None:
        self._tokens = prompt_tokens
        self._bytes = _LOGPROB_BYTES
        self._tiles = max(1, chunk_tokens // _TOKENS_PER_TILE)

    def take(self, sequence: Sequence, size: int) -> int:
        """How many of its next `size` tokens the step can afford."""
        start, request = sequence.num_scheduled_tokens, sequence.request
        cost = min(_logprob_bytes(request.logprobs), _LOGPROB_BYTES)
        free = max(0, sequence.next_logprob - 1 - start)  # tokens before the first whose logits are wanted
        size = min(size, self._tokens)
        if cost:
            size = min(size, free + self._bytes // cost)
        for mm_input in request.extras.mm_inputs:
            # If a prefix hit ends inside a tile, the whole tile is encoded, however few of its tokens are left.
            inside = mm_input.start < start < mm_input.start + mm_input.length
            reached = start <= mm_input.start < start + size or (
                inside and sequence.state is SequenceState.WAITING
            )
            if mm_input.kind == "pixels" and size and reached:
                if self._tiles:
                    self._tiles -= 1
                else:
                    size = max(0, mm_input.start - start)
        self._bytes -= cost * max(0, size - free)
        self._tokens -= size
        return size


def _logprob_bytes(wanted: LogprobsParams | None) -> int:
    """What one position takes on its way to the API server. Each number is a Python object first."""
    if wanted is None or wanted.states == "sum":
        return 0
    return 512 + 32 * (2 * wanted.top + len(wanted.token_ids)) + _HIDDEN_STATE_BYTES * bool(wanted.states)
