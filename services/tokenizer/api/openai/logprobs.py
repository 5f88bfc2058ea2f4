"""Logprobs in the shapes of the OpenAI API. Their arrays are generators, which are run as the response is written."""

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


def chat_logprobs(formatter: LogprobFormatter, delta: Delta) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(formatter.bytes_of(token)) if formatter.with_text else None
        return {"token": formatter.text(token), "logprob": max(logprob, _LEAST), "bytes": data}

    positions = zip(delta.token_ids, map(PositionLogprobs.FromString, delta.logprobs), strict=True)
    content = (
        entry(token, position.logprob)
        | {"top_logprobs": [entry(*pair) for pair in _listed(formatter, position).items()]}
        for token, position in positions
    )
    return {"content": content}


class CompletionLogprobs:
    """Renders the logprobs of one choice of a completion. Give it the deltas in order.

    Every offset lies within the choice's text. So a token that starts in text which is held back for a stop
    string is listed with a later delta.
    """

    def __init__(self, formatter: LogprobFormatter) -> None:
        self._formatter = formatter
        self._echoed = self._sent = 0  # characters of the prompt, and of the output
        self._tokens: list[int] = []  # not listed yet
        self._positions: list[bytes] = []
        self._offsets: list[int] = []

    def of(self, delta: Delta, echo: str | None) -> dict[str, Any]:
        """`echo` is the prompt's text, if the delta starts with that."""
        formatter, sequence = self._formatter, delta.sequence
        self._sent += len(delta.text)
        self._tokens += delta.token_ids
        self._positions += delta.logprobs
        self._offsets += delta.offsets
        count = len(self._tokens) if delta.finish_reason else bisect_right(self._offsets, self._sent)
        tokens, positions, offsets = self._tokens[:count], self._positions[:count], self._offsets[:count]
        del self._tokens[:count], self._positions[:count], self._offsets[:count]
        prompt_offsets: Iterable[int] = ()
        if echo is not None:
            self._echoed, prompt = len(echo), sequence.prompt
            before = sequence.request.options.prompt_logprobs_from or 0
            # An abort can come before the prompt's end.
            after = len(prompt) - before - len(delta.prompt_logprobs)
            tokens, positions = (
                prompt + tokens,
                [b""] * before + delta.prompt_logprobs + [b""] * after + positions,
            )
            prompt_offsets = _find_tokens(echo, prompt, formatter.bytes_of)
        echoed, sent = self._echoed, self._sent
        return {
            "tokens": (formatter.text(token) for token in tokens),
            "token_logprobs": (
                max(PositionLogprobs.FromString(each).logprob, _LEAST) if each else None for each in positions
            ),
            "top_logprobs": (self._top(*pair) for pair in zip(tokens, positions, strict=True)),
            "text_offset": (at for at in chain(prompt_offsets, (echoed + min(at, sent) for at in offsets))),
        }

    def _top(self, token: int, data: bytes) -> dict[str, float] | None:
        if not data:
            return None
        position, text = PositionLogprobs.FromString(data), self._formatter.text
        shown, top = _listed(self._formatter, position) | {token: position.logprob}, dict[str, float]()
        for each in sorted(shown, key=shown.__getitem__, reverse=True):
            top.setdefault(text(each), max(shown[each], _LEAST))  # of two tokens with one text, the likelier
        return top


def _listed(formatter: LogprobFormatter, position: PositionLogprobs) -> dict[int, float]:
    tokens, logprobs = (
        chain(position.top_ids, formatter.chosen),
        chain(position.top_logprobs, position.chosen_logprobs),
    )
    return dict(zip(tokens, logprobs, strict=True))


def _find_tokens(text: str, tokens: list[int], bytes_of: Callable[[int], bytes]) -> Iterator[int]:
    """Where each token of a prompt starts in its text.

    The text may lack a token, such as BOS, or a leading space, or differ from the token after the
    tokenizer's normalizer. Such a token gets the offset at which the last one that was found ended.
    """
    decoder, at, missed = codecs.getincrementaldecoder("utf-8")("replace"), 0, 0
    for token in tokens:
        token_text = decoder.decode(bytes_of(token))
        if (
            token_text.startswith(" ")
            and not text.startswith(" ", at)
            and text.startswith(token_text[1:], at)
        ):
            token_text = token_text[1:]
        found = text.find(token_text, at, at + len(token_text) + min(3 * missed, _SEARCH_CHARACTERS))
        yield max(found, at)
        if found < 0:
            missed += len(token_text)
        elif token_text:
            at, missed = found + len(token_text), 0
