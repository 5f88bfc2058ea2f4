"""The routes and errors of Anthropic's Messages API."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from kvbaton.errors import ContextLengthExceeded, RequestError

from ...frontend import Frontend
from ...protocol.resume import CallIdentity
from ..http import json_body
from ..http.adapter import Route
from ..http.encoding import named_event
from ..http.exchange import HttpExchange
from ..http.generate import generate
from .body import UNSUPPORTED, CountTokensBody, MessagesBody
from .message import Message
from .request import request_of

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
# By refused field. The SDK's tool runner starts a thread by default, and on this code goes on without one.
_DETAILS = {"thread": {"error_code": "thread_unsupported_request"}}


class AnthropicAdapter:
    """The `ApiAdapter` for Anthropic's API."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def routes(self) -> list[Route]:
        counts = "Count the tokens in the prompt of a Messages request."
        return [
            Route("POST", "/v1/messages", self._messages, "Create a message.", MessagesBody),
            Route("POST", "/v1/messages/count_tokens", self._count_tokens, counts, CountTokensBody),
        ]

    def authorization(self, headers: Mapping[str, str]) -> str:
        return headers.get("Authorization") or f"Bearer {headers.get('X-Api-Key', '')}"

    def error_body(self, error: RequestError, status: int) -> dict[str, Any]:
        kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        message = _too_long(error) if isinstance(error, ContextLengthExceeded) else error.message
        details = {"details": _DETAILS[error.field]} if error.field in _DETAILS else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def error_event(self, error: RequestError, status: int) -> bytes:
        return named_event(self.error_body(error, status))

    async def _messages(self, exchange: HttpExchange) -> web.StreamResponse:
        def parse(data: bytes, request_id: str, identity: CallIdentity) -> Message:
            exchange.headers["Request-Id"] = request_id  # where Anthropic's clients look for it
            return Message(self._frontend.model, data, request_id, identity)

        return await generate(self._frontend, parse, "req", exchange)

    async def _count_tokens(self, exchange: HttpExchange) -> web.StreamResponse:
        request = await exchange.read(
            lambda data: request_of(json_body.convert(json_body.parse(data), CountTokensBody, UNSUPPORTED))
        )
        tokens = await self._frontend.input_processor.tokenize(request, exchange.account)
        return await exchange.send({"input_tokens": len(tokens)})


def _too_long(error: ContextLengthExceeded) -> str:
    """Claude Code compacts its history on these words, and reads from the numbers how much must go."""
    if error.tokens is None:
        return f"prompt is too long: {error.message}"
    return f"prompt is too long: {error.tokens} tokens > {error.limit} maximum"
