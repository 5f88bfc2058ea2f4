"""The OpenAI-compatible HTTP API, as a translation to and from the core."""

import logging
import math
import secrets
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc
import msgspec
import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from kvbaton.errors import RequestError

from ...admission.uploads import UploadStalled
from ...frontend import Frontend
from ...inputs import validation
from ...protocol import limits
from ...protocol.request import brief
from ..auth import Access
from ..http.exchange import HttpExchange, UploadPools, event
from . import embeddings as openai_pooling
from . import protocol as openai_requests
from .protocol import Order
from .render import Reply, error_body, status_of

log = logging.getLogger(__name__)
Endpoint = Callable[[HttpExchange], Awaitable[web.StreamResponse]]
_ID = "X-Request-Id"
_OPEN_PATHS = ("/health", "/metrics")


class HttpApi:
    def __init__(self, core: Frontend, access: Access) -> None:
        self._core = core
        self._access = access
        self._started = int(time.time())
        self._pools = UploadPools()
        self.app = web.Application(middlewares=[self._guard])
        self.app.add_routes(
            [
                web.post("/v1/completions", self._served(self._completions)),
                web.post("/v1/chat/completions", self._served(self._chat_completions)),
                web.post("/v1/embeddings", self._served(self._embeddings)),
                web.post("/v1/rerank", self._served(self._rerank)),
                web.post("/v1/sessions", self._served(self._open_session)),
                web.delete("/v1/sessions/{id}", self._close_session),
                web.get("/v1/models", self._models),
                web.get("/v1/models/{name:.+}", self._model),
                web.post("/tokenize", self._served(self._tokenize)),
                web.post("/detokenize", self._served(self._detokenize)),
                web.get("/health", self._health),
                web.get("/metrics", self._metrics),
            ]
        )

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the key, and give every failure OpenAI's shape."""
        try:
            if request.path not in _OPEN_PATHS:
                self._access.check_inference(request.headers.get("Authorization", ""))
            return await handler(request)
        except web.HTTPException as refusal:
            return _routing_error(request, refusal)
        except Exception as error:
            return _error(_as_request_error(error))

    def _served(self, endpoint: Endpoint) -> Handler:
        """The handler of an endpoint that reads a body."""

        async def handle(request: web.Request) -> web.StreamResponse:
            exchange = HttpExchange(request, self._pools)
            try:
                async with self._core.budget.account() as exchange.account:
                    return await endpoint(exchange)
            except web.HTTPException:
                raise
            except ConnectionError:  # nobody is left to read an answer
                return web.Response(status=499) if exchange.response is None else exchange.response
            except Exception as error:
                failure = _as_request_error(error)
            if exchange.response is None:
                return _error(failure, exchange.headers)
            if exchange.torn and request.transport:
                request.transport.abort()
            else:
                with suppress(ConnectionError):
                    await exchange.response.write_eof(event(error_body(failure)))
            return exchange.response

        return handle

    async def _completions(self, exchange: HttpExchange) -> web.StreamResponse:
        return await self._generate(exchange, openai_requests.completion, "cmpl")

    async def _chat_completions(self, exchange: HttpExchange) -> web.StreamResponse:
        return await self._generate(exchange, openai_requests.chat_completion, "chatcmpl")

    async def _generate(
        self, exchange: HttpExchange, parse: Callable[[bytes, str], Order], id_prefix: str
    ) -> web.StreamResponse:
        headers = exchange.request.headers
        request_id = headers.get(_ID) or f"{id_prefix}-{secrets.token_hex(16)}"
        validation.check_request_id(request_id, _ID)
        exchange.headers[_ID] = request_id
        order = await exchange.read(lambda body: parse(body, request_id))
        async with self._core.generate(order.requests, headers, exchange.account) as call:
            reply = Reply(order, self._core.model, call.generations)
            if not order.stream:
                return await exchange.send(reply.whole(await call.whole()))
            async for piece in call:
                if reply.is_large(piece):
                    await exchange.send_large_event(await exchange.account.step(reply.piece, piece))
                else:
                    await exchange.send_event(reply.piece(piece))
            assert exchange.response is not None
            await exchange.response.write_eof(reply.ending())
            return exchange.response

    async def _embeddings(self, exchange: HttpExchange) -> web.StreamResponse:
        return await exchange.send(await openai_pooling.embeddings(self._core, exchange))

    async def _rerank(self, exchange: HttpExchange) -> web.StreamResponse:
        return await exchange.send(await openai_pooling.rerank(self._core, exchange))

    async def _open_session(self, exchange: HttpExchange) -> web.Response:
        body = await exchange.read(openai_requests.session)
        session_id, ttl = await self._core.sessions.open(body.ttl_seconds)
        return _json({"id": session_id, "object": "session", "ttl_seconds": ttl})

    async def _close_session(self, request: web.Request) -> web.Response:
        await self._core.sessions.close(session_id := request.match_info["id"])
        return _json({"id": session_id, "object": "session", "deleted": True})

    async def _models(self, _: web.Request) -> web.Response:
        names = [self._core.model.name, *await self._core.input_processor.adapter_names()]
        return _json({"object": "list", "data": [self._model_card(name) for name in names]})

    async def _model(self, request: web.Request) -> web.Response:
        await self._core.input_processor.adapter_of(name := request.match_info["name"], "model")
        return _json(self._model_card(name))

    def _model_card(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "kvbaton",
            "parent": None if name == self._core.model.name else self._core.model.name,
            "max_model_len": self._core.max_length,
        }

    async def _tokenize(self, exchange: HttpExchange) -> web.StreamResponse:
        request = await exchange.read(openai_requests.tokenize)
        tokens = await self._core.input_processor.tokenize(request, exchange.account)
        return await exchange.send(
            {"tokens": tokens, "count": len(tokens), "max_model_len": self._core.max_length}
        )

    async def _detokenize(self, exchange: HttpExchange) -> web.StreamResponse:
        body = await exchange.read(openai_requests.detokenize)
        await self._core.input_processor.adapter_of(body.model, "model")
        text = await self._core.detokenize(
            body.tokens, "tokens", skip_special_tokens=body.skip_special_tokens
        )
        return await exchange.send({"prompt": text})

    async def _health(self, _: web.Request) -> web.Response:
        if self._core.ready:
            return _json({"status": "ready"})
        return _json({"status": "draining" if self._core.draining else "no worker is ready"}, 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=prometheus_client.generate_latest(), headers=headers)


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")


def _as_request_error(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("a request failed unexpectedly", exc_info=error)
    return RequestError(grpc.StatusCode.INTERNAL, "the server failed; its log has the cause")


def _error(error: RequestError, headers: dict[str, str] | None = None) -> web.Response:
    response = _json(error_body(error), status_of(error), headers)
    if isinstance(error, UploadStalled):
        response.force_close()
    if error.retry_after is not None:
        response.headers["Retry-After"] = str(max(1, math.ceil(error.retry_after)))
    if response.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _routing_error(request: web.Request, refusal: web.HTTPException) -> web.Response:
    code = grpc.StatusCode.NOT_FOUND if refusal.status == 404 else grpc.StatusCode.INVALID_ARGUMENT
    message = f"{request.method} {brief(request.path)}: {refusal.reason.lower()}"
    if refusal.status == 413:
        message = f"the body is too large; the limit is {limits.BODY_BYTES} bytes"
    allowed = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else None
    return _json(error_body(RequestError(code, message)), refusal.status, allowed)
