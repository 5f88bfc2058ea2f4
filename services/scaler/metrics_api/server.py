"""Serves the demand signals as external.metrics.k8s.io, which is what an HPA reads."""

import asyncio
import logging
import re
from datetime import UTC, datetime
from http import HTTPStatus
from pathlib import Path
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from kubernetes.aio import client

from kvbaton.errors import StartupError
from kvbaton.kube import api
from kvbaton.rpc.server import bind

from ..demand import SIGNALS, Demand
from .auth import FrontProxy, is_allowed
from .other_releases import read_signal

log = logging.getLogger(__name__)
GROUP, VERSION = "external.metrics.k8s.io", "v1beta1"
REFRESH_SECONDS = 60.0
_NAME = "[a-z0-9][-a-z0-9]{0,62}"


class MetricsApi:
    """An HTTPS server for the Kubernetes aggregation layer. It answers for every release of the cluster."""

    def __init__(self, demand: Demand, connection: client.ApiClient, namespace: str, certs: Path) -> None:
        self._demand = demand
        self._connection = connection
        self._namespace = namespace
        self._certs = certs
        app = web.Application(middlewares=[self._guard])
        app.router.add_get(f"/apis/{GROUP}/{VERSION}", self._resources)
        app.router.add_get(
            f"/apis/{GROUP}/{VERSION}/namespaces/{{namespace:{_NAME}}}/{{signal}}", self._values
        )
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)

    async def start(self, host: str, port: int) -> None:
        try:
            await self.load_trust()
        except api.FAILURES as error:
            raise StartupError(f"cannot serve the metrics API: {api.describe(error)}") from None
        # Each handshake moves to the latest context, so that certificates can be rotated under us.
        self._tls.sni_callback = lambda connection, *_: setattr(connection, "context", self._tls)
        await self._runner.setup()
        await web.SockSite(self._runner, bind(host, port), ssl_context=self._tls).start()

    async def refresh(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                await self.load_trust()
            except api.FAILURES as error:
                log.warning("the metrics API keeps its old certificates: %s", api.describe(error))

    async def stop(self) -> None:
        await self._runner.cleanup()

    async def load_trust(self) -> None:
        proxy = await FrontProxy.read(self._connection)
        self._proxy, self._tls = proxy, proxy.tls(self._certs)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (user := self._proxy.user_of(request)) is None:
            return _status(HTTPStatus.UNAUTHORIZED, "call this API through the cluster's API server")
        if request.match_info.http_exception:
            return _status(HTTPStatus.NOT_FOUND, "there is nothing to get at this path")
        try:
            allowed = await is_allowed(self._connection, user | _action(request))
        except api.FAILURES as error:
            return _status(HTTPStatus.SERVICE_UNAVAILABLE, f"cannot review access: {api.describe(error)}")
        if not allowed:
            return _status(HTTPStatus.FORBIDDEN, f"{user['user']} may not read {request.path}")
        return await handler(request)

    async def _resources(self, _: web.Request) -> web.Response:
        common = {"singularName": "", "namespaced": True, "kind": "ExternalMetricValueList", "verbs": ["get"]}
        return web.json_response(
            {
                "kind": "APIResourceList",
                "apiVersion": "v1",
                "groupVersion": f"{GROUP}/{VERSION}",
                "resources": [{"name": signal} | common for signal in SIGNALS],
            }
        )

    async def _values(self, request: web.Request) -> web.Response:
        namespace, signal = request.match_info["namespace"], request.match_info["signal"]
        if signal not in SIGNALS:
            return _status(HTTPStatus.NOT_FOUND, f"kvbaton serves only {', '.join(SIGNALS)}")
        selector = request.query.get("labelSelector") or f"release={self._demand.release}"
        if not (selected := re.fullmatch(f"release==?({_NAME})", selector)):
            return _status(HTTPStatus.NOT_FOUND, "kvbaton serves only the selector release=NAME")
        release = selected[1]
        if (namespace, release) == (self._namespace, self._demand.release):
            value = self._demand.mean(signal)
        else:
            try:
                value = await read_signal(namespace, release, signal)
            except api.FAILURES as error:
                reason = f"cannot ask the scaler of {namespace}/{release}: {api.describe(error)}"
                return _status(HTTPStatus.SERVICE_UNAVAILABLE, reason)
        if value is None:
            return _status(HTTPStatus.SERVICE_UNAVAILABLE, f"no service has reported {signal} lately")
        item = {
            "metricName": signal,
            "metricLabels": {"release": release},
            "timestamp": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "value": f"{round(value * 1000)}m",
        }
        return web.json_response(
            {
                "kind": "ExternalMetricValueList",
                "apiVersion": f"{GROUP}/{VERSION}",
                "metadata": {},
                "items": [item],
            }
        )


def _action(request: web.Request) -> dict[str, Any]:
    if "signal" not in request.match_info:
        return {"nonResourceAttributes": {"verb": "get", "path": request.path}}
    where = {"namespace": request.match_info["namespace"], "resource": request.match_info["signal"]}
    return {"resourceAttributes": {"verb": "list", "group": GROUP, "version": VERSION} | where}


def _status(code: HTTPStatus, message: str) -> web.Response:
    reason = code.phrase.replace(" ", "")
    body = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "reason": reason}
    return web.json_response(body | {"code": int(code)}, status=code)
