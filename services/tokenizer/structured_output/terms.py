"""How a schema travels to the child process: within a Lark grammar, as `%json {TERM: SchemaTerm}`."""

from typing import Any

import msgspec

TERM = "x-kvbaton"


class Marker(msgspec.Struct):
    """What ends a raw text. Like all markup here, it is in Lark."""

    spelled: str  # its tag, which the text cannot hold
    text: str  # the part that a terminal can match
    tags: str  # the rest, from its first special token on


class Elements(msgspec.Struct, tag=True):
    """Each argument is an element, with a raw string or other JSON in it."""

    before_key: str
    before_string: str  # from the key to the value
    before_other: str
    padding: str  # plain text, before `close`
    close: Marker
    python: bool  # it allows `True`, `False` and `None` too


class Gemma(msgspec.Struct, tag=True):
    """JSON with bare keys and raw strings."""

    quote: Marker


class Python(msgspec.Struct, tag=True):
    """Keyword arguments, and the bracket after them."""


Notation = Elements | Gemma | Python


class SchemaTerm(msgspec.Struct):
    schema: dict[str, Any]
    strict: bool = False
    name: str = ""
    notation: Notation | None = None  # None is JSON
