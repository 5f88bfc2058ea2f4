"""The aiohttp application that serves every HTTP API: routing, the key check, errors, health and metrics."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
import msgspec
import prometheus_client
from aiohttp import web
from aiohttp.typedefs import Handler

from kvbaton.errors import RequestError, brief

from ...admission.uploads import UploadStalled
from ...frontend import Frontend
from ...protocol import limits
from ..auth import Access
from . import ignored
from .adapter import ApiAdapter, Endpoint
from .exchange import HttpExchange, UploadPools

log = logging.getLogger(__name__)
_OPEN_PATHS = ("/health", "/metrics")
_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 409,
    grpc.StatusCode.ABORTED: 409,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.ALREADY_EXISTS: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}


class HttpApp:
    """Serves the routes of several APIs. A path that none of them has gets the first one's error."""

    def __init__(self, frontend: Frontend, access: Access, apis: Sequence[ApiAdapter]) -> None:
        self._frontend = frontend
        self._access = access
        self._pools = UploadPools()
        self._default_api = apis[0]
        self._api_by_path: dict[str, ApiAdapter] = {}
        self.app = web.Application(middlewares=[self._guard])
        self.app.add_routes([web.get("/health", self._health), web.get("/metrics", self._metrics)])
        for api in apis:
            for route in api.routes():
                handler = self._handler(api, route.endpoint)
                for added in self.app.add_routes([web.route(route.method, route.path, handler)]):
                    assert added.resource
                    self._api_by_path[added.resource.canonical] = api

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the key, and give every failure the shape of the path's API."""
        resource = request.match_info.route.resource
        route = resource.canonical if resource else request.path
        api = self._api_by_path.get(route, self._default_api)
        try:
            if request.path not in _OPEN_PATHS:
                self._access.check_inference(api.authorization(request.headers))
            with ignored.collecting(route):
                return await handler(request)
        except web.HTTPException as refusal:
            return _routing_error(api, request, refusal)
        except Exception as error:
            return _error(api, _as_request_error(error))

    def _handler(self, api: ApiAdapter, endpoint: Endpoint) -> Handler:
        """Run an endpoint within the memory budget. If it fails after its headers have left, end its stream."""

        async def handle(request: web.Request) -> web.StreamResponse:
            exchange = HttpExchange(request, self._pools)
            try:
                async with self._frontend.budget.account() as exchange.account:
                    return await endpoint(exchange)
            except web.HTTPException:
                raise
            except ConnectionError:  # the client has disconnected
                return web.Response(status=499) if exchange.response is None else exchange.response
            except Exception as error:
                failure = _as_request_error(error)
            if exchange.response is None:
                return _error(api, failure, exchange.response_headers())
            if exchange.partial_write and request.transport:
                request.transport.abort()
            else:
                with suppress(ConnectionError):
                    await exchange.end_events(api.error_event(failure, _status_of(failure)))
            return exchange.response

        return handle

    async def _health(self, _: web.Request) -> web.Response:
        if self._frontend.ready:
            return _json({"status": "ready"})
        return _json({"status": "draining" if self._frontend.draining else "no worker is ready"}, 503)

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


def _status_of(error: RequestError) -> int:
    return 408 if isinstance(error, UploadStalled) else _STATUSES.get(error.code, 500)


def _error(api: ApiAdapter, error: RequestError, headers: dict[str, str] | None = None) -> web.Response:
    status = _status_of(error)
    response = _json(api.error_body(error, status), status, headers)
    if isinstance(error, UploadStalled):
        response.force_close()
    if error.retry_after is not None:
        response.headers["Retry-After"] = str(max(1, math.ceil(error.retry_after)))
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _routing_error(api: ApiAdapter, request: web.Request, refusal: web.HTTPException) -> web.Response:
    code = grpc.StatusCode.NOT_FOUND if refusal.status == 404 else grpc.StatusCode.INVALID_ARGUMENT
    message = f"{request.method} {brief(request.path)}: {refusal.reason.lower()}"
    if refusal.status == 413:
        message = f"the body is too large; the limit is {limits.BODY_BYTES} bytes"
    allowed = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else None
    return _json(api.error_body(RequestError(code, message), refusal.status), refusal.status, allowed)
