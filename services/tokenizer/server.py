"""The two public servers over one core: starting them, their health, and draining them."""

import asyncio
import ssl

import grpc
from aiohttp import web

from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc import server
from kvbaton.rpc.lifecycle import spawn
from kvbaton.v1 import admin_pb2_grpc

from .api.auth import Access, GrpcGuard
from .api.connection_age import ConnectionAge
from .api.grpc.service import InferenceService
from .api.openai.routes import HttpApi
from .frontend import Frontend
from .model_info import ModelInfo
from .protocol import limits
from .protocol.engine_request import EngineClient

_LAST_WORDS = 1.0  # seconds for answers and errors that are already on their way
_GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", limits.BODY_BYTES),
    # A message that no handler has asked for yet stays with its sender, but for a small window.
    ("grpc.http2.bdp_probe", 0),
    # Pings find callers that vanished without closing their connection, and callers may ping as they like.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_ping_strikes", 0),
    # By default gRPC cancels calls once 1,000 wait for Python to take them. Overload is the scheduler's call.
    ("grpc.server.max_pending_requests", 16_384),
    ("grpc.server.max_pending_requests_hard_limit", 16_384),
]


class ApiServer:
    def __init__(
        self, settings: TokenizerSettings, model: ModelInfo, backend: EngineClient, admin: object
    ) -> None:
        self._settings = settings
        self._core = Frontend(settings, model, backend)
        access = Access(settings)
        ageing = ConnectionAge(settings.connection_age)
        self._grpc = server.Server([*_GRPC_OPTIONS, *ageing.grpc_options()], [GrpcGuard(access)])
        self._grpc.add("Inference", InferenceService.add_to, InferenceService(self._core))
        self._grpc.add("Admin", admin_pb2_grpc.add_AdminServicer_to_server, admin)
        app = HttpApi(self._core, access).app
        ageing.watch(app, lambda: self._core.draining)
        self._http = web.AppRunner(
            app,
            handler_cancellation=True,  # so that a disconnect ends a request that is writing nothing
            access_log=None,
            auto_decompress=False,  # it would inflate bodies before their key is checked
            read_bufsize=2**16,
            shutdown_timeout=_LAST_WORDS,
        )
        self._health = (False, False)

    async def start(self) -> tuple[int, int]:
        """Return the HTTP port and the gRPC port."""
        settings, context, credentials = self._settings, None, None
        if pair := read_tls_pair(settings):
            credentials = grpc.ssl_server_credentials([pair])
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(str(settings.tls_cert), settings.tls_key)
        await self._http.setup()
        listener = server.bind(settings.host, settings.http_port)
        http_port = listener.getsockname()[1]
        try:
            await web.SockSite(self._http, listener, ssl_context=context, backlog=4096).start()
        except OSError as error:
            where = server.join_address(settings.host, http_port)
            raise StartupError(f"cannot listen on {where}: {error.strerror}") from None
        grpc_port = await self._grpc.start(settings.host, settings.grpc_port, credentials)
        await self._publish_health()
        return http_port, grpc_port

    def fleet_changed(self) -> None:
        self._core.note_fleet()
        if (self._core.ready, self._core.needed) != self._health:
            spawn(self._publish_health())

    async def drain(self) -> None:
        """Both servers go on listening meanwhile, so that late arrivals are told to try elsewhere."""
        self._core.draining = True
        await self._publish_health()
        await self._core.drain(self._settings.drain_timeout)

    async def stop(self) -> None:
        await asyncio.gather(self._http.cleanup(), self._grpc.stop(_LAST_WORDS))

    async def _publish_health(self) -> None:
        ready, needed = self._health = self._core.ready, self._core.needed
        await self._grpc.set_ready(needed, but=None if ready else "Inference")


def read_tls_pair(settings: TokenizerSettings) -> tuple[bytes, bytes] | None:
    return server.read_key_pair(settings.tls_cert, settings.tls_key, "--tls-cert and --tls-key")
