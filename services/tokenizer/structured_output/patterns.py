"""Parses the regexes of schemas and of custom tools. It takes the syntax of JavaScript, Python and Rust."""

import re
import sys
from functools import cache, lru_cache

import regex

from .characters import ANY, Characters, complement, of, union, within
from .expressions import Anchor, Choice, Lookahead, Node, One, Repeat, Series, Unenforceable

_PAIR = r"u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_CODE = r"[ux]\{[0-9a-fA-F]+\}|U[0-9a-fA-F]{8}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}"
_ESCAPE = rf"\\(?:[pP](?:\{{[^}}]+\}}|[A-Z])|{_PAIR}|{_CODE}|.)"
_INNER_SET = rf"\[:\^?[a-z]+:\]|(?:&&|--|~~)\[(?:{_ESCAPE}|[^\]\\])+\]"
_TOKEN = re.compile(
    rf"(?P<set>\[\^?(?:{_INNER_SET}|{_ESCAPE}|[^\]\\])*+\])|(?P<flags>\(\?[a-zA-Z]*(?:-[a-z]+)?[:)])"
    r"|(?P<group>\((?:\?(?:P?<\w+>|<?[=!]|.))?)"
    rf"|(?P<times>[*+?]|\{{(?:\d+(?:,\d*)?|,\d+)\}})[?+]?|{_ESCAPE}|.",
    re.DOTALL,
)
_MEMBER = re.compile(rf"({_ESCAPE}|.)(?:-({_ESCAPE}|.))?", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "a": "\a", "0": "\0"}
_CLASSES = {
    "d": ((0x30, 0x39),),
    "w": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "s": union([(0x2000, 0x200A), *of("\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000")]),
}
_ANCHORS = {"^": False, r"\A": False, "$": True, r"\Z": True, r"\z": True}  # whether it is at the end


@lru_cache(256)
def parse(pattern: str, flags: str = "") -> Node:
    """Raises ValueError if it is no regex, and Unenforceable for such things as a lookbehind or a backreference."""
    tokens = list(_TOKEN.finditer(pattern))[::-1]
    node = _choice(tokens, set(flags))
    if tokens:
        raise ValueError("a ) closes no group")
    return node


def literal(text: str, flags: str = "") -> Node:
    return Series(tuple(One(_cased(of(each), set(flags))) for each in text))


def counts(operator: str) -> tuple[int, int | None]:
    """The least and the most repetitions for an operator such as `+` or `{2,5}`."""
    bounds = {"*": "0,", "+": "1,", "?": "0,1"}.get(operator, operator.strip("{}")).split(",")
    least, most = int(bounds[0].strip() or 0), int(bounds[-1]) if bounds[-1].strip() else None
    if most is not None and least > most:
        raise ValueError(f"the counts in {operator} are out of order")
    return least, most


def _choice(tokens: list[re.Match[str]], flags: set[str]) -> Node:
    """Takes tokens from the end of the list, up to the `)` that closes the group."""
    branches: list[list[Node]] = [[]]
    while tokens and tokens[-1][0] != ")":
        token, items = tokens.pop(), branches[-1]
        text = token[0]
        if text == "|":
            branches.append([])
        elif token["times"]:
            if not items:
                raise ValueError(f"{text} has nothing to repeat")
            items[-1] = Repeat(items[-1], *counts(token["times"]))
        elif token["flags"]:
            added, _, removed = text[2:-1].partition("-")
            changed = (flags | set(added)) - set(removed)
            if text[-1] == ")":
                flags = changed
            else:
                items.append(_group("(", tokens, changed))
        elif token["group"]:
            items.append(_group(text, tokens, flags))
        elif "x" in flags and text == "#":
            while tokens and tokens.pop()[0] != "\n":
                pass
        elif not ("x" in flags and text.isspace()):
            items.append(_atom(token, flags))
    choices = tuple(items[0] if len(items) == 1 else Series(tuple(items)) for items in branches)
    return choices[0] if len(choices) == 1 else Choice(choices)


def _group(opening: str, tokens: list[re.Match[str]], flags: set[str]) -> Node:
    node = _choice(tokens, flags)
    if not tokens:
        raise ValueError("it has an unclosed group")
    tokens.pop()
    if opening in ("(?=", "(?!"):
        return Lookahead(node, negated=opening == "(?!")
    if opening != "(" and not re.search(r"<\w+>", opening):
        raise Unenforceable
    return node


def _atom(token: re.Match[str], flags: set[str]) -> Node:
    text = token[0]
    if text in ("[", "\\"):
        raise ValueError(f"it has an unfinished {text}")
    if text in _ANCHORS:
        if "m" in flags and len(text) == 1:
            raise Unenforceable
        return Anchor(_ANCHORS[text])
    if text == ".":
        return One(ANY if "s" in flags else complement(of("\n")))
    characters = _set(text, flags) if token["set"] else _cased(_member(text), flags)
    if characters and within(characters, ((0xD800, 0xDFFF),)) == characters:  # it counts in halves of pairs
        raise Unenforceable
    return One(characters)


def _set(text: str, flags: set[str]) -> Characters:
    if re.search(_INNER_SET, text[1:]):
        return _cased(_matching(f"(?aV1){text}" if "[:" in text else f"(?V1){text}"), flags)
    negated = text[1] == "^"
    ranges: list[tuple[int, int]] = []
    for first, last in _MEMBER.findall(text[1 + negated : -1]):
        low, high = _member("\b" if first == r"\b" else first), _member(last) if last else ()
        # A class at either end makes no range, as in [\w-.].
        if not last or low[0][0] != low[-1][1] or high[0][0] != high[-1][1]:
            ranges += [*low, *high, *(of("-") if last else ())]
        elif low > high:
            raise ValueError(f"the range {first}-{last} is out of order")
        else:
            ranges.append((low[0][0], high[0][0]))
    characters = _cased(union(ranges), flags)
    return complement(characters) if negated else characters


def _member(text: str) -> Characters:
    if len(text) == 1:
        return of(text)
    letter, argument = text[1], text[2:].strip("{}")
    if letter == "u" and "\\" in argument:
        return of(bytes.fromhex(argument.replace(r"\u", "")).decode("utf-16-be"))
    if letter in "uUx" and argument:
        return of(chr(min(int(argument, 16), sys.maxunicode + 1)))
    if letter in "pP" and argument:
        return _matching(text)
    if characters := _CLASSES.get(letter.lower()):
        return complement(characters) if letter.isupper() else characters
    if letter in _CONTROLS or not letter.isalnum():
        return of(_CONTROLS.get(letter, letter))
    raise Unenforceable


def _cased(characters: Characters, flags: set[str]) -> Characters:
    if "i" not in flags:
        return characters
    letters = "".join(
        each for low, high in within(characters, ((0x41, 0x1E943),)) for each in _everything()[low : high + 1]
    )
    others = (other for each in letters if len(other := each.swapcase()) == 1 and other != each)
    return union([*characters, *of("".join(others))])


@lru_cache(64)
def _matching(one_character: str) -> Characters:
    try:
        found = regex.finditer(one_character + "+", _everything())
    except regex.error:
        raise Unenforceable from None
    if characters := tuple((match.start(), match.end() - 1) for match in found):
        return characters
    raise Unenforceable


@cache
def _everything() -> str:
    return "".join(map(chr, range(sys.maxunicode + 1)))
