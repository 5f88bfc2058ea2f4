"""Regular expressions as trees, and how to write them as Lark terminals in some spelling of characters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile

from .characters import ANY, Characters, of
from .rules import EMPTY, NOTHING, Rules, either, times

# What follows a lookahead's match. llguidance drops it from an intersection, which keeps its automaton small.
_ANY_BYTES = f"(~{NOTHING})"


class Unenforceable(Exception):
    """It is valid, but no grammar of ours can say it."""


@dataclass(frozen=True)
class One:
    characters: Characters


@dataclass(frozen=True)
class Series:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    item: "Node"
    negated: bool


@dataclass(frozen=True)
class Anchor:
    at_end: bool


@dataclass(frozen=True)
class Name:
    """A rule or terminal of a Lark grammar."""

    name: str


Node = One | Series | Choice | Repeat | Lookahead | Anchor | Name


def walk(node: Node) -> Iterator[Node]:
    yield node
    match node:
        case Series(items) | Choice(items):
            for item in items:
                yield from walk(item)
        case Repeat(item) | Lookahead(item):
            yield from walk(item)


def is_plain(node: Node) -> bool:
    """Whether it matches the same wherever it stands."""
    return not any(isinstance(each, Lookahead | Anchor) for each in walk(node))


def may_be_empty(node: Node) -> bool:
    match node:
        case Series(items):
            return all(map(may_be_empty, items))
        case Choice(items):
            return any(map(may_be_empty, items))
        case Repeat(item, least):
            return not least or may_be_empty(item)
    return not isinstance(node, One)


class Terminals:
    """Each method gives a term for use within a terminal.

    `spell` gives the regex for one of some characters. With `every`, it must cover even the spellings that are not
    offered to the model: a term that is to be excluded needs them all.
    """

    def __init__(self, rules: Rules, spell: Callable[[Characters, bool], str]) -> None:
        self._rules, self._spell = rules, spell
        self._sets: dict[tuple[Characters, bool], str] = {}
        self.names: dict[str, str] = {}  # the term for each `Name`

    def character(self, among: Characters, every: bool = False) -> str:
        if (among, every) not in self._sets:
            regex = self._spell(among, every)
            self._sets[among, every] = self._rules.define("C", f"/{regex}/") if regex else NOTHING
        return self._sets[among, every]

    def anything(self) -> str:
        return f"{self.character(ANY)}*"

    def one_of(self, texts: list[str], every: bool = False) -> str:
        """They are written as a trie, so that a mask need not try each."""
        texts = sorted(set(texts))
        shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(texts[0], texts[-1], strict=False)))
        terms = [self.character(of(each), every) for each, _ in shared]
        if len(texts) > 1:
            groups = groupby((text[len(shared) :] for text in texts), key=lambda text: text[:1])
            terms.append(self._group(either([self.one_of(list(group), every) for _, group in groups])))
        return " ".join(terms) or EMPTY

    def whole(self, node: Node) -> str:
        """The texts that match from their start to their end."""
        return self._then(node, EMPTY, True, False)

    def search(self, node: Node, every: bool = False) -> str:
        """The texts that hold a match."""
        anything = self.anything()
        if Anchor(at_end=False) not in walk(node):
            return f"{anything} {self._then(node, anything, False, every)}"
        at_start, later = (self._then(node, anything, first, every) for first in (True, False))
        if later == NOTHING:
            return at_start
        return self._group(f"{at_start} | {self.character(ANY)}+ {later}")

    def plain(self, node: Node, every: bool = False) -> str:
        match node:
            case One(characters):
                return self.character(characters, every)
            case Name(name):
                return self.names[name]
            case Series(items):
                return " ".join([self.plain(item, every) for item in items]) or EMPTY
            case Choice(items):
                return self._group(either([self.plain(item, every) for item in items]))
            case Repeat(item, least, most):
                return times(self._group(self.plain(item, every)), least, most)
        raise Unenforceable

    def _then(self, node: Node, rest: str, first: bool | None, every: bool) -> str:
        """The node and then `rest`, which reaches to the end of the text. So a lookahead is an intersection.

        `first` is whether the node stands at the start of the text, or None if it may or may not.
        """
        if rest == NOTHING:
            return NOTHING
        if is_plain(node):
            return f"{self.plain(node, every)} {rest}"
        match node:
            case Anchor(at_end=True):
                return EMPTY if self._is_simple(rest) else self._group(f"{rest} & {EMPTY}")
            case Anchor() if first is not None:
                return rest if first else NOTHING
            case Lookahead(item, negated):
                ahead = self._group(self._then(item, _ANY_BYTES, first, every or negated))
                return self._group(f"{rest} & {'~' * negated}{ahead}")
            case Choice(items):
                rest = rest if self._is_simple(rest) else self._group(rest)
                choices = [self._then(item, rest, first, every) for item in items]
                choices = [each for each in choices if each != NOTHING]
                return self._group(either(choices)) if choices else NOTHING
            case Repeat(item, least, 1):
                return self._then(item if least else Choice((item, Series(()))), rest, first, every)
            case Series(items):
                firsts = [first]
                for item in items[:-1]:
                    firsts.append(
                        firsts[-1] if isinstance(item, Anchor | Lookahead) else _after(item, firsts[-1])
                    )
                for item, at_start in zip(reversed(items), reversed(firsts), strict=True):
                    rest = self._then(item, rest, at_start, every)
                return rest
        raise Unenforceable

    def _is_simple(self, rest: str) -> bool:
        return rest in (EMPTY, _ANY_BYTES, self.anything())

    def _group(self, body: str) -> str:
        """A name in the place of parentheses, of which llguidance takes few within each other."""
        return body if body.isidentifier() else self._rules.define("T", body)


def _after(item: Node, first: bool | None) -> bool | None:
    return None if first is not False and may_be_empty(item) else False
