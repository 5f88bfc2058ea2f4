"""Logprobs in the shapes of the OpenAI API. Their arrays are generators, which are run as the answer is written."""

import codecs
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from kvbaton.v1.worker_pb2 import Score

from ..logprobs import Speller
from ..piece import Piece

_LEAST = -9999.0  # JSON has no infinity; this is what OpenAI sends
_SEARCH_CHARACTERS = 256


def chat_logprobs(speller: Speller, piece: Piece) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelt = list(speller.bytes_of(token)) if speller.with_text else None
        return {"token": speller.text(token), "logprob": max(logprob, _LEAST), "bytes": spelt}

    scores = zip(piece.token_ids, map(Score.FromString, piece.logprobs), strict=True)
    content = (
        entry(token, score.logprob)
        | {"top_logprobs": [entry(*pair) for pair in _listed(speller, score).items()]}
        for token, score in scores
    )
    return {"content": content}


class CompletionLogprobs:
    """For the pieces of one choice, in order.

    Every offset lies within the choice's text. So a token that starts in text which is held back for a stop
    string is listed with a later piece.
    """

    def __init__(self, speller: Speller) -> None:
        self._speller = speller
        self._echoed = self._sent = 0  # characters of the prompt, and of the output
        self._tokens: list[int] = []  # not listed yet
        self._scores: list[bytes] = []
        self._offsets: list[int] = []

    def of(self, piece: Piece, echo: str | None) -> dict[str, Any]:
        """`echo` is the prompt's text, if the piece starts with that."""
        speller, generation = self._speller, piece.generation
        self._sent += len(piece.text)
        self._tokens += piece.token_ids
        self._scores += piece.logprobs
        self._offsets += piece.offsets
        count = len(self._tokens) if piece.finish_reason else bisect_right(self._offsets, self._sent)
        tokens, scores, offsets = self._tokens[:count], self._scores[:count], self._offsets[:count]
        del self._tokens[:count], self._scores[:count], self._offsets[:count]
        prompt_offsets: Iterable[int] = ()
        if echo is not None:
            self._echoed, prompt = len(echo), generation.prompt
            before = generation.request.options.prompt_logprobs_from or 0
            after = (
                len(prompt) - before - len(piece.prompt_logprobs)
            )  # an abort can come before the prompt's end
            tokens, scores = prompt + tokens, [b""] * before + piece.prompt_logprobs + [b""] * after + scores
            prompt_offsets = _find_tokens(echo, prompt, speller.bytes_of)
        echoed, sent = self._echoed, self._sent
        return {
            "tokens": (speller.text(token) for token in tokens),
            "token_logprobs": (
                max(Score.FromString(each).logprob, _LEAST) if each else None for each in scores
            ),
            "top_logprobs": (self._top(*pair) for pair in zip(tokens, scores, strict=True)),
            "text_offset": (at for at in chain(prompt_offsets, (echoed + min(at, sent) for at in offsets))),
        }

    def _top(self, token: int, data: bytes) -> dict[str, float] | None:
        if not data:
            return None
        score, text = Score.FromString(data), self._speller.text
        shown, top = _listed(self._speller, score) | {token: score.logprob}, dict[str, float]()
        for each in sorted(shown, key=shown.__getitem__, reverse=True):
            top.setdefault(text(each), max(shown[each], _LEAST))  # of two tokens with one text, the likelier
        return top


def _listed(speller: Speller, score: Score) -> dict[int, float]:
    tokens, logprobs = chain(score.top_ids, speller.chosen), chain(score.top_logprobs, score.chosen_logprobs)
    return dict(zip(tokens, logprobs, strict=True))


def _find_tokens(text: str, tokens: list[int], bytes_of: Callable[[int], bytes]) -> Iterator[int]:
    """Where each token of a prompt starts in its text.

    The text may lack a token, such as BOS, or a leading space, or spell it in another way than the tokenizer's
    normaliser does. Such a token gets the place where the last one that was found ended.
    """
    decoder, at, missed = codecs.getincrementaldecoder("utf-8")("replace"), 0, 0
    for token in tokens:
        spelt = decoder.decode(bytes_of(token))
        if spelt.startswith(" ") and not text.startswith(" ", at) and text.startswith(spelt[1:], at):
            spelt = spelt[1:]
        found = text.find(spelt, at, at + len(spelt) + min(3 * missed, _SEARCH_CHARACTERS))
        yield max(found, at)
        if found < 0:
            missed += len(spelt)
        elif spelt:
            at, missed = found + len(spelt), 0
