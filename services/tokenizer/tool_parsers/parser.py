"""Splits a chat's answer into content, reasoning and tool calls, as it is generated."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..protocol.request import Request
from .cursor import Cursor, Sink, Step
from .tools import CALL_CLOSE, CALL_OPEN, PYTHON_TAG, THINK_CLOSE, THINK_OPEN, Dialect, ToolPlan

_WHITESPACE = " \t\r\n"


@dataclass(slots=True)
class ToolCallDelta:
    """Only a call's first piece has its id and name."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(slots=True)
class Parsed:
    content: str
    reasoning: str
    calls: list[ToolCallDelta]


class _Trimmed:
    """Text whose trailing whitespace is held back, until it is known whether that only leads up to a tag."""

    def __init__(self) -> None:
        self._ready: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if body := text.rstrip(_WHITESPACE):
            self.verbatim(body)
        self._held.append(text[len(body) :])

    def verbatim(self, text: str) -> None:
        self._ready += [*self._held, text]
        self.trim()

    def trim(self) -> None:
        self._held.clear()

    def take(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class ReplyParser:
    """Whatever is not reasoning, a call or the whitespace around them comes back as content."""

    def __init__(
        self,
        dialect: Dialect,
        plan: ToolPlan,
        *,
        parallel: bool,
        thinks: bool,
        thinking: bool,
        separate: bool,
    ) -> None:
        self.calls = 0
        self._names = plan.names
        self._parallel = parallel
        self._cursor = Cursor()
        self._content, self._reasoning = _Trimmed(), _Trimmed()
        self._pieces: list[ToolCallDelta] = []
        self._arguments: list[str] = []  # of the latest call, since the last feed
        self._steps = self._read(dialect.calls if plan.parses else None, thinks, thinking, separate)

    def feed(self, text: str, *, last: bool) -> Parsed:
        self._cursor.add(text, last=last)
        next(self._steps, None)
        self._flush_arguments()
        pieces, self._pieces = self._pieces, []
        return Parsed(self._content.take(), self._reasoning.take(), pieces)

    def _read(self, calls: str | None, thinks: bool, thinking: bool, separate: bool) -> Step[None]:
        if thinks:
            yield from self._thought(thinking, separate)
        if calls == "hermes":
            yield from self._hermes_calls()
        elif calls == "llama":
            yield from self._llama_calls()
        yield from self._cursor.rest(self._content.add if self.calls else self._content.verbatim)
        if not self.calls:
            self._content.verbatim("")

    def _thought(self, thinking: bool, separate: bool) -> Step[None]:
        """Only at the start of an answer. A call in here is a draft, even if the thought stays in the content."""
        cursor, content = self._cursor, self._content
        frame: Sink = _discard if separate else content.add
        yield from cursor.space(content.add)
        if not (yield from cursor.word(THINK_OPEN, frame)) and not thinking:
            return
        if separate:
            content.trim()
        yield from cursor.space(frame)
        yield from cursor.until(THINK_CLOSE, self._reasoning.add if separate else content.add)
        yield from cursor.word(THINK_CLOSE, frame)
        yield from cursor.space(frame)

    def _hermes_calls(self) -> Step[None]:
        cursor = self._cursor
        while self._may_call() and (yield from cursor.until(CALL_OPEN, self._content.add)):
            read: list[str] = []
            yield from cursor.word(CALL_OPEN, read.append)
            if (yield from self._call(read)):
                yield from cursor.space(self._content.add)
                if (yield from cursor.word(CALL_CLOSE, _discard)):
                    self._content.trim()
            else:
                self._content.add("".join(read))

    def _llama_calls(self) -> Step[None]:
        """Nothing marks them, so they count only at the start of an answer, and after each other."""
        cursor = self._cursor
        while self._may_call():
            read: list[str] = []
            yield from cursor.space(read.append)
            if self.calls and (yield from cursor.word(";", read.append)):
                yield from cursor.space(read.append)
            yield from cursor.word(PYTHON_TAG, read.append)
            if not (yield from self._call(read)):
                self._content.add("".join(read))
                return

    def _may_call(self) -> bool:
        return self._parallel or not self.calls

    def _call(self, read: list[str]) -> Step[bool]:
        """Read a call's JSON object. If it turns out to be none, `read` has all that was taken."""
        name: str | None = None
        arguments: str | None = None
        separator = "{"
        while (yield from self._mark(separator, read)):
            separator = ","
            key = yield from self._string(read)
            if key is None or not (yield from self._mark(":", read)):
                return False
            if key in ("arguments", "parameters") and arguments is None:
                yield from self._cursor.space(read.append)
                if (yield from self._cursor.peek()) != "{":
                    arguments = yield from self._string(read)  # some models quote the object
                elif name is None:
                    arguments = yield from self._text_of(self._cursor.json_object, read)
                else:
                    self._begin(name)
                    yield from self._cursor.json_object(self._arguments.append)
                    yield from self._cursor.space(self._content.add)
                    if (yield from self._cursor.word("}", _discard)):
                        self._content.trim()
                    return True
                if not isinstance(_parse(arguments or ""), dict):
                    return False
            elif key == "name" and name is None:
                if (name := (yield from self._string(read))) not in self._names:
                    return False
            elif key != "type" or (yield from self._string(read)) != "function":
                return False
        if name is None or not (yield from self._mark("}", read)):
            return False
        self._begin(name)
        self._arguments.append(arguments or "{}")
        return True

    def _mark(self, mark: str, read: list[str]) -> Step[bool]:
        yield from self._cursor.space(read.append)
        return (yield from self._cursor.word(mark, read.append))

    def _string(self, read: list[str]) -> Step[str | None]:
        yield from self._cursor.space(read.append)
        if (yield from self._cursor.peek()) != '"':
            return None
        return _parse((yield from self._text_of(self._cursor.json_string, read)))

    def _text_of(self, step: Callable[[Sink], Step[None]], read: list[str]) -> Step[str]:
        start = len(read)
        yield from step(read.append)
        return "".join(read[start:])

    def _begin(self, name: str) -> None:
        self._flush_arguments()
        self._content.trim()
        self._pieces.append(ToolCallDelta(self.calls, f"call_{secrets.token_hex(12)}", name, ""))
        self.calls += 1

    def _flush_arguments(self) -> None:
        if self._arguments:
            if not self._pieces:
                self._pieces.append(ToolCallDelta(self.calls - 1, "", "", ""))
            self._pieces[-1].arguments = "".join(self._arguments)
            self._arguments.clear()


def reply_parser(
    request: Request, dialect: Dialect, plan: ToolPlan, prompt_tail: str, constrained: bool
) -> ReplyParser | None:
    """None if the answer is content and nothing else. `constrained` is whether it follows any grammar."""
    asked = request.options.separate_reasoning
    thinks = (dialect.thinks or asked is True) and (plan.may_think or not constrained)
    separate = asked is not False
    if not plan.parses and not (thinks and separate):
        return None
    return ReplyParser(
        dialect,
        plan,
        parallel=request.options.parallel_tool_calls,
        thinks=thinks,
        thinking=prompt_tail.rstrip().endswith(THINK_OPEN),
        separate=separate,
    )


def _parse(text: str) -> Any:
    try:
        value = json.loads(text)
        if isinstance(value, str):
            value.encode()  # an escape can spell half a surrogate pair, which no response can carry
    except (ValueError, RecursionError):
        return None
    return value


def _discard(text: str) -> None:
    pass
