"""The assistant message that a parser builds while a model generates."""

import secrets
from dataclasses import dataclass
from typing import NamedTuple

from .stop_strings import StopStrings

WHITESPACE = " \t\r\n"


@dataclass(slots=True)
class ToolCall:
    """A whole tool call. A part of one is never sent, since a client could not take it back."""

    index: int
    id: str
    name: str
    arguments: str  # a JSON object
    place: int  # how many characters of its delta's text come before it


class MessageDelta(NamedTuple):
    """What is new in an assistant message."""

    content: str
    reasoning: str
    tool_calls: list[ToolCall]


class TrimmedText:
    """Text whose trailing whitespace is held back, until it is known whether markup follows it."""

    def __init__(self) -> None:
        self.is_empty = True
        self._ready: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if body := text.rstrip(WHITESPACE):
            self._ready += [*self._held, body]
            self._held, self.is_empty = [], False
        self._held.append(text[len(body) :])

    @property
    def size(self) -> int:
        """Of what `take` would give."""
        return sum(map(len, self._ready))

    def release(self) -> None:
        self._ready += self._held
        self.trim()

    def trim(self) -> None:
        self._held = []

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class MessageBuilder:
    """Collects the content, reasoning and tool calls that a parser finds, and hands them out as deltas."""

    def __init__(self, stops: StopStrings) -> None:
        self.content, self.reasoning = TrimmedText(), TrimmedText()
        self.num_calls = 0
        self._stops = stops
        self._calls: list[ToolCall] = []

    def add_answer(self, text: str) -> None:
        """Only this text can hold a stop string."""
        self.content.add(self._stops.release(text))

    def add_call(self, name: str, arguments: str, *, trims: bool) -> None:
        """With `trims`, whitespace before the call is markup, unless more content follows."""
        if self._stops.matched:
            return
        self.content.add(self._stops.flush())
        if self.content.is_empty:
            self.content.trim()
        elif not trims:
            self.content.release()
        self._calls.append(
            ToolCall(self.num_calls, f"call_{secrets.token_hex(12)}", name, arguments, self.content.size)
        )
        self.num_calls += 1

    def finish(self) -> None:
        self.content.add(self._stops.flush())
        if not self.num_calls:
            self.content.release()

    def take(self) -> MessageDelta:
        calls, self._calls = self._calls, []
        return MessageDelta(self.content.take(), self.reasoning.take(), calls)
