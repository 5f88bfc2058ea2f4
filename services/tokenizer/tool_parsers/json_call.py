"""For the formats that write a call as a JSON object with a name and arguments."""

import json
from collections.abc import Callable, Container
from typing import Any

from ..parsing.cursor import Cursor, Sink, Step, discard
from ..parsing.message import MessageBuilder
from ..structured_output import lark
from .base import Tool


def arguments_rule(tool: Tool) -> str:
    return lark.json_rule(tool.parameters if tool.strict else {"type": "object"})


def read_call(cursor: Cursor, message: MessageBuilder, names: Container[str], read: list[str]) -> Step[bool]:
    """Read one call into the message. If the text is no call, return False with all that was consumed in `read`."""
    name: str | None = None
    arguments: str | None = None
    separator = "{"
    while (yield from _punctuation(cursor, separator, read)):
        separator = ","
        key = yield from _string(cursor, read)
        if key is None or not (yield from _punctuation(cursor, ":", read)):
            return False
        if key in ("arguments", "parameters") and arguments is None:
            yield from cursor.space(read.append)
            if (yield from cursor.peek()) != "{":
                arguments = yield from _string(cursor, read)  # some models quote the object
            elif name is None:
                arguments = yield from _text_of(cursor.json_object, read)
            else:  # the usual order, in which the arguments can be streamed
                message.begin_call(name)
                yield from cursor.json_object(message.add_arguments)
                yield from cursor.space(message.content.add)
                if (yield from cursor.word("}", discard)):
                    message.content.trim()
                return True
            if not isinstance(_loads(arguments or ""), dict):
                return False
        elif key == "name" and name is None:
            if (name := (yield from _string(cursor, read))) not in names:
                return False
        elif key != "type" or (yield from _string(cursor, read)) != "function":
            return False
    if name is None or not (yield from _punctuation(cursor, "}", read)):
        return False
    message.begin_call(name)
    message.add_arguments(arguments or "{}")
    return True


def _punctuation(cursor: Cursor, character: str, read: list[str]) -> Step[bool]:
    yield from cursor.space(read.append)
    return (yield from cursor.word(character, read.append))


def _string(cursor: Cursor, read: list[str]) -> Step[str | None]:
    yield from cursor.space(read.append)
    if (yield from cursor.peek()) != '"':
        return None
    return _loads((yield from _text_of(cursor.json_string, read)))


def _text_of(step: Callable[[Sink], Step[None]], read: list[str]) -> Step[str]:
    start = len(read)
    yield from step(read.append)
    return "".join(read[start:])


def _loads(text: str) -> Any:
    try:
        value = json.loads(text)
        if isinstance(value, str):
            value.encode()  # an escape can be half a surrogate pair, which no response can carry
    except (ValueError, RecursionError):
        return None
    return value
