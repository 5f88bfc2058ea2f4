"""The aiohttp application that serves every HTTP API: routing, the key check, errors, health and metrics."""

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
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
from ..refusals import as_request_error, counting_overload, record_refusal
from . import ignored, openapi
from .adapter import ApiAdapter, Endpoint
from .cors import allow_origins
from .event_ids import takes_ids
from .exchange import HttpExchange, UploadPools
from .generate import REQUEST_ID_HEADER

_OPEN_PATHS = {
    "/health": "200 when a request can be served, else 503.",
    "/metrics": "Prometheus metrics. With API keys, it needs the admin key.",
    "/openapi.json": "This description of the API.",
}
_NO_ROUTE = "unknown"  # in logs and labels, in place of a path that the caller made up
_ROUTING_REASONS = {404: "unknown_url", 405: "method_not_allowed", 413: "request_too_large"}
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

    def __init__(
        self,
        frontend: Frontend,
        access: Access,
        apis: Sequence[ApiAdapter],
        cors_origins: str | None = None,
        *,
        event_ids: bool = True,
    ) -> None:
        self._frontend = frontend
        self._access = access
        self._pools = UploadPools()
        self._apis = apis
        self._event_ids = event_ids
        self._api_by_path: dict[str, ApiAdapter] = {}
        self.app = web.Application(middlewares=[self._guard])
        allow_origins(self.app, cors_origins)
        self.app.router.add_get("/health", self._health)
        self.app.router.add_get("/metrics", self._metrics)
        self.app.router.add_get("/openapi.json", self._openapi)
        for api in apis:
            for route in api.routes():
                handler = self._handler(api, route.endpoint)
                for added in self.app.add_routes([web.route(route.method, route.path, handler)]):
                    assert added.resource
                    self._api_by_path[added.resource.canonical] = api

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Check the key, and give every failure the shape of the path's API."""
        route = self._route_of(request)
        api = self._api_by_path.get(route, self._apis[0])
        try:
            if request.path not in _OPEN_PATHS:
                self._access.tenant_of(api.authorization(request.headers))
            with ignored.collecting(route):
                return await handler(request)
        except web.HTTPException as refusal:
            return _routing_error(api, route, request, refusal)
        except Exception as error:
            return _error(api, _recorded(route, error))

    def _route_of(self, request: web.Request) -> str:
        if resource := request.match_info.route.resource:
            return resource.canonical
        return request.path if request.path in self._api_by_path else _NO_ROUTE

    def _handler(self, api: ApiAdapter, endpoint: Endpoint) -> Handler:
        """Run an endpoint within the memory budget. If it fails after its headers have left, end its stream."""

        async def handle(request: web.Request) -> web.StreamResponse:
            ids = self._event_ids and takes_ids(request.headers)
            exchange = HttpExchange(request, self._pools, api.authorization(request.headers), event_ids=ids)
            tenant = self._access.tenant_of(exchange.authorization)
            try:
                with counting_overload(self._frontend.attainment):
                    async with self._frontend.budget.account(tenant) as exchange.account:
                        return await endpoint(exchange)
            except web.HTTPException:
                raise
            except ConnectionError:  # the client has disconnected
                return web.Response(status=499) if exchange.response is None else exchange.response
            except Exception as error:
                failure = _recorded(
                    self._route_of(request), error, exchange.headers.get(REQUEST_ID_HEADER, "")
                )
            if exchange.response is None:
                return _error(api, failure, exchange.response_headers())
            if exchange.partial_write and request.transport:
                request.transport.abort()
            else:
                error_event = exchange.error_event or api.error_event
                with suppress(ConnectionError):
                    await exchange.end_events(error_event(failure, _status_of(failure)))
            return exchange.response

        return handle

    async def _health(self, _: web.Request) -> web.Response:
        if self._frontend.ready:
            return _json({"status": "ready"})
        return _json({"status": "draining" if self._frontend.draining else "no worker is ready"}, 503)

    async def _metrics(self, request: web.Request) -> web.Response:
        self._access.check_metrics(request.headers.get("Authorization", ""))
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=prometheus_client.generate_latest(), headers=headers)

    async def _openapi(self, _: web.Request) -> web.Response:
        return web.Response(body=self._description, content_type="application/json")

    @cached_property
    def _description(self) -> bytes:
        return msgspec.json.encode(openapi.document(self._apis, _OPEN_PATHS))


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")


def _recorded(route: str, error: Exception, request_id: str = "") -> RequestError:
    """What the caller is told of an error, once that is logged and counted."""
    record_refusal(route, failure := as_request_error(error), request_id)
    return failure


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


def _routing_error(
    api: ApiAdapter, route: str, request: web.Request, refusal: web.HTTPException
) -> web.Response:
    code = grpc.StatusCode.NOT_FOUND if refusal.status == 404 else grpc.StatusCode.INVALID_ARGUMENT
    message = f"{request.method} {brief(request.path)}: {refusal.reason.lower()}"
    if refusal.status == 413:
        message = f"the body is too large; the limit is {limits.BODY_BYTES} bytes"
    allowed = {"Allow": refusal.headers["Allow"]} if "Allow" in refusal.headers else None
    record_refusal(route, error := RequestError(code, message, reason=_ROUTING_REASONS.get(refusal.status)))
    return _json(api.error_body(error, refusal.status), refusal.status, allowed)
