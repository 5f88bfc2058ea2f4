"""gRPC plumbing that every service shares: servers, and channels between services."""

import asyncio
import functools
import logging
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from typing import Any, NoReturn, cast

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvbaton.config.addresses import bind, is_loopback, join_address
from kvbaton.config.settings import CommonSettings
from kvbaton.errors import RequestError, StartupError
from kvbaton.observability.metrics_server import probes

from .tls import Certificates, RenewingChannel
from .tokens import HEADER, MeshTokens
from .tokens import same_secret as same_secret

log = logging.getLogger(__name__)
Options = Sequence[tuple[str, Any]]
_RECONNECT_SECONDS = 0.2
SETTLE_SECONDS = 2.0  # once a service is back, its callers have connected again within this time
LIVENESS = "liveness"  # the health service name that is SERVING for as long as the process answers
_PROBE_SECONDS = 60.0  # longer than any probe waits


def refusing(method: Callable[..., Awaitable[Any]]) -> Callable[..., Any]:
    """Turn the error of a servicer's method into the call's status."""

    @functools.wraps(method)
    async def handle(self: Any, message: Any, context: grpc.aio.ServicerContext) -> Any:
        try:
            return await method(self, message, context)
        except RequestError as error:
            await context.abort(error.code, error.message, error.trailers())
        except (ConnectionError, grpc.aio.InternalError):  # a write can fail before the cancellation is heard
            context.set_code(grpc.StatusCode.CANCELLED)
        except Exception:
            log.exception("a call failed unexpectedly")
            await context.abort(grpc.StatusCode.INTERNAL, "the server failed; its log has the cause")

    return handle


class Server:
    """A gRPC server with health and reflection. It reports NOT_SERVING until `set_ready(True)`."""

    def __init__(
        self, options: Options = (), interceptors: Sequence[grpc.aio.ServerInterceptor] = ()
    ) -> None:
        self.grpc = grpc.aio.server(options=[("grpc.so_reuseport", 0), *options], interceptors=interceptors)
        self._health = health.aio.HealthServicer()
        self._services: list[str] = []
        self._ready = False

    def add(self, name: str, register: Callable[[Any, Any], None], servicer: object) -> None:
        """Serve `kvbaton.v1.<name>`; `register` is its generated `add_*_to_server`."""
        register(servicer, self.grpc)
        self._services.append(f"kvbaton.v1.{name}")

    async def start(self, host: str, port: int, credentials: grpc.ServerCredentials | None = None) -> int:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        await self._health.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
        await self.set_ready(False)
        with bind(
            host, port
        ) as holder:  # gRPC's own error for a busy port is several lines without the cause
            port = holder.getsockname()[1]
        if credentials is None:
            self.grpc.add_insecure_port(join_address(host, port))
        else:
            self.grpc.add_secure_port(join_address(host, port), credentials)
        await self.grpc.start()
        loop = asyncio.get_running_loop()
        probes["/livez"] = lambda: _responds(loop)
        probes["/readyz"] = lambda: _responds(loop) and self._ready
        return port

    async def set_ready(self, ready: bool, *, but: str | None = None) -> None:
        """`but` names a service that is not ready, whatever the others are."""
        self._ready, statuses = ready, health_pb2.HealthCheckResponse
        for name in ["", *self._services]:
            serving = ready and name != f"kvbaton.v1.{but}"
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self, grace: float | None = None) -> None:
        await self.grpc.stop(grace)


def _responds(loop: asyncio.AbstractEventLoop) -> bool:
    """From another thread: whether the event loop still runs, which a gRPC health check shows by answering."""
    ran = threading.Event()
    loop.call_soon_threadsafe(ran.set)
    return ran.wait(_PROBE_SECONDS)


class Mesh:
    """How services reach each other: with the mesh token, mutual TLS if set, and pings that find frozen peers."""

    def __init__(self, settings: CommonSettings) -> None:
        for host in (settings.host, getattr(settings, "advertise_host", None) or ""):
            if host.startswith("["):
                raise StartupError(
                    f"--host and --advertise-host take an address without brackets, not {host}"
                )
        self._host = settings.host
        self._tokens = MeshTokens(settings)
        self._tls = Certificates.named("mesh", settings.mesh_cert, settings.mesh_key, settings.mesh_ca)
        self.encrypted = self._tls is not None
        timeout_ms = int(settings.peer_timeout * 1000)
        self._options: Options = [
            ("grpc.keepalive_time_ms", timeout_ms // 3),
            ("grpc.keepalive_timeout_ms", timeout_ms * 2 // 3),
            ("grpc.http2.ping_timeout_ms", timeout_ms * 2 // 3),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.http2.max_ping_strikes", 0),
            ("grpc.max_receive_message_length", -1),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 500),
            # Despite its name, this is the limit on one attempt to connect.
            ("grpc.min_reconnect_backoff_ms", timeout_ms),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
        ]

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """Pass it with every call, and do not keep it: the token can change."""
        return tuple((HEADER, token) for token in self._tokens.accepted[:1])

    def server(self) -> Server:
        if not self.metadata and not is_loopback(self._host):
            raise StartupError(f"--host {self._host} is beyond loopback, so --mesh-token is required")
        return Server(self._options, [self._tokens] if self.metadata else [])

    async def listen(self, server: Server, port: int) -> int:
        return await server.start(self._host, port, self._tls.grpc_server() if self._tls else None)

    def channel(self, address: str) -> grpc.aio.Channel:
        if self._tls is None:
            return grpc.aio.insecure_channel(address, self._options)
        # Pods come and go under changing addresses, so certificates name the mesh and not a host.
        options = [*self._options, ("grpc.ssl_target_name_override", "kvbaton")]
        channel = RenewingChannel(self._tls, lambda each: grpc.aio.secure_channel(address, each, options))
        return cast(grpc.aio.Channel, channel)

    async def stay_connected(
        self,
        address: str,
        call: Callable[[grpc.aio.Channel], AsyncGenerator[None, None]],
        on_error: Callable[[grpc.aio.AioRpcError], object] = lambda error: None,
    ) -> NoReturn:
        """Make a long-lived call again whenever it ends. `call` yields after each response that it has handled.

        An error that only repeats the last one, with no response in between, is not reported.
        """
        last_code = None
        async with self.channel(address) as channel:
            while True:
                try:
                    async with aclosing(call(channel)) as responses:
                        async for _ in responses:
                            last_code = None
                except grpc.aio.AioRpcError as error:
                    if error.code() != last_code:
                        on_error(error)
                    last_code = error.code()
                await asyncio.sleep(_RECONNECT_SECONDS)
