"""What a worker's leader process and its ranks send each other.

The messages are pickled. Some come from another node, so `decode` builds only plain data, and runs nothing else.
"""

import dataclasses
import io
import pickle
from enum import Enum
from functools import cache
from importlib import import_module
from pathlib import PurePath
from typing import Any, NamedTuple, TypeVar

import msgspec
from google.protobuf.message import Message

T = TypeVar("T")
_MODULES = "builtins", "grpc", "kvbaton", "pathlib"
_DATA = tuple, str, bytearray, range, slice, Enum, Exception, PurePath, Message, msgspec.Struct


class Handle(str):
    """The name under which ranks keep something that cannot leave them, such as a compiled grammar."""


class Call(NamedTuple):
    """A call of one of `RankWorker`'s methods."""

    number: int
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Reply(NamedTuple):
    """The outcome of the call with this number."""

    number: int
    value: Any = None
    error: Exception | None = None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _data_type(module, name)


@cache
def _data_type(module: str, name: str) -> type:
    if module.partition(".")[0] in _MODULES and not module.endswith("__main__"):
        found = getattr(import_module(module), name, None)
        if isinstance(found, type) and (issubclass(found, _DATA) or dataclasses.is_dataclass(found)):
            return found
    raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def decode(data: bytes, kind: type[T]) -> T:
    if not isinstance(message := _Unpickler(io.BytesIO(data)).load(), kind):
        raise pickle.UnpicklingError(f"the message is no {kind.__name__}")
    return message
