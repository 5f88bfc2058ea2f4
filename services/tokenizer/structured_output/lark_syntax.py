"""Parses a caller's Lark grammar into trees of expressions."""

import json
import re

from . import patterns
from .expressions import Choice, Name, Node, One, Repeat, Series

_TOKEN = re.compile(
    r'(?P<skipped>[ \t\r]+|(?://|#).*|\\\r?\n)|"(?:\\.|[^"\\\n])*"i?|/(?:\\[\s\S]|[^/\\])+/[imslux]*'
    r"|%?[A-Za-z_](?:\w|-(?!>))*|\d+|\{[\d, ]+\}|\.\.|->|<[^<>\s]+>|[\s\S]"
)
_NAME = re.compile(r"[A-Za-z_][\w-]*")
_IGNORED = "%IGNORE"
_SIGN, _EXPONENT, _DECIMAL = "[+-]?", r"[eE][+-]?\d+", r"(?:\d+\.\d*|\.\d+)"
_FLOAT = rf"(?:\d+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
_NUMBERS = {"INT": r"\d+", "FLOAT": _FLOAT, "NUMBER": rf"(?:{_FLOAT}|\d+)"}
# The terminals of Lark's library `common`.
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": _SIGN + regex for name, regex in _NUMBERS.items()},
    "DIGIT": r"\d",
    "HEXDIGIT": r"[\da-fA-F]",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": r"[a-zA-Z_]\w*",
    "ESCAPED_STRING": r'"(?:\\.|[^"\\\n])*"',
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\n\r\f]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "SQL_COMMENT": "--.*",
    "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}


def is_terminal(name: str) -> bool:
    return name.lstrip("_%")[:1].isupper()


def parse(text: str) -> dict[str, Node]:
    """The rules that `start` needs, and their terminals. Raises ValueError.

    A rule consists of names only, with what `%ignore` allows spelled out. A terminal has no names in it.
    """
    parser = _Parser(text)
    try:
        parser.read()
    except ValueError as error:
        raise ValueError(f"line {parser.line}: {error}") from None
    return _Linker(parser.definitions, parser.ignored).link()


class _Parser:
    def __init__(self, text: str) -> None:
        self.definitions: dict[str, Node] = {}
        self.ignored: list[Node] = []
        self._text, self._at = text, 0
        self._tokens: list[re.Match[str]] = []  # the next one is last
        for token in reversed([each for each in _TOKEN.finditer(text) if not each["skipped"]]):
            if token[0] != "\n" or self._next() != "|":  # a line that starts with | continues the one before
                self._tokens.append(token)

    @property
    def line(self) -> int:
        return self._text.count("\n", 0, self._at) + 1

    def _next(self) -> str:
        return self._tokens[-1][0] if self._tokens else "\n"

    def _take(self, expected: str = r"[\s\S]+", description: str = "") -> str:
        text = self._next()
        self._at = self._tokens.pop().start() if self._tokens else len(self._text)
        if not re.fullmatch(expected, text):
            raise ValueError(f"expected {description}, and found {text!r}")
        return text

    def _skip(self, text: str) -> bool:
        return self._next() == text and bool(self._take())

    def _name(self) -> str:
        return self._take(_NAME.pattern, "a name")

    def read(self) -> None:
        while self._tokens:
            if self._skip("%ignore"):
                self.ignored.append(self._choice(False))
            elif self._skip("%import"):
                self._import()
            elif self._next() != "\n":
                self._definition()
            self._take("\n", "the end of the line")

    def _define(self, name: str, node: Node) -> None:
        if self.definitions.setdefault(name, node) != node:
            raise ValueError(f"{name} is defined twice")

    def _import(self) -> None:
        self._take("common", "common, which is the only library")
        if self._skip("("):
            names: dict[str, str] = {}
            while not names or self._skip(","):
                name = self._name()
                names[name] = name
            self._take(r"\)", ")")
        else:
            self._take(r"\.", "a dot")
            name = self._name()
            names = {self._name() if self._skip("->") else name: name}
        for alias, name in names.items():
            if name not in _COMMON:
                raise ValueError(f"common has no terminal {name}")
            self._define(alias, patterns.parse(_COMMON[name]))

    def _definition(self) -> None:
        while self._next() in ("?", "!"):  # these and a priority only shape the tree of a parse
            self._take()
        name = self._name()
        if self._skip("["):
            raise ValueError(f"the rule option {self._next()} is not supported")
        if self._skip("."):
            self._skip("-")
            self._take(r"\d+", "a priority")
        self._take(":", "a colon")
        self._define(name, self._choice(not is_terminal(name)))

    def _choice(self, in_rule: bool) -> Node:
        branches: list[Node] = []
        while not branches or self._skip("|"):
            items = []
            while self._next() not in ("|", ")", "]", "\n", "->"):
                items.append(self._repeated(self._atom(in_rule)))
            if self._skip("->"):
                self._name()
            branches.append(items[0] if len(items) == 1 else Series(tuple(items)))
        return branches[0] if len(branches) == 1 else Choice(tuple(branches))

    def _repeated(self, node: Node) -> Node:
        if self._skip("~"):
            least = self._take(r"\d+", "a count")
            most = self._take(r"\d+", "a count") if self._skip("..") else least
            return Repeat(node, *patterns.counts(f"{{{least},{most}}}"))
        if re.fullmatch(r"[?*+]|\{.+", self._next()):
            return Repeat(node, *patterns.counts(self._take()))
        return node

    def _atom(self, in_rule: bool) -> Node:
        text = self._take()
        if text in ("(", "["):
            node = self._choice(in_rule)
            self._take(*((r"\)", ")") if text == "(" else (r"\]", "]")))
            return node if text == "(" else Repeat(node, 0, 1)
        if _NAME.fullmatch(text):
            return Name(text)
        node = self._terminal(text)
        if in_rule:  # it is a terminal without a name
            self.definitions[name := f"T {text} {self._at}"] = node
            return Name(name)
        return node

    def _terminal(self, text: str) -> Node:
        if len(text) < 2 or text[0] not in '"/':
            is_token = len(text) > 1 and text[0] == "<"
            raise ValueError(
                f"the special token {text} is not supported" if is_token else f"{text!r} is unexpected"
            )
        body, _, flags = text[1:].rpartition(text[0])
        if text[0] == "/":
            return patterns.parse(body, flags)
        if not self._skip(".."):
            return patterns.literal(_unescaped(body), flags)
        low, high = _unescaped(body), _unescaped(self._take('".*"', "a string")[1:-1])
        if len(low) != 1 or len(high) != 1 or low > high:
            raise ValueError("a range goes from one character to a later one")
        return One(((ord(low), ord(high)),))


def _unescaped(body: str) -> str:
    """Lark keeps a backslash that starts no escape."""

    def as_json(escape: re.Match[str]) -> str:
        if escape[1]:
            return rf"\u00{escape[1]}"
        return escape[0] if escape[2] in '"\\/bfnrtu' else "\\" + escape[0]

    return json.loads('"' + re.sub(r"\\(?:x([0-9a-fA-F]{2})|(.))", as_json, body) + '"', strict=False)


class _Linker:
    def __init__(self, definitions: dict[str, Node], ignored: list[Node]) -> None:
        self._given = definitions | {_IGNORED: Choice(tuple(ignored))}
        self._gap = (Repeat(Name(_IGNORED), 0, None),) if ignored else ()
        self._linked: dict[str, Node] = {}
        self._waiting = [_IGNORED] if ignored else []

    def link(self) -> dict[str, Node]:
        self._waiting.append("start")
        while self._waiting:
            if (name := self._waiting.pop()) not in self._linked:
                self._linked[name] = self._node(self._lookup(name), (name,) if is_terminal(name) else ())
        self._linked["start"] = Series((*self._gap, self._linked["start"]))
        return self._linked

    def _lookup(self, name: str) -> Node:
        if name not in self._given:
            raise ValueError(f"{name} is not defined")
        return self._given[name]

    def _node(self, node: Node, terminals: tuple[str, ...]) -> Node:
        """`terminals` are those that the node is within."""
        match node:
            case Series(items) | Choice(items):
                return type(node)(tuple(self._node(item, terminals) for item in items))
            case Repeat(item, least, most):
                return Repeat(self._node(item, terminals), least, most)
            case Name(name) if not terminals:
                self._waiting.append(name)
                return Series((node, *self._gap)) if is_terminal(name) else node
            case Name(name):
                if name in terminals or not is_terminal(name):
                    raise ValueError(
                        f"the terminal {terminals[-1]} cannot use {name}, which is a rule or uses it"
                    )
                return self._node(self._lookup(name), (*terminals, name))
        return node
