"""What the two clients share: the channel, the keys and the errors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc

from ..errors import RequestError
from ..v1 import admin_pb2_grpc, inference_pb2_grpc

_Metadata = tuple[tuple[str, str], ...]


def _bearer(key: str | None) -> _Metadata:
    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise RequestError(grpc.StatusCode.UNAUTHENTICATED, "a key must be printable ASCII")
    return (("authorization", f"Bearer {key}"),) if key else ()


@contextmanager
def request_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise RequestError.of_call(error) from None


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
    """A channel to an API server, with the keys for its calls."""

    _grpc: Any  # the module that makes channels

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        admin_key: str | None = None,
        tls: bool = False,
        ca_file: str | Path | None = None,
    ) -> None:
        """`address` is `host:port`. `ca_file` implies `tls`, and replaces the usual authorities."""
        self._api_key, self._admin_key = _bearer(api_key), _bearer(admin_key)
        options = [("grpc.max_receive_message_length", -1)]
        if tls or ca_file:
            credentials = grpc.ssl_channel_credentials(Path(ca_file).read_bytes() if ca_file else None)
            self._channel = self._grpc.secure_channel(address, credentials, options)
        else:
            self._channel = self._grpc.insecure_channel(address, options)
        self._inference = inference_pb2_grpc.InferenceStub(self._channel)
        self._admin = admin_pb2_grpc.AdminStub(self._channel)

    def _start(self, method: str, message: object, timeout: float | None) -> Any:
        stub, key = (
            (self._admin, self._admin_key)
            if hasattr(self._admin, method)
            else (self._inference, self._api_key)
        )
        return getattr(stub, method)(message, metadata=key, timeout=timeout)
