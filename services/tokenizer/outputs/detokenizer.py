"""Turns one sequence's tokens into text as they come, and ends it at a stop string."""

import codecs
from bisect import bisect_left
from collections.abc import Collection, Set

from ..protocol.request import Options
from ..tokenization.tokenizer import Vocabulary


class Detokenizer:
    """An incremental detokenizer. It works token by token, so batching does not change its result."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        options: Options,
        stop_token_ids: Collection[int],
        kept: Set[int] = frozenset(),
    ) -> None:
        """`kept` are special tokens that the text must have in any case."""
        self.tokens = 0  # taken so far; none is taken after the one that completes a stop string
        self.stopped = False
        self._bytes_of = vocabulary.bytes_of
        self._stops = sorted(options.stop_strings)
        self._keep_stop = options.include_stop_str_in_output
        self._min_tokens = options.min_tokens
        special = vocabulary.special_ids - kept if kept else vocabulary.special_ids
        self._skipped = special if options.skip_special_tokens else frozenset()
        self._silent_stops = frozenset(() if self._keep_stop else stop_token_ids)
        self._partial = b""  # the start of a character
        self._held = ""  # text that may be the start of a stop string
        self._characters = 0  # decoded so far
        self._offsets: list[int] | None = None if options.logprobs is None else []

    def add(self, token_ids: list[int], *, last: bool) -> str:
        """Return the text that has become final."""
        text = ""
        for token in token_ids:
            self.tokens += 1
            silent = token in self._skipped or token in self._silent_stops
            data = b"" if silent else self._bytes_of(token)
            if self._offsets is not None:
                self._offsets.append(self._offset_of(data))
            if not silent:
                text += self._release(self._decode(data, last=False))
                if self.stopped:
                    return text
        if last:
            text += self._release(self._decode(b"", last=True))
            text += self._held
        return text

    def take_offsets(self) -> list[int]:
        """With logprobs: where each new token starts in the text, as it is before a stop string cuts it."""
        offsets, self._offsets = self._offsets or [], []
        return offsets

    def _offset_of(self, data: bytes) -> int:
        """A token that continues a partial character starts at that character. Any other turns it into U+FFFD."""
        broken = self._partial and data and data[0] & 0xC0 != 0x80
        return self._characters + (len(self._partial.decode(errors="replace")) if broken else 0)

    def _decode(self, data: bytes, *, last: bool) -> str:
        data = self._partial + data
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._partial = data[used:]
        self._characters += len(text)
        return text

    def _release(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        if self.tokens >= self._min_tokens and (span := self._find_stop(text, len(self._held))):
            self.stopped, self._held = True, ""
            return text[: span[1] if self._keep_stop else span[0]]
        safe = 0
        while safe < len(text) and not self._starts_a_stop(text[safe:]):
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def _find_stop(self, text: str, old: int) -> tuple[int, int] | None:
        """The first stop string that ends after the `old` characters; any other came before min_tokens."""
        spans = [
            (start, start + len(stop))
            for stop in self._stops
            if (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
        ]
        return min(spans, default=None)

    def _starts_a_stop(self, text: str) -> bool:
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
