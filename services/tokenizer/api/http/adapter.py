"""What an HTTP API provides. `HttpApp` does the rest: the key check, the body, the SSE loop and sending errors."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import msgspec
from aiohttp import web

from kvbaton.errors import RequestError

from ...outputs.delta import Delta, SequenceState
from ...protocol.request import Request
from .exchange import HttpExchange

Endpoint = Callable[[HttpExchange], Awaitable[web.StreamResponse]]


class Route(NamedTuple):
    """A method and a path in aiohttp's syntax, and the endpoint that serves them."""

    method: str
    path: str
    endpoint: Endpoint
    # For /openapi.json: what it does in one line, and the struct that its body is converted to.
    summary: str = ""
    body: type[msgspec.Struct] | None = None
    content_type: str = "application/json"


class ApiAdapter(Protocol):
    """One vendor's API: its routes, where its clients put the key, and the shape of its errors."""

    def routes(self) -> Iterable[Route]: ...

    def authorization(self, headers: Mapping[str, str]) -> str:
        """The caller's credentials, in the form of an `Authorization` header."""

    def error_body(self, error: RequestError, status: int) -> dict[str, Any]: ...

    def error_event(self, error: RequestError, status: int) -> bytes:
        """The last event of a stream that has failed."""


class Generation(Protocol):
    """One call to a generating endpoint: the requests in its body, and the rendering of their outputs.

    A large array in a response may be a generator, which is run while the response is written.
    A resumed stream has a new `Generation`, which gets the earlier output again in other deltas. So take ids and times
    from the `CallIdentity`, and let no state depend on how the output is divided.
    """

    requests: list[Request]
    stream: bool

    def response(self, outputs: list[Delta]) -> dict[str, Any]:
        """The body of a response that is not streamed. Each output is all the deltas of one sequence, merged."""

    def events(self, delta: Delta) -> Iterable[bytes]:
        """The server-sent events for one delta, in parts; see `encoding.event_parts`."""

    def last_events(self, sequences: list[SequenceState]) -> bytes:
        """What ends a stream, once every sequence has finished."""
