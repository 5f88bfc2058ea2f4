"""The assistant message that parsers build while a model generates."""

import secrets
from dataclasses import dataclass

_WHITESPACE = " \t\r\n"


@dataclass(slots=True)
class ToolCallDelta:
    """What is new in one tool call. Only its first delta has the id and the name."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class MessageDelta:
    """What is new in an assistant message."""

    content: str
    reasoning: str
    tool_calls: list[ToolCallDelta]


class TrimmedText:
    """Text whose trailing whitespace is held back, until it is known whether a tag follows it."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if body := text.rstrip(_WHITESPACE):
            self.add_verbatim(body)
        self._held.append(text[len(body) :])

    def add_verbatim(self, text: str) -> None:
        """Release the held whitespace and all of `text`."""
        self._ready += [*self._held, text]
        self.trim()

    def trim(self) -> None:
        """Drop the held whitespace."""
        self._held.clear()

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class MessageBuilder:
    """Collects the content, reasoning and tool calls that parsers find, and hands them out as deltas."""

    def __init__(self) -> None:
        self.content, self.reasoning = TrimmedText(), TrimmedText()
        self.num_calls = 0
        self._calls: list[ToolCallDelta] = []
        self._arguments: list[str] = []  # of the latest call, since the last `take`

    def begin_call(self, name: str) -> None:
        self._flush_arguments()
        self.content.trim()
        self._calls.append(ToolCallDelta(self.num_calls, f"call_{secrets.token_hex(12)}", name, ""))
        self.num_calls += 1

    def add_arguments(self, text: str) -> None:
        """Extend the latest call's arguments. Clients get JSON text, so a format with another syntax converts."""
        self._arguments.append(text)

    def take(self) -> MessageDelta:
        self._flush_arguments()
        calls, self._calls = self._calls, []
        return MessageDelta(self.content.take(), self.reasoning.take(), calls)

    def _flush_arguments(self) -> None:
        if self._arguments:
            if not self._calls:
                self._calls.append(ToolCallDelta(self.num_calls - 1, "", "", ""))
            self._calls[-1].arguments = "".join(self._arguments)
            self._arguments.clear()
