"""The logits processor that ends a thought once it has used its budget."""

from collections.abc import Callable

import numpy as np

from kvbaton.sampling_params import ThinkingBudget

from ..protocol.scheduler_output import Fault, NewRequestData
from .logits import Logits, SequenceView

Decode = Callable[[list[int]], bytes]


class CloseThought:
    """`thinking_token_budget`. It reads the output as text, as the API server's parser does, so the two agree."""

    reads_output = True

    def __init__(self, decode: Decode) -> None:
        self._decode = decode

    def add_request(self, request: NewRequestData) -> ThinkingBudget | None:
        return request.sampling.thinking_budget

    def apply(self, logits: Logits, rows: list[tuple[int, SequenceView, ThinkingBudget]]) -> None:
        for row, sequence, budget in rows:
            if len(sequence.output) < budget.tokens:
                continue
            try:
                text, opening = self._decode(sequence.output).lstrip(), budget.opening.strip().encode()
            except Exception as error:  # whatever the tokenizer's files make its libraries raise
                sequence.end(Fault(-1, "thinking_token_budget", f"the tokenizer cannot be read: {error}"))
                continue
            closing, tokens = budget.closing.encode(), budget.closing_token_ids
            done = _overlap(sequence.output, tokens)
            is_open = text.startswith(opening) and closing not in text
            if is_open or (done and closing in self._decode(list(tokens[:done]))):
                _force(logits.mask_of(row), tokens[done])
            elif not opening.startswith(text):  # the thought is over, or there was none
                del sequence.states[self]


def _overlap(output: list[int], tokens: tuple[int, ...]) -> int:
    """How many of the tokens, but not all, the output ends with."""
    return next(
        (count for count in range(len(tokens) - 1, 0, -1) if tuple(output[-count:]) == tokens[:count]), 0
    )


def _force(mask: np.ndarray, token: int) -> None:
    """A grammar allows no tag within a character, so then the thought goes on for another token."""
    words, word, bit = mask.view(np.uint32), token >> 5, 1 << (token & 31)
    if word < len(words) and words[word] & bit:
        words[:] = 0
        words[word] = bit
