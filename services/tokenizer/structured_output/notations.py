"""Writes a schema as the grammar of a call's arguments, in the notations that are not JSON.

A raw string may start with whitespace, so these grammars skip none, and spell out the little that JSON has.
"""

import json

from . import text_grammars
from .characters import Characters, raw
from .expressions import Terminals
from .logic import Document, Parts, Schema, types_of
from .rules import either
from .schemas import Writer
from .terms import Elements, Gemma, Marker, Notation

_NOT_STRINGS: Schema = {"type": ["null", "boolean", "integer", "fraction", "array", "object"]}


def writer_for(notation: Notation | None, document: Document) -> Writer:
    match notation:
        case None:
            return Writer(document)
        case Gemma():
            return _GemmaWriter(document, notation.quote)
        case Elements():
            return _ElementWriter(document, notation)
    return _PythonWriter(document)


def _spell_raw(among: Characters, every: bool) -> str:
    return raw(among)


class _RawWriter(Writer):
    whitespace = ""

    def _raw_string(self, text: str, end: Marker, padding: str = "") -> str:
        """With its end. One lexeme has both, or the text would take that in."""
        body = f"(({text}) & ~(/(?s:.*)/ {end.spelled} /(?s:.*)/)) {padding} {end.text}"
        return f"{self._rules.define('RAW', body)} {end.tags}"

    def _bare_key(self, key: str, pattern: str) -> str:
        text = f"({key}) & /{pattern}/"
        return self._rules.define("KEY", text) if self._rules.can_match(text) else ""


class _GemmaWriter(_RawWriter):
    comma = "/, ?/"

    def __init__(self, document: Document, quote: Marker) -> None:
        super().__init__(document)
        self._end, self.quote = quote, f"{quote.text} {quote.tags}"

    def _spell(self, among: Characters, every: bool) -> str:
        return raw(among)

    def _ordered(self, names: list[str]) -> list[str]:
        """As its template sorts them."""
        return sorted(names, key=str.lower)

    def _quoted(self, text: str) -> str:
        return self._rules.define("string", f"{self.quote} {self._raw_string(text, self._end)}")

    def _member(self, key: str, schemas: list[Schema]) -> str:
        name = self._bare_key(key, r'[^\s{}\[\],:<"]([^{}\[\],:<"]*[^\s{}\[\],:<"])?') or self._quoted(key)
        return (value := self._value(schemas)) and f'{name} ":" {value}'


class _TopLevelWriter(_RawWriter):
    """For notations in which the arguments themselves are no JSON object, though their values may be."""

    colon = "/: ?/"
    closing = ""

    @property
    def _at_top(self) -> bool:
        return not self._unfinished

    @property
    def _characters(self) -> Terminals:
        return self._raw if self._at_top else self._terminals

    def _start(self) -> str:
        self._raw = Terminals(self._rules, _spell_raw)
        alternatives = self._document.alternatives([self._document.root])
        return either(self._object(parts) for parts in alternatives if "object" in types_of(parts))

    def _member(self, key: str, schemas: list[Schema]) -> str:
        return self._argument(key, schemas) if self._at_top else super()._member(key, schemas)

    def _braces(self, members: str) -> str:
        return f"{members} {self.closing}" if self._at_top else super()._braces(members)

    def _argument(self, key: str, schemas: list[Schema]) -> str:
        raise NotImplementedError


class _PythonWriter(_TopLevelWriter):
    comma = "/, ?/"
    closing = '")"'

    def _literal(self, value: bool | float | None) -> str:
        return f'"{value!r}"'

    def _argument(self, key: str, schemas: list[Schema]) -> str:
        name, value = self._bare_key(key, r"[\w.$-]+"), self._value(schemas)
        return name and value and f'{name} "=" {value}'


class _ElementWriter(_TopLevelWriter):
    def __init__(self, document: Document, notation: Elements) -> None:
        super().__init__(document)
        self._notation, self._padding = notation, notation.padding and json.dumps(notation.padding)

    @property
    def comma(self) -> str:  # type: ignore[override]
        return "" if self._at_top else "/, ?/"

    def _literal(self, value: bool | float | None) -> str:
        return either([super()._literal(value), f'"{value!r}"' * self._notation.python])

    def _argument(self, key: str, schemas: list[Schema]) -> str:
        notation, choices = self._notation, []
        for parts in self._document.alternatives(schemas):
            if "string" in types_of(parts) and (text := self._element_text(parts)):
                choices.append(f"{notation.before_string} {text}")
        if value := self._value([_NOT_STRINGS, *schemas]):
            choices.append(f"{notation.before_other} {value} {self._closing()}")
        name = self._bare_key(key, r'[^<>"\n]{1,256}')
        return name and either(choices) and f"{notation.before_key} {name} ({either(choices)})"

    def _element_text(self, parts: Parts) -> str:
        for part in parts:
            if "x-grammar" in part and part["x-grammar"].is_recursive:
                nested = text_grammars.nested(part["x-grammar"], "", "", _spell_raw)
                return f"{self._rules.define('text', nested)} {self._closing()}"
        text = self._text(parts)
        return text and self._raw_string(text, self._notation.close, self._padding)

    def _closing(self) -> str:
        close = self._notation.close
        text = f"{self._padding} {close.text}".strip()
        return f"{text and self._rules.define('CLOSE', text)} {close.tags}"
