"""Reads the grammar of a custom tool, in Lark or as a regex, and writes it for the text within a string.

llguidance's lexer is greedy and cannot go back. After `/.*/` it would take the backslash of `\\n` for the start of
`\\t`, and then be stuck. So a grammar without recursion becomes a single terminal, and in any other a terminal is cut
before the escapes that could prolong it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Literal

import msgspec

from . import lark_syntax, patterns
from .characters import Characters, complement, unescaped, within
from .expressions import (
    Choice,
    Name,
    Node,
    One,
    Repeat,
    Series,
    Terminals,
    Unenforceable,
    is_plain,
    may_be_empty,
    walk,
)
from .rules import EMPTY, Rules, either, times

_ESCAPED: Characters = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_ASCII: Characters = ((0, 0x7F),)
_UNSUPPORTED = "a lookbehind, a backreference, a word boundary, or an anchor or a lookahead in that place"


class Source(msgspec.Struct):
    syntax: Literal["lark", "regex"]
    definition: str


@dataclass(frozen=True)
class Grammar:
    source: Source
    # Without recursion, each comes after those that it uses. In a rule, a `Name` stands for every terminal.
    definitions: dict[str, Node] = field(repr=False)
    is_recursive: bool


def parse(source: Source) -> Grammar:
    """Raises ValueError."""
    try:
        if source.syntax == "regex":
            definitions = {"start": patterns.parse(source.definition)}
            Terminals(Rules(), lambda *_: ".").whole(definitions["start"])
        else:
            definitions = lark_syntax.parse(source.definition)
            if not all(map(is_plain, definitions.values())):
                raise Unenforceable
    except Unenforceable:
        raise ValueError(f"the grammar has {_UNSUPPORTED}, which is not supported") from None
    except ValueError as error:
        raise ValueError(f"the grammar is not valid: {error}") from None
    uses = {
        name: {each.name for each in walk(node) if isinstance(each, Name)}
        for name, node in definitions.items()
    }
    try:
        return Grammar(
            source, {name: definitions[name] for name in TopologicalSorter(uses).static_order()}, False
        )
    except CycleError:
        _check_that_rules_end(definitions)
        return Grammar(source, definitions, True)


def _check_that_rules_end(definitions: dict[str, Node]) -> None:
    def ends(node: Node) -> bool:
        match node:
            case Series(items):
                return all(map(ends, items))
            case Choice(items):
                return any(map(ends, items))
            case Repeat(item, least):
                return not least or ends(item)
        return not isinstance(node, Name) or node.name not in endless

    endless = dict(definitions)
    while found := [name for name, node in endless.items() if ends(node)]:
        for name in found:
            del endless[name]
    if endless:
        raise ValueError(f"the grammar is not valid: no text completes the rule {list(endless)[-1]}")


def terminal(grammar: Grammar, rules: Rules, terminals: Terminals) -> str:
    """For a grammar without recursion."""
    for name, node in grammar.definitions.items():
        terminals.names[name] = rules.define("G", terminals.whole(node))
    return terminals.names["start"]


def nested(grammar: Grammar, quote: str, whitespace: str, spell: Callable[[Characters, bool], str]) -> str:
    """The text in its quotes, as a grammar to itself, so that no white space of the outer one gets in.

    llguidance skips by the rules of the inner grammar even before its first lexeme, so it has that white space.
    """
    before = f"/{whitespace}/? " if whitespace else ""
    return _Nested(grammar.definitions, spell).write(before + quote, quote)


class _Nested:
    def __init__(self, definitions: dict[str, Node], spell: Callable[[Characters, bool], str]) -> None:
        self._definitions, self._rules = definitions, Rules()
        self._terminals = Terminals(self._rules, lambda among, every: _sparing(among, spell))
        self._names = {name: self._rules.reserve("rule") for name in definitions}

    def write(self, opening: str, closing: str) -> str:
        for name, node in self._definitions.items():
            is_terminal = lark_syntax.is_terminal(name)
            self._rules.fill(
                self._names[name], self._cut(node) if is_terminal else self._rule(node, self._rule_item)
            )
        return "\n".join(
            ["%lark {", f"start: {opening} {self._names['start']} {closing}", *self._rules.lines(), "}"]
        )

    def _rule_item(self, node: Node) -> str:
        return self._names[node.name] if isinstance(node, Name) else self._rule(node, self._rule_item)

    def _rule(self, node: Node, write: Callable[[Node], str]) -> str:
        match node:
            case Series(items):
                return " ".join([write(item) for item in items]) or EMPTY
            case Choice(items):
                return self._rules.define("group", either([write(item) for item in items]))
            case Repeat(item, least, most):
                return times(self._rules.define("group", write(item)), least, most)
        return write(node)

    def _cut(self, node: Node) -> str:
        """A terminal, as lexemes none of which is complete where an escape could go on with it."""
        match node:
            case _ if not _is_open(node):
                return self._lexeme(node)
            case Series(items):
                at = max(at for at, item in enumerate(items) if _is_open(item))
                return " ".join(
                    self._cut(each) for each in (Series(items[:at]), items[at], Series(items[at + 1 :]))
                )
            case Repeat(One(among), least, None):
                plain = self._rules.define("RUN", f"/{unescaped(among)}+/") if unescaped(among) else ""
                run = self._rules.define("group", either([plain, self._lexeme(One(among))]))
                first = times(self._lexeme(One(among)), least - 1, least - 1) if least > 1 else ""
                return f"{first} {run}{'+' if least else '*'}"
        return self._rule(node, self._cut)

    def _lexeme(self, node: Node) -> str:
        if node == Series(()):
            return EMPTY
        text = self._terminals.plain(node)
        if may_be_empty(node):
            return "(" + self._rules.define("LEXEME", f"{text} & ~{EMPTY}") + "?)"
        return self._rules.define("LEXEME", text)


def _sparing(among: Characters, spell: Callable[[Characters, bool], str]) -> str:
    """In a set of ASCII only, no character has an escape unless it needs one."""
    if within(among, _ASCII) != among:
        return spell(among, False)
    escaped = within(among, _ESCAPED)
    return "|".join(filter(None, [unescaped(among), spell(escaped, False) if escaped else ""]))


def _has_escapes(node: Node) -> bool:
    unusual = (*_ESCAPED, *complement(_ASCII))
    return any(within(each.characters, unusual) for each in walk(node) if isinstance(each, One))


def _is_open(node: Node) -> bool:
    """Whether an escape might prolong a complete match."""
    match node:
        case Series(items):
            for item in reversed(items):
                if _is_open(item) or not may_be_empty(item):
                    return _is_open(item)
        case Choice():
            return _has_escapes(node)
        case Repeat(item, least, most):
            return _is_open(item) if least == most else _has_escapes(item)
    return False
