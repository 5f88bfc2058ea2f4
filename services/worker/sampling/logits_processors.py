"""The logits processors. They run after the penalties, and before temperature, top-k, top-p and min-p."""

from collections import defaultdict
from functools import lru_cache, partial
from itertools import chain

import numpy as np

from kvbaton.sampling_params import END_OF_WORD

from ..kernels.device import upload
from ..protocol.scheduler_output import Fault, LateMask, NewRequestData, Processor
from ..structured_output.masks import Masks
from ..structured_output.matcher import Matcher
from .logits import Logits, LogitsProcessor, SequenceView, token_mask
from .thinking_budget import CloseThought, Decode

Bias = tuple[np.ndarray, np.ndarray]  # token ids, and what is added to each
# The sequences of a batch arrive one after another with the same options, so the last result is worth keeping.
_keep_last = lru_cache(maxsize=1)


def logits_processors(vocabulary: int, grammar_masks: Masks, decode: Decode | None) -> list[LogitsProcessor]:
    """In the order in which they run. The grammar writes whole masks, so it precedes those that narrow one."""
    return [
        LogitBias(vocabulary),
        Plugin(),
        StructuredOutput(grammar_masks),
        AllowedTokenIds(vocabulary),
        BadWords(),
        *([CloseThought(decode)] if decode else []),
    ]


class LogitBias:
    """`logit_bias`: one indexed addition for all rows."""

    reads_output = False

    def __init__(self, vocabulary: int) -> None:
        self._vocabulary, self._arrays = vocabulary, _keep_last(partial(_bias_arrays, vocabulary))

    def add_request(self, request: NewRequestData) -> Bias | None:
        return self._arrays(pairs) if (pairs := request.sampling.logit_bias) else None

    def apply(self, logits: Logits, rows: list[tuple[int, SequenceView, Bias]]) -> None:
        cells = np.concatenate([ids + row * self._vocabulary for row, _, (ids, _) in rows])
        biases = np.concatenate([biases for _, _, (_, biases) in rows])
        values = logits.writable()
        values.view(-1).index_add_(0, upload(cells, values.device), upload(biases, values.device))


def _bias_arrays(vocabulary: int, pairs: tuple[tuple[int, float], ...]) -> Bias | None:
    ids, biases = np.fromiter(chain.from_iterable(pairs), np.float64, 2 * len(pairs)).reshape(-1, 2).T
    # On a GPU, an index outside the logits would cost the process its CUDA context.
    inside = (ids >= 0) & (ids < vocabulary)
    return (ids[inside].astype(np.int64), biases[inside].astype(np.float32)) if inside.any() else None


class Plugin:
    """`logit_processor`: a function that the operator has installed, called for one row at a time."""

    reads_output = True

    def add_request(self, request: NewRequestData) -> tuple[Processor, list[int]] | None:
        function = request.sampling.processor
        return (function, request.tokens[: request.prompt_length]) if function else None

    def apply(
        self, logits: Logits, rows: list[tuple[int, SequenceView, tuple[Processor, list[int]]]]
    ) -> None:
        values = logits.writable()
        for row, sequence, (function, prompt) in rows:
            try:
                function(prompt, sequence.output[:], values[row])
            except BaseException as error:  # the operator's code may raise anything
                sequence.end(Fault(-1, "logit_processor", f"{type(error).__name__}: {error}"))


class StructuredOutput:
    """A JSON schema, regex, grammar or forced tool call: only the tokens that its matcher accepts next."""

    reads_output = True

    def __init__(self, masks: Masks) -> None:
        self._masks = masks

    def add_request(self, request: NewRequestData) -> Matcher | None:
        if not (grammar := request.sampling.grammar):
            return None
        return self._masks.matcher(request.slot, grammar, request.tokens[request.prompt_length :])

    def apply(self, logits: Logits, rows: list[tuple[int, SequenceView, Matcher]]) -> None:
        for _, sequence, matcher in rows:
            matcher.extend(sequence.output)
        masks = logits.blank_masks([row for row, _, _ in rows], rows[0][2].grammar.mask_words)
        filled = self._masks.fill([matcher for _, _, matcher in rows], masks)
        for index, (row, sequence, matcher) in enumerate(rows):
            if index not in filled:
                logits.drop_mask(row)
                sequence.end(Fault(-1, "grammar", matcher.problem) if matcher.problem else LateMask(-1))


class AllowedTokenIds:
    """`allowed_token_ids`: only these tokens."""

    reads_output = False

    def __init__(self, vocabulary: int) -> None:
        self._mask = _keep_last(partial(_mask_of_ids, vocabulary))

    def add_request(self, request: NewRequestData) -> np.ndarray | None:
        return self._mask(ids) if (ids := request.sampling.allowed_token_ids) else None

    def apply(self, logits: Logits, rows: list[tuple[int, SequenceView, np.ndarray]]) -> None:
        for row, sequence, allowed in rows:
            mask = logits.mask_of(row)
            mask &= allowed
            if not mask.any():
                sequence.end(Fault(-1, "allowed_token_ids", "the grammar accepts none of them next"))


def _mask_of_ids(vocabulary: int, packed_ids: bytes) -> np.ndarray:
    allowed = np.zeros(vocabulary, bool)
    allowed[np.frombuffer(packed_ids, np.int32)] = True
    return token_mask(allowed)


class _Trie:
    """Bad words by their tokens from the last but one backwards. `banned` are the last tokens that follow here."""

    def __init__(self) -> None:
        self.banned: list[int] = []
        self.before: defaultdict[int, _Trie] = defaultdict(_Trie)


class BadWords:
    """`bad_words`: bans a word's last token wherever the output ends with its other tokens."""

    reads_output = True

    def __init__(self) -> None:
        self._trie = _keep_last(_trie_of)

    def add_request(self, request: NewRequestData) -> _Trie | None:
        return self._trie(words) if (words := request.sampling.bad_words) else None

    def apply(self, logits: Logits, rows: list[tuple[int, SequenceView, _Trie]]) -> None:
        for row, sequence, node in rows:
            banned = node.banned[:]
            for token in reversed(sequence.output):
                if token not in node.before:
                    break
                node = node.before[token]
                banned += node.banned
            if banned:
                mask, ids = logits.mask_of(row), np.array(banned, np.int32)
                np.bitwise_and.at(mask, ids >> 5, ~(np.int32(1) << (ids & 31)))
                if not mask.any():
                    sequence.end(Fault(-1, "bad_words", "they ban every token that could come next"))


def _trie_of(packed_words: bytes) -> _Trie:
    root, word = _Trie(), []
    for token in np.frombuffer(packed_words, np.int32).tolist():
        if token != END_OF_WORD:
            word.append(token)
            continue
        node, last = root, word.pop()
        while word:
            node = node.before[word.pop()]
        node.banned.append(last)
    return root
