"""Keeps the status with which a server ended a call while the client was still writing to it.

gRPC's asyncio client replaces the status of such a call with one of its own: https://github.com/grpc/grpc/issues/36066
"""

from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from grpc.aio import AioRpcError

_REPLACEMENT = "Internal error from Core"


@contextmanager
def server_status(call: Any) -> Iterator[None]:
    """Around the wait for a call that streams requests. Enter it as soon as the call is made."""
    first: list[AioRpcError] = []

    def keep(_: object) -> None:
        parts = call.code(), call.initial_metadata(), call.trailing_metadata(), call.details()
        first.append(AioRpcError(*map(_at_once, parts)))

    call.add_done_callback(keep)
    try:
        yield
    except AioRpcError as error:
        if first and error.details() == _REPLACEMENT:
            raise first[0] from None
        raise


def _at_once(getter: Coroutine[Any, Any, Any]) -> Any:
    """A call that is done answers without waiting. In a task, the answer would come after the replacement."""
    try:
        getter.send(None)
    except StopIteration as done:
        return done.value
    raise RuntimeError("the call is not done")
