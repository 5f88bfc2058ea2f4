"""Turns one sequence's tokens into text as they come, and ends it at a stop string."""

import codecs
from collections.abc import Collection

from ..parsing.stop_strings import StopStrings
from ..protocol.request import Options
from ..tokenization.tokenizer import Vocabulary
from .chat_parser import ChatParser


class Detokenizer:
    """An incremental detokenizer. It works token by token, so batching does not change its result."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        options: Options,
        stop_token_ids: Collection[int],
        parser: ChatParser | None = None,
    ) -> None:
        """If there is a `parser`, it gets all the text, and decides where stop strings count."""
        self.tokens = 0  # taken so far; none is taken after the one that stops it
        self.stopped = False
        self.parser = parser
        self.stops = parser.stops if parser else StopStrings(options)
        self._bytes_of = vocabulary.bytes_of
        self._min_tokens = options.min_tokens
        self._skipped = vocabulary.special_ids if options.skip_special_tokens else frozenset()
        self._stop_token_ids = stop_token_ids
        self._shows_stop = options.include_stop_str_in_output
        self._whole = False  # the latest token is one with which the model ends an output
        self._partial = b""  # the start of a character
        self._characters = 0  # decoded so far
        self._offsets: list[int] | None = None if options.logprobs is None else []

    def add(self, token_ids: list[int], *, last: bool) -> str:
        """Return the text that has become final. It takes fewer tokens if it stops, or if the parser `must_take`."""
        text, parser, stops, end = "", self.parser, self.stops, self.tokens + len(token_ids)
        for token in token_ids:
            self.tokens += 1
            ends = self._whole = token in self._stop_token_ids
            skipped = token in self._skipped and (ends or not (parser and parser.keeps(token)))
            silent = skipped or (ends and not self._shows_stop)
            data = b"" if silent else self._bytes_of(token)
            if self._offsets is not None:
                self._offsets.append(self._offset_of(data))
            stops.armed = self.tokens >= self._min_tokens
            if parser:
                parser.feed(self._decode(data, last=False))
            else:
                text += stops.release(self._decode(data, last=False))
            if stops.matched or (parser and parser.done):
                self.stopped = True
                break
            if parser and parser.must_take and self.tokens < end:
                return text
        if last or self.stopped:
            rest = "" if self.stopped else self._decode(b"", last=True)
            if parser:
                parser.end(rest, whole=self._whole)
            else:
                text += stops.release(rest) + stops.flush()
            self.stopped |= bool(stops.matched)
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
