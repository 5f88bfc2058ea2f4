"""gRPC plumbing that every service shares: servers, and channels between services."""

import asyncio
import functools
import hmac
import ipaddress
import logging
import socket
import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any, NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvbaton.config.settings import CommonSettings
from kvbaton.errors import RequestError, StartupError

log = logging.getLogger(__name__)
Options = Sequence[tuple[str, Any]]
_RECONNECT_SECONDS = 0.2
SETTLE_SECONDS = 2.0  # once a service is back, its callers have connected again within this time
LIVENESS = "liveness"  # the health service name that is SERVING for as long as the process answers
_TOKEN_HEADER = "kvbaton-mesh-token"


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def same_secret(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def bind(host: str, port: int) -> socket.socket:
    """Bind without listening. That proves the port free, and keeps it for a server that reuses it."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        holder = socket.socket(family)
        try:
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(address)
        except OSError:
            holder.close()
            raise
    except OSError as error:
        raise StartupError(f"cannot listen on {join_address(host, port)}: {error.strerror}") from None
    return holder


def read_key_pair(cert: str | None, key: str | None, flags: str) -> tuple[bytes, bytes] | None:
    """Return (key, certificate chain) as gRPC takes them, or None if neither file is named."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise StartupError(f"{flags} go together")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise StartupError(f"{flags} must name a PEM certificate and its key: {error}") from None
    return Path(key).read_bytes(), Path(cert).read_bytes()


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
        return port

    async def set_ready(self, ready: bool, *, but: str | None = None) -> None:
        """`but` names a service that is not ready, whatever the others are."""
        statuses = health_pb2.HealthCheckResponse
        for name in ["", *self._services]:
            serving = ready and name != f"kvbaton.v1.{but}"
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self, grace: float | None = None) -> None:
        await self.grpc.stop(grace)


class _TokenGuard(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(_TOKEN_HEADER, "")
        if not handler_call_details.method.startswith("/kvbaton.") or same_secret(given, self._token):
            return await continuation(handler_call_details)

        async def refuse(_: Any, context: grpc.aio.ServicerContext) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing --mesh-token")

        return grpc.stream_stream_rpc_method_handler(refuse)


class Mesh:
    """How services reach each other: with the mesh token, mutual TLS if set, and pings that find frozen peers."""

    def __init__(self, settings: CommonSettings) -> None:
        self._host = settings.host
        self._token = settings.mesh_token and settings.mesh_token.strip()
        if self._token and not (self._token.isascii() and self._token.isprintable()):
            raise StartupError("--mesh-token must be printable ASCII")
        self.metadata = ((_TOKEN_HEADER, self._token),) if self._token else ()  # pass with every call
        self._pair = read_key_pair(settings.mesh_cert, settings.mesh_key, "--mesh-cert and --mesh-key")
        if (self._pair is None) != (settings.mesh_ca is None):
            raise StartupError("--mesh-cert, --mesh-key and --mesh-ca go together")
        self._ca = _read_authority(settings.mesh_ca) if settings.mesh_ca else None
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

    def server(self) -> Server:
        if not self._token and not is_loopback(self._host):
            raise StartupError(f"--host {self._host} is beyond loopback, so --mesh-token is required")
        return Server(self._options, [_TokenGuard(self._token)] if self._token else [])

    async def listen(self, server: Server, port: int) -> int:
        credentials = self._pair and grpc.ssl_server_credentials(
            [self._pair], self._ca, require_client_auth=True
        )
        return await server.start(self._host, port, credentials)

    def channel(self, address: str) -> grpc.aio.Channel:
        if self._pair is None:
            return grpc.aio.insecure_channel(address, self._options)
        # Pods come and go under changing addresses, so certificates name the mesh and not a host.
        options = [*self._options, ("grpc.ssl_target_name_override", "kvbaton")]
        return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(self._ca, *self._pair), options)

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


def _read_authority(path: str) -> bytes:
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        raise StartupError(f"--mesh-ca must name a PEM certificate: {error}") from None
    return Path(path).read_bytes()
