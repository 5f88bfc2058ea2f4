"""Encodes JSON and server-sent events in parts, so that a large response can be written while it is rendered."""

from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

import msgspec

EVENT_END = b"\n\n"


def event(body: dict[str, Any]) -> bytes:
    return b"".join(event_parts(body))


def named_event(body: dict[str, Any]) -> bytes:
    """An event with an `event:` line, which repeats the body's `type`."""
    return b"event: %b\n%b" % (body["type"].encode(), event(body))


def event_parts(body: dict[str, Any]) -> Iterator[bytes]:
    yield b"data: "
    yield from json_parts(body)
    yield EVENT_END


def id_line(event_id: bytes) -> bytes:
    """It goes before the other lines of its event."""
    return b"id: %b\n" % event_id


def json_parts(value: Any) -> Iterator[bytes]:
    """Generators in the value become arrays."""
    if not isinstance(value, GeneratorType):
        try:
            yield msgspec.json.encode(value)
            return
        except TypeError:  # it holds a generator
            if not isinstance(value, dict | list):
                raise
    keyed = isinstance(value, dict)
    items: Iterable[Any] = value
    yield b"{" if keyed else b"["
    for index, item in enumerate(items):
        yield b"," * bool(index) + (msgspec.json.encode(item) + b":" if keyed else b"")
        yield from json_parts(value[item] if keyed else item)
    yield b"}" if keyed else b"]"
