"""What a worker's leader process and its ranks send each other.

The messages are pickled. They travel on socket pairs that only the worker's processes have ever held, and between nodes
on a stream that was opened with the mesh token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Handle(str):
    """The name under which ranks keep something that cannot leave them, such as a compiled grammar."""


class Call(NamedTuple):
    """A call of one of `RankWorker`'s methods."""

    number: int
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Reply(NamedTuple):
    """The outcome of the call with this number."""

    number: int
    value: Any = None
    error: Exception | None = None
