"""Arguments in notations that are JSON but for their quotes, keys and constants: Gemma's and Python's."""

import json
from typing import Any

import regex

from ..parsing.cursor import Cursor, Step
from ..structured_output import lark, terms
from ..tokenization.tokenizer import Vocabulary
from .base import Tool, ToolFormat
from .json_notation import Brackets, checked

_QUOTE = '<|"|>'
CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_PYTHON_SIGNS = CONSTANTS | {"(": "[", ")": "]", ",": ""}
_PYTHON_ESCAPE = regex.compile(
    r"""\\(?:[\\'"abfnrtv\n]|[0-3]?[0-7]{1,2}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"""
)
_CONSTANT = r"\b(?:True|False|None)\b"
_GEMMA_OBJECT = Brackets("{}", (_QUOTE,), escapes=False)
_GEMMA_PART = regex.compile(
    rf'(?s)<\|"\|>(?P<text>.*?)<\|"\|>|(?<=[{{,])\s*+(?P<key>[^{{}}\[\],:<"]++)(?=:)|{_CONSTANT}'
)
_PYTHON_CALL = Brackets("()", ('"', "'"))
_PYTHON_PART = regex.compile(
    r"""(?s)(?P<quote>"{3}|'{3}|["'])(?:(?P<text>(?:\\.|[^\\])*?)(?P=quote)|.*)"""
    rf"|(?<![\w.$-])(?P<key>[\w.$-]++)\s*+=|,(?=\s*+[)\]}}])|[()]|{_CONSTANT}"
)


class GemmaNotation:
    """`{city:<|"|>Rome<|"|>,days:2}`. Keys are bare, and strings have no escapes."""

    texts: tuple[str, ...] = (_QUOTE,)

    def read(self, cursor: Cursor, tool: Tool, form: ToolFormat) -> Step[str | None]:
        def as_json(part: regex.Match[str]) -> str:
            text = part["key"].rstrip() if part["key"] else part["text"]
            return CONSTANTS[part[0]] if text is None else json.dumps(text, ensure_ascii=False)

        return checked(_GEMMA_PART.sub(as_json, (yield from _GEMMA_OBJECT.read(cursor)) or ""))

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, dict):
            return (
                "{" + ",".join(f"{key}:{self.write(value)}" for key, value in sorted(arguments.items())) + "}"
            )
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return _QUOTE + arguments + _QUOTE if isinstance(arguments, str) else json.dumps(arguments)

    def for_grammar(self, vocabulary: Vocabulary) -> terms.Gemma:
        return terms.Gemma(lark.marker(_QUOTE, vocabulary))


class PythonNotation:
    """`(city="Rome", days=2)`, of which the head has the first bracket."""

    texts: tuple[str, ...] = ()

    def read(self, cursor: Cursor, tool: Tool, form: ToolFormat) -> Step[str | None]:
        text = yield from _PYTHON_CALL.read(cursor, depth=1)
        return text and python_as_json("{" + text[:-1] + "}")

    def write(self, arguments: dict[str, Any]) -> str:
        return ", ".join(f"{key}={_as_python(value)}" for key, value in arguments.items()) + ")"

    def for_grammar(self, vocabulary: Vocabulary) -> terms.Python:
        return terms.Python()


def _as_python(value: Any) -> str:
    """With double quotes, which the grammar asks for."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_python(key)}: {_as_python(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_as_python, value)) + "]"
    return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)


def python_as_json(text: str) -> str | None:
    """A Python literal as JSON. Python's own parser would refuse keys such as `from=` and `dry-run=`."""

    def as_json(part: regex.Match[str]) -> str:
        if part["key"]:
            return json.dumps(part["key"], ensure_ascii=False) + ":"
        if part["text"] is None:
            return _PYTHON_SIGNS.get(part[0], part[0])
        return checked(part[0]) or json.dumps(_PYTHON_ESCAPE.sub(_unescape, part["text"]), ensure_ascii=False)

    try:
        return checked(_PYTHON_PART.sub(as_json, text))
    except UnicodeError:
        return None


def _unescape(escape: regex.Match[str]) -> str:
    return escape[0].encode().decode("unicode_escape")
