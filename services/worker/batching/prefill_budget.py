"""What a step may spend on prompts: tokens, scores, and tiles for the vision tower."""

from ..protocol.scheduler_output import LogprobsParams
from ..protocol.sequence import Sequence, SequenceState

_SCORE_BYTES = 4 << 20  # of a step
_STATE_BYTES = 16 << 10  # as in a model of 8B parameters
_TOKENS_PER_TILE = 128  # a step looks at one tile for so many of --chunk-tokens


class PrefillBudget:
    """The first sequence to ask always gets some."""

    def __init__(self, chunk_tokens: int, prompt_tokens: int) -> None:
        self._tokens = prompt_tokens
        self._bytes = _SCORE_BYTES
        self._tiles = max(1, chunk_tokens // _TOKENS_PER_TILE)

    def take(self, sequence: Sequence, size: int) -> int:
        """How many of its next `size` tokens the step can afford."""
        start, cost = sequence.planned, min(_score_bytes(sequence.logprobs), _SCORE_BYTES)
        unscored = max(0, sequence.unscored - 1 - start)  # tokens before the first that predicts a score
        size = min(size, self._tokens)
        if cost:
            size = min(size, unscored + self._bytes // cost)
        for mm_input in sequence.extras.mm_inputs:
            # A tile that a prefix hit ends in is looked at whole, however few of its tokens are left.
            cut = (
                sequence.state is SequenceState.WAITING
                and mm_input.start < start < mm_input.start + mm_input.length
            )
            if mm_input.kind == "pixels" and size and (cut or start <= mm_input.start < start + size):
                if self._tiles:
                    self._tiles -= 1
                else:
                    size = max(0, mm_input.start - start)
        self._bytes -= cost * max(0, size - unscored)
        self._tokens -= size
        return size


def _score_bytes(wanted: LogprobsParams | None) -> int:
    """What one position's score takes on its way to the tokenizer. Each number is a Python object first."""
    if wanted is None or wanted.states == "sum":
        return 0
    return 512 + 32 * (2 * wanted.top + len(wanted.token_ids)) + _STATE_BYTES * bool(wanted.states)
