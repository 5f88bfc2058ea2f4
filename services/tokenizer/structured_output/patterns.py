"""Rewrites a schema's `pattern` as a Lark expression over sets of characters."""

import re
import sys
import unicodedata
from collections.abc import Callable
from functools import cache
from itertools import groupby

from .characters import ANY, Characters, complement, of, union

_ESCAPE = r"\\(?:[pP]\{\w+\}|[ux]\{[0-9a-fA-F]+\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_TOKEN = re.compile(
    rf"(?P<set>\[\^?(?:{_ESCAPE}|[^\[\]\\])+\])|(?P<group>\((?:\?:|\?P?<\w+>)?(?!\?))"
    rf"|(?P<times>[*+?]|\{{\d+(?:,\d*)?\}})\??|{_ESCAPE}|.",
    re.DOTALL,
)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_SET_OPERATOR = re.compile(r"&&|--|~~")
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v"}
_CLASSES = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union([(0x2000, 0x200A), *of("\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000")]),
}
_DEEPEST = 20  # groups within each other; llguidance's Lark takes few more


class Untranslatable(Exception):
    """A schema or pattern uses something that only llguidance's own compiler knows."""


def search(pattern: str, name: Callable[[Characters], str]) -> str:
    """Matches the texts that hold the pattern. `name` gives the terminal for a set of characters."""
    branches: list[list[str]] = [[]]
    depth = 0
    for token in _TOKEN.finditer(pattern):
        text, terms = token[0], branches[-1]
        depth += bool(token["group"]) - (text == ")")
        if depth > _DEEPEST or (token["times"] and (not terms or terms[-1][-1] in "*+?}^$")):
            raise Untranslatable
        if token["times"] in ("{0}", "{0,0}"):  # Lark has no way to say it
            raise Untranslatable
        if text == "|" and not depth:
            branches.append([])
        elif text in ("|", ")"):
            terms += ['""', text] if terms[-1] in ("(", "|") else [text]
        elif token["group"]:
            terms.append("(")
        elif token["times"] or text in ("^", "$"):
            terms.append(token["times"] or text)
        else:
            terms.append(name(_set(text) if token["set"] else _atom(text)))
    return "(" + " | ".join(_anchored(terms, f"{name(ANY)}*") for terms in branches) + ")"


def _anchored(terms: list[str], anything: str) -> str:
    terms = terms[1:] if terms[:1] == ["^"] else [anything, *terms]
    terms = terms[:-1] if terms[-1:] == ["$"] else [*terms, anything]
    if "^" in terms or "$" in terms:
        raise Untranslatable
    return " ".join(terms) or '""'


def _atom(text: str) -> Characters:
    if text in ("(", "[", "{"):  # flags, or a set within a set
        raise Untranslatable
    return complement(of("\n")) if text == "." else _member(text)


def _set(text: str) -> Characters:
    negated = text[1] == "^"
    if _SET_OPERATOR.search(text):
        raise Untranslatable
    ranges: list[tuple[int, int]] = []
    for first, last in _MEMBER.findall(text[1 + negated : -1]):
        ranges += [(_member(first)[0][0], _member(last)[0][0])] if last else _member(first)
    return complement(union(ranges)) if negated else union(ranges)


def _member(text: str) -> Characters:
    if len(text) == 1:
        return of(text)
    letter, argument = text[1], text[2:].strip("{}")
    if letter in "ux" and argument:
        return ((int(argument, 16),) * 2,)
    if letter.lower() in _CLASSES or (letter in "pP" and argument):
        characters = _category(argument) if argument else _CLASSES[letter.lower()]
        return complement(characters) if letter.isupper() else characters
    if letter in _CONTROLS or not (letter.isalnum() or letter in "<>"):
        return of(_CONTROLS.get(letter, letter))
    raise Untranslatable


def _category(name: str) -> Characters:
    characters = union((low, high) for category, low, high in _categories() if category.startswith(name))
    if not characters:  # a script, or a long name
        raise Untranslatable
    return characters


@cache
def _categories() -> list[tuple[str, int, int]]:
    runs, low = [], 0
    for category, run in groupby(map(unicodedata.category, map(chr, range(sys.maxunicode + 1)))):
        end = low + len(list(run))
        runs.append((category, low, end - 1))
        low = end
    return runs
