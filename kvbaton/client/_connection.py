"""What the two clients share: the channels, the keys and the errors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from ..errors import RequestError
from ..v1 import admin_pb2
from ._attempts import Attempts
from ._replicas import Metadata, Replicas

_ADMIN_METHODS = frozenset(admin_pb2.DESCRIPTOR.services_by_name["Admin"].methods_by_name)


def _bearer(key: str | None) -> Metadata:
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise RequestError(grpc.StatusCode.UNAUTHENTICATED, "a key must be printable ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


@contextmanager
def own_errors(messages: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """gRPC would log an error of a request iterator, and raise one that does not name it."""
    errors = []

    def watched() -> Iterator[Any]:
        try:
            yield from messages
        except Exception as error:
            errors.append(error)

    try:
        yield watched()
    finally:
        if errors:
            raise errors[0]


class Connection:
    """The channels to API servers, with the keys for their calls."""

    _grpc: Any  # the module that makes channels

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        tls: bool = False,
        ca_file: str | Path | None = None,
        resume_timeout: float = 60.0,
    ) -> None:
        """`address` is `host:port`, or a list of replicas. `ca_file` implies `tls`, and replaces the usual authorities.

        A call that loses its server waits up to `resume_timeout` seconds for one to go on with it. 0 turns that off.
        """
        self._api_key, self._admin_key = _bearer(api_key), _bearer(admin_key)
        if not (addresses := [address] if isinstance(address, str) else list(address)):
            raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, "address must not be empty", field="address")
        self._replicas = Replicas(self._grpc, addresses, float(resume_timeout), tls=tls, ca_file=ca_file)

    def _attempts(self, method: str, message: object, timeout: float | None) -> Attempts:
        key = self._admin_key if method in _ADMIN_METHODS else self._api_key
        return Attempts(self._replicas, method, message, key, timeout)

    def _closing(self) -> list[Any]:
        """The channels to close."""
        self._replicas.closed = True
        return self._replicas.channels
