"""The calls from a worker's leader to its ranks.

They are pickled, and travel on socket pairs that only these processes have ever held.
"""

import io
import pickle
from collections.abc import Callable
from enum import Enum
from typing import Any, NamedTuple


class Held:
    """Stands for an object that some ranks keep until this is collected. As an argument, it is that object."""

    def __init__(self, number: int) -> None:
        self.number = number


class Where(Enum):
    """What runs a call in a rank."""

    AT_ONCE = 0  # the thread that reads calls
    STEP = 1  # the launcher, and then the thread that waits for steps
    LAUNCHER = 2
    BESIDE = 3  # any other thread
    LOOP = 4  # the event loop; the result is awaited if it can be


class Call(NamedTuple):
    number: int
    where: Where
    target: Any  # a Held, or None for the rank
    method: str  # with dots, if it is an attribute's
    arguments: tuple[Any, ...]
    keeps: bool  # the rank keeps the result under the call's number, and answers with None


class Answer(NamedTuple):
    number: int
    value: Any = None
    error: Exception | None = None


def encode(call: Call) -> bytes:
    _Writer(out := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(call)
    return out.getvalue()


def decode(data: bytes, kept: Callable[[int], Any]) -> Call:
    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return kept if (module, name) == (__name__, "Held") else super().find_class(module, name)

    return Reader(io.BytesIO(data)).load()


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        return (Held, (value.number,)) if isinstance(value, Held) else NotImplemented
