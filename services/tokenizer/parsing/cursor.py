"""Reads a text that arrives in chunks. Each reading step is a generator that yields when it needs more text."""

from collections.abc import Callable, Generator
from typing import TypeVar

from regex import Match, Pattern

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

# Patterns see this after a text that the model itself has ended. No decoded text has a lone surrogate.
END = "\udfff"


def discard(text: str) -> None:
    """The sink for markup that no part of the message keeps."""


class Cursor:
    """A position in streamed text. It holds back only what a pattern may yet match, so time is linear.

    The result must not depend on the chunks. So a pattern has to end in a fixed text or a lookahead, and not in
    something optional that a later chunk could bring.
    """

    def __init__(self) -> None:
        self.cut_off = False  # a step has failed only because the text was cut off
        self.recording: list[str] | None = None  # while it is a list, it gets all that is read
        self._text = ""
        self._at = 0
        self._ended = self._whole = False

    def add(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self, *, whole: bool) -> None:
        """The text is `whole` unless a limit or an abort has cut it off."""
        self.add(END * whole)
        self._ended, self._whole = True, whole

    def unread(self, text: str) -> None:
        self._text, self._at = text + self._text[self._at :], 0

    def peek(self, pattern: Pattern[str]) -> Step[Match[str] | None]:
        while (match := pattern.match(self._text, self._at, partial=True)) and match.partial:
            if self._ended:
                self.cut_off |= not self._whole
                return None
            yield
        return match

    def take(self, pattern: Pattern[str], sink: Sink = discard) -> Step[Match[str] | None]:
        """Read the pattern if it comes next."""
        if match := (yield from self.peek(pattern)):
            self.skip(match, sink)
        return match

    def until(self, pattern: Pattern[str], sink: Sink) -> Step[Match[str] | None]:
        """Read up to the pattern. If it never comes, only a start of it that was cut off is left."""
        while True:
            match = pattern.search(self._text, self._at, partial=True)
            found = match is not None and not match.partial
            self._pass(match.start() if match and (found or not self._whole) else len(self._text), sink)
            if found:
                return match
            if self._ended:
                self.cut_off |= not self._whole
                return None
            yield

    def skip(self, match: Match[str], sink: Sink = discard) -> None:
        """Read what `peek` or `until` has just found."""
        self._pass(match.end(), sink)

    def rest(self) -> str:
        """Read what is left of a text that has ended."""
        parts: list[str] = []
        self._pass(len(self._text), parts.append)
        return "".join(parts)

    def _pass(self, end: int, sink: Sink) -> None:
        end = min(end, len(self._text) - self._whole)
        if end > self._at:
            text, self._at = self._text[self._at : end], end
            if self.recording is not None:
                self.recording.append(text)
            sink(text)
