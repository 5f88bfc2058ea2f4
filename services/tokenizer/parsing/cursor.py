"""Reads a text that arrives in chunks. Each reading step is a generator that yields when it needs more text."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

_SPACE = re.compile(r"[ \t\r\n]*")
_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}<]*')


def discard(text: str) -> None:
    """The sink for markup that no part of the message keeps."""


class Cursor:
    """A position in streamed text. Steps pass what they read to a sink and never backtrack, so time is linear."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False

    def add(self, text: str, *, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def peek(self) -> Step[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def word(self, word: str, sink: Sink) -> Step[bool]:
        """Read the word if it comes next."""
        while (seen := self._text[self._at : self._at + len(word)]) != word:
            if self._ended or not word.startswith(seen):
                return False
            yield
        self._pass(self._at + len(word), sink)
        return True

    def space(self, sink: Sink) -> Step[None]:
        yield from self._run(_SPACE, sink)

    def until(self, mark: str, sink: Sink) -> Step[bool]:
        """Read up to the mark, or to the end if there is none."""
        while (found := self._text.find(mark, self._at)) < 0:
            end = len(self._text)
            if self._ended:
                self._pass(end, sink)
                return False
            near = range(max(self._at, end - len(mark) + 1), end)
            self._pass(next((at for at in near if mark.startswith(self._text[at:])), end), sink)
            yield
        self._pass(found, sink)
        return True

    def rest(self, sink: Sink) -> Step[None]:
        while (yield from self.peek()):
            self._pass(len(self._text), sink)

    def json_string(self, sink: Sink) -> Step[None]:
        """From an opening quote to its closing one."""
        self._pass(self._at + 1, sink)
        while True:
            yield from self._run(_IN_STRING, sink)
            if not (yield from self.word("\\", sink)):
                yield from self.word('"', sink)
                return
            if (yield from self.peek()):
                self._pass(self._at + 1, sink)

    def json_object(self, sink: Sink) -> Step[None]:
        """From an opening brace to its closing one, or to a tag if the model forgot that."""
        depth = 0
        while (character := (yield from self.peek())) not in ("", "<"):
            if character == '"':
                yield from self.json_string(sink)
            else:
                depth += 1 if character == "{" else -1
                self._pass(self._at + 1, sink)
                if not depth:
                    return
            yield from self._run(_BETWEEN_STRINGS, sink)

    def _run(self, characters: re.Pattern[str], sink: Sink) -> Step[None]:
        while (yield from self.peek()):
            match = characters.match(self._text, self._at)
            assert match
            self._pass(match.end(), sink)
            if self._at < len(self._text):
                return

    def _pass(self, end: int, sink: Sink) -> None:
        if end > self._at:
            sink(self._text[self._at : end])
            self._at = end
