"""The assistant message that a parser builds while a model generates."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .stop_strings import StopStrings

WHITESPACE = " \t\r\n"
CALL_ID_BYTES = 12
CallIds = Callable[[int], bytes]  # the unique part of a call's id, from the call's index


def random_call_ids(_: int) -> bytes:
    return secrets.token_bytes(CALL_ID_BYTES)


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

    def __init__(self, stops: StopStrings, call_ids: CallIds = random_call_ids) -> None:
        self.content, self.reasoning = TrimmedText(), TrimmedText()
        self.num_calls = 0
        self._stops = stops
        self._call_ids = call_ids
        self._calls: list[ToolCall] = []

    @property
    def has_answer(self) -> bool:
        """Whether `take` would give content or calls."""
        return bool(self.content.size or self._calls)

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
        call_id = f"call_{self._call_ids(self.num_calls).hex()}"
        self._calls.append(ToolCall(self.num_calls, call_id, name, arguments, self.content.size))
        self.num_calls += 1

    def finish(self) -> None:
        self.content.add(self._stops.flush())
        if not self.num_calls:
            self.content.release()

    def take(self) -> MessageDelta:
        calls, self._calls = self._calls, []
        return MessageDelta(self.content.take(), self.reasoning.take(), calls)
