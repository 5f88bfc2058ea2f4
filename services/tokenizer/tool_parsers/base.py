"""The description of a tool-call format, from which come its parser and its grammar."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import regex

from ..parsing.cursor import Cursor, Step
from ..parsing.markup import AT_END, FIELD, SPACE, either, fill, pattern_of
from ..structured_output import lark, terms
from ..tokenization.tokenizer import Vocabulary

_OBJECT_HEAD = '{"name"'
_OBJECT_START = (
    rf'(?=\{{{SPACE}"(?:name"{SPACE}:{SPACE}"(?P<name>[^"\\]{{1,128}})"'
    rf'|type"{SPACE}:{SPACE}"function"|arguments"|parameters"))'
)


class Tool(NamedTuple):
    """A function that the model may call."""

    name: str
    parameters: dict[str, Any]  # the JSON schema of its arguments
    enforced: bool = False  # a grammar holds the arguments to that schema
    strict: bool = False  # it must hold them to all of it

    def rule(self, notation: terms.Notation | None = None) -> str:
        """The Lark term for its arguments. All tools that are not enforced get the same."""
        if not self.enforced:
            return lark.json_rule({"type": "object"}, notation=notation)
        return lark.json_rule(self.parameters, self.strict, self.name, notation)


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """The calls that one request permits."""

    tools: Mapping[str, Tool]  # by name
    required: bool  # the output is calls and nothing else
    parallel: bool  # it may have more than one


class Notation(Protocol):
    """One way to write a call's arguments."""

    @property
    def texts(self) -> tuple[str, ...]:
        """Its markup, which may hold special tokens."""

    def read(self, cursor: Cursor, tool: Tool, form: "ToolFormat") -> Step[str | None]:
        """The arguments as a JSON object, or None if they are malformed or cut off."""

    def write(self, arguments: dict[str, Any]) -> str: ...

    def for_grammar(self, vocabulary: Vocabulary) -> terms.Notation | None:
        """As `Tool.rule` takes it."""


@dataclass(frozen=True, eq=False)
class ToolFormat:
    """How a model writes its calls. Each is a head, the arguments and a tail; see `parsing.markup` for the texts."""

    clues: tuple[str, ...]  # a chat template that writes the format has all of these
    heads: tuple[str, ...]  # the usual one first
    arguments: Notation
    tail: str = ""
    section: tuple[str, str] = ("", "")  # around all the calls of a message
    lead: str = ""  # the whitespace before the first call
    separator: str = ""
    single: bool = False  # a message has one call at most
    # No tag marks these calls, so they count only at the start of the answer, or after one of the `markers`.
    bare: bool = False
    markers: tuple[str, str] = ("", "")  # may stand around the calls
    call_id: str = ""  # the ids that its templates expect, as a format string with `name` and `index`
    # Regexes for what models also write, and only the parser takes.
    loose_head: str = ""
    loose_tail: str = ""

    @property
    def is_object(self) -> bool:
        """Whether the name and the arguments are members of a JSON object, where they may come in any order."""
        return _OBJECT_HEAD in self.heads[0]

    @property
    def gap(self) -> str:
        """What stands between a message's text and its calls."""
        return self.markers[0] or self.lead

    def write(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        written = (
            fill(self.heads[0], name=name, id=str(index)) + self.arguments.write(arguments) + self.tail
            for index, (name, arguments) in enumerate(calls)
        )
        return fill(self.section[0], space="") + self.separator.join(written) + self.section[1]

    @cached_property
    def texts(self) -> tuple[str, ...]:
        """All the fixed text that it has."""
        markup = (*self.heads, *self.arguments.texts, self.tail, *self.section, *self.markers)
        return tuple(text for each in markup for text in FIELD.split(each)[::2] if text)

    @cached_property
    def head_pattern(self) -> str:
        if self.is_object:
            return pattern_of(self.heads[0].partition(_OBJECT_HEAD)[0]) + SPACE + _OBJECT_START
        return either(self.loose_head, *map(pattern_of, self.heads))

    @cached_property
    def tail_pattern(self) -> str:
        """A model that ends its output may leave the tail out."""
        tail = pattern_of(self.tail.removeprefix("}") if self.is_object else self.tail)
        return either(self.loose_tail, SPACE + tail, AT_END) if tail else ""

    @cached_property
    def trigger(self) -> str:
        """What starts the calls of a message."""
        opening, closing = map(pattern_of, self.section)
        if not opening:
            return self.head_pattern
        return opening + SPACE + either(self.head_pattern, "" if self.bare else closing)

    @cached_property
    def patterns(self) -> "Patterns":
        opening, closing = map(pattern_of, self.section)
        return Patterns(
            regex.compile(f"{SPACE}(?={self.trigger}){opening}"),
            regex.compile(f"{SPACE}(?:[,;]{SPACE})?{self.head_pattern}"),
            regex.compile(self.tail_pattern),
            regex.compile(closing and SPACE + closing),
        )


class Patterns(NamedTuple):
    """What the parser looks for, in this order."""

    opening: regex.Pattern[str]
    head: regex.Pattern[str]
    tail: regex.Pattern[str]
    closing: regex.Pattern[str]
