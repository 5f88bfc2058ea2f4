"""Logprobs in the shapes of the OpenAI API. Their arrays are generators, which are run as the answer is written."""

import codecs
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from kvbaton.v1.worker_pb2 import PositionLogprobs

from ...outputs.delta import Delta
from ...outputs.logprobs import LogprobFormatter

_LEAST = -9999.0  # JSON has no infinity; this is what OpenAI sends
_SEARCH_CHARACTERS = 256


def chat_logprobs(formatter: LogprobFormatter, piece: Delta) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        spelt = list(formatter.bytes_of(token)) if formatter.with_text else None
        return {"token": formatter.text(token), "logprob": max(logprob, _LEAST), "bytes": spelt}

    scores = zip(piece.token_ids, map(PositionLogprobs.FromString, piece.logprobs), strict=True)
    content = (
        entry(token, score.logprob)
        | {"top_logprobs": [entry(*pair) for pair in _listed(formatter, score).items()]}
        for token, score in scores
    )
    return {"content": content}


class CompletionLogprobs:
    """For the pieces of one choice, in order.

    Every offset lies within the choice's text. So a token that starts in text which is held back for a stop
    string is listed with a later piece.
    """

    def __init__(self, formatter: LogprobFormatter) -> None:
        self._formatter = formatter
        self._echoed = self._sent = 0  # characters of the prompt, and of the output
        self._tokens: list[int] = []  # not listed yet
        self._scores: list[bytes] = []
        self._offsets: list[int] = []

    def of(self, piece: Delta, echo: str | None) -> dict[str, Any]:
        """`echo` is the prompt's text, if the piece starts with that."""
        formatter, generation = self._formatter, piece.generation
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
            prompt_offsets = _find_tokens(echo, prompt, formatter.bytes_of)
        echoed, sent = self._echoed, self._sent
        return {
            "tokens": (formatter.text(token) for token in tokens),
            "token_logprobs": (
                max(PositionLogprobs.FromString(each).logprob, _LEAST) if each else None for each in scores
            ),
            "top_logprobs": (self._top(*pair) for pair in zip(tokens, scores, strict=True)),
            "text_offset": (at for at in chain(prompt_offsets, (echoed + min(at, sent) for at in offsets))),
        }

    def _top(self, token: int, data: bytes) -> dict[str, float] | None:
        if not data:
            return None
        score, text = PositionLogprobs.FromString(data), self._formatter.text
        shown, top = _listed(self._formatter, score) | {token: score.logprob}, dict[str, float]()
        for each in sorted(shown, key=shown.__getitem__, reverse=True):
            top.setdefault(text(each), max(shown[each], _LEAST))  # of two tokens with one text, the likelier
        return top


def _listed(formatter: LogprobFormatter, score: PositionLogprobs) -> dict[int, float]:
    tokens, logprobs = (
        chain(score.top_ids, formatter.chosen),
        chain(score.top_logprobs, score.chosen_logprobs),
    )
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
