"""Arguments as XML-like elements, one for each. A string is written as it is, and any other value as JSON."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any
from xml.sax.saxutils import unescape

import regex

from ..parsing.cursor import Cursor, Step
from ..parsing.markup import AT_END, SPACE, either, fill, pattern_of
from ..structured_output import lark, terms
from ..tokenization.tokenizer import Vocabulary
from .base import Tool, ToolFormat
from .value_types import as_json, choices_of, member_of, required_keys


@dataclass(frozen=True)
class ElementNotation:
    """Nothing in a value is escaped. So `close` ends it only where another element or the call's tail follows."""

    open: str  # with `$key`, and perhaps `$type`
    close: str
    padding: str = ""  # on both sides of a value
    types: tuple[str, ...] = ()  # the words for `$type`: that for a string, and then the others
    escapes_keys: bool = False  # as XML does an attribute
    python: bool = False  # its templates write `True` and `None`

    @property
    def texts(self) -> tuple[str, ...]:
        return self.open, self.close

    def read(self, cursor: Cursor, tool: Tool, form: ToolFormat) -> Step[str | None]:
        opening, ending = _patterns(self, form, tool.enforced)
        elements = []
        while element := (yield from cursor.take(opening)):
            parts: list[str] = []
            if not (end := (yield from cursor.until(ending, parts.append))):
                return None
            cursor.skip(end)
            elements.append((element, "".join(parts)))
        root = tool.parameters
        choices = choices_of([root], root)
        if not tool.enforced:
            elements = self._split_unclosed(elements, required_keys(root), opening)
        members = {}
        for element, text in elements:
            key, label = element["key"], element.groupdict().get("type")
            key = unescape(key, {"&quot;": '"'}) if self.escapes_keys else key
            is_string = label == self.types[0] if label else None
            text = text.removeprefix(self.padding).removesuffix(self.padding)
            value = as_json(text, member_of(choices, key, root), is_string=is_string, python=self.python)
            members[json.dumps(key, ensure_ascii=False)] = value
        return "{" + ", ".join(f"{key}: {value}" for key, value in members.items()) + "}"

    def write(self, arguments: dict[str, Any]) -> str:
        def element(key: str, value: Any) -> str:
            is_text = isinstance(value, str)
            opening = fill(self.open, key=key, type=self.types[not is_text] if self.types else "")
            text = value if is_text else json.dumps(value, ensure_ascii=False)
            return opening + self.padding + text + self.padding + self.close

        return "".join(element(key, value) for key, value in arguments.items())

    def for_grammar(self, vocabulary: Vocabulary) -> terms.Elements:
        before_key, after_key = self.open.split("$key")
        string, *others = (
            lark.literal(fill(after_key, type=label) + self.padding, vocabulary)
            for label in self.types or ("", "")
        )
        return terms.Elements(
            lark.literal(before_key, vocabulary),
            string,
            f"({' | '.join(others)})",
            self.padding,
            lark.marker(self.close, vocabulary),
            self.python,
        )

    @staticmethod
    def _split_unclosed(
        elements: list[tuple[regex.Match[str], str]], keys: set[str], opening: regex.Pattern[str]
    ) -> list[tuple[regex.Match[str], str]]:
        """A line that opens a required parameter which is missing otherwise shows that a `close` was forgotten."""
        missing, split = keys - {element["key"] for element, _ in elements}, []
        for element, text in elements:
            start = 0
            for line in regex.finditer(r"\n(?=<)", text) if missing else ():
                if (
                    line.end() > start
                    and (inner := opening.match(text, line.end()))
                    and inner["key"] in missing
                ):
                    missing.remove(inner["key"])
                    split.append((element, text[start : line.end()]))
                    element, start = inner, inner.end()
            split.append((element, text[start:]))
        return split


@cache
def _patterns(
    notation: ElementNotation, form: ToolFormat, enforced: bool
) -> tuple[regex.Pattern[str], regex.Pattern[str]]:
    """What opens an element, and what ends its value."""
    opening = SPACE + pattern_of(notation.open)
    closed = f"{pattern_of(notation.close)}(?={either(opening, form.tail_pattern)})"
    # A model may forget the last `close`. Then the call's tail ends the value, if no plain text follows it.
    section_end = pattern_of(form.section[1])
    after = either(AT_END, SPACE + form.head_pattern, section_end and SPACE + section_end + AT_END)
    unclosed = "" if enforced else f"(?={pattern_of(form.tail)}{after})"
    return regex.compile(opening), regex.compile(either(closed, unclosed))
