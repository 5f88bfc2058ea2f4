"""Arguments as a JSON object."""

import json
from typing import Any

import msgspec
import regex

from ..parsing.cursor import Cursor, Step
from ..parsing.markup import SPACE
from ..tokenization.tokenizer import Vocabulary
from .base import Tool, ToolFormat


class Brackets:
    """Finds the end of a bracketed value, whose strings may hold anything."""

    def __init__(self, pair: str, quotes: tuple[str, ...], *, escapes: bool = True) -> None:
        self._pair = pair
        self._opening = regex.compile(f"{SPACE}(?={regex.escape(pair[0])})")
        # A tag outside a string shows that the model has forgotten a bracket.
        self._marks = regex.compile("|".join([*map(regex.escape, (*quotes, *pair)), "<[^|]", r"<\|[^\"]"]))
        self._in_string = {each: regex.compile(r"(?s)\\.|" * escapes + regex.escape(each)) for each in quotes}

    def read(self, cursor: Cursor, depth: int = 0) -> Step[str | None]:
        """Up to and with the closing bracket. `depth` brackets are open already."""
        if not depth and not (yield from cursor.take(self._opening)):
            return None
        text: list[str] = []
        while (mark := (yield from cursor.until(self._marks, text.append))) is not None:
            if (found := mark[0]) not in self._in_string and found not in self._pair:
                break
            cursor.skip(mark, text.append)
            if found in self._in_string:
                while inner := (yield from cursor.until(self._in_string[found], text.append)):
                    cursor.skip(inner, text.append)
                    if inner[0] == found:
                        break
            elif not (depth := depth + (1 if found == self._pair[0] else -1)):
                return "".join(text)
        return None


_OBJECT = Brackets("{}", ('"',))


class JsonNotation:
    """The `Notation` of most formats."""

    texts: tuple[str, ...] = ()

    def read(self, cursor: Cursor, tool: Tool, form: ToolFormat) -> Step[str | None]:
        return checked((yield from _OBJECT.read(cursor)))

    def write(self, arguments: dict[str, Any]) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def for_grammar(self, vocabulary: Vocabulary) -> None:
        return None


class _Call(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    type: str = ""
    id: str = ""


def read_call_object(cursor: Cursor) -> Step[tuple[str | None, str | None]]:
    """The name and the arguments of a call that is one JSON object. They are "" if it has none."""
    try:
        call = msgspec.json.decode(checked((yield from _OBJECT.read(cursor))) or "", type=_Call)
    except msgspec.DecodeError:
        return None, None
    arguments: str | None = bytes(call.arguments or call.parameters).decode()
    if arguments and arguments[0] == '"':  # some models quote the object
        arguments = checked(json.loads(arguments).strip())
    return call.name, arguments if arguments is not None and arguments[:1] in "{" else None


def checked(text: str | None) -> str | None:
    """The text if it is JSON. Line breaks and tabs that a model has left raw in a string are escaped first."""
    try:
        try:
            msgspec.json.decode(text or "")
        except msgspec.DecodeError:
            text = json.dumps(json.loads(text or "", strict=False), ensure_ascii=False, allow_nan=False)
            text.encode()  # an escape can be half a surrogate pair, which no response can carry
    except (ValueError, RecursionError):
        return None
    return text
