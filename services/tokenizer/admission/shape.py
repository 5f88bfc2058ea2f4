"""Counts what a JSON text or a protobuf message holds, before it is parsed.

A parser holds the GIL until it is done, and a few bytes of input can become hundreds in memory.
"""

from dataclasses import dataclass

import grpc
import numpy as np
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from kvbaton.errors import RequestError

from ..protocol import limits
from .budget import INLINE_BYTES

VALUE_BYTES = 48  # a number or a short string, with its place in a list
_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_WINDOW = 2**18  # bytes; other threads run between windows
_TEXT_TYPES = FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES


@dataclass(slots=True)
class Shape:
    """The number of containers, fields and values in one request body."""

    subject: str  # what errors call the input
    containers: int = 0  # arrays and objects, or messages
    fields: int = 0
    values: int = 0

    @property
    def parsed_bytes(self) -> int:
        """Roughly what the Python objects take, without the characters of strings."""
        return 200 * self.containers + 100 * self.fields + VALUE_BYTES * self.values

    def add_json(self, text: bytes) -> None:
        """`text` is UTF-8. In a short one, what strings hold is counted too, which is quicker and does no harm."""
        syntax = _without_strings(text) if len(text) > INLINE_BYTES else text
        self.containers += syntax.count(b"[") + syntax.count(b"{")
        self.fields += syntax.count(b":")
        self.values += syntax.count(b",")
        self._check()

    def add_message(self, data: bytes, kind: Descriptor) -> None:
        try:
            self._walk(data, 0, len(data), kind, depth=1)
        except (IndexError, ValueError):
            raise self.refusal(f"is not a valid {kind.name}") from None

    def refusal(self, problem: str) -> RequestError:
        return RequestError(grpc.StatusCode.INVALID_ARGUMENT, f"{self.subject} {problem}")

    def _check(self) -> None:
        for count, most, what in (
            (self.containers, limits.CONTAINERS, "arrays, objects or messages"),
            (self.fields, limits.FIELDS, "fields"),
            (self.values, limits.VALUES, "values"),
        ):
            if count > most:
                raise self.refusal(f"has too many {what}; the limit is {most}")

    def _walk(self, data: bytes, at: int, end: int, kind: Descriptor, depth: int) -> None:
        if depth > 100:  # protobuf's own limit
            raise ValueError
        while at < end:
            tag, at = _varint(data, at)
            self.fields += 1
            if not self.fields % 1024:
                self._check()
            if (wire_type := tag & 7) == _VARINT:
                _, at = _varint(data, at)
            elif wire_type in (_FIXED64, _FIXED32):
                at += 8 if wire_type == _FIXED64 else 4
            elif wire_type == _LENGTH_DELIMITED:
                size, start = _varint(data, at)
                if (at := start + size) > end or tag >> 32:
                    raise ValueError
                field = kind.fields_by_number.get(tag >> 3)
                if field and field.message_type:
                    if field.message_type.GetOptions().map_entry and not _holds_messages(field.message_type):
                        continue
                    self.containers += 1
                    self._walk(data, start, at, field.message_type, depth + 1)
                elif field and field.type not in _TEXT_TYPES:
                    # Packed numbers, each ending in a byte below 128.
                    self.values += int(np.count_nonzero(np.frombuffer(data, np.uint8, size, start) < 128))
            else:
                raise ValueError
        if depth == 1:
            self._check()


def _holds_messages(map_entry: Descriptor) -> bool:
    return map_entry.fields_by_name["value"].message_type is not None


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number that starts here, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        byte, at = data[at], at + 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise ValueError


def _without_strings(text: bytes) -> bytes:
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    kept, inside = [], np.zeros(1, bool)
    for at in range(0, len(text), _WINDOW):
        characters = np.frombuffer(text, np.uint8, min(_WINDOW, len(text) - at), at)
        inside = np.logical_xor.accumulate(characters == ord('"')) ^ inside[-1]
        kept.append(characters[~inside].tobytes())
    return b"".join(kept)
