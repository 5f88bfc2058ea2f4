"""The HTTP and gRPC servers over one frontend: starting them, their health, and draining them."""

import asyncio
from collections.abc import Callable
from functools import partial

from aiohttp import web

from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc import server
from kvbaton.rpc.lifecycle import spawn
from kvbaton.rpc.tls import Certificates
from kvbaton.v1 import admin_pb2_grpc

from .api.anthropic.adapter import AnthropicAdapter
from .api.auth import Access, GrpcGuard
from .api.connection_age import ConnectionAge
from .api.grpc.service import InferenceService
from .api.http.adapter import ApiAdapter
from .api.http.app import HttpApp
from .api.openai.adapter import OpenAIAdapter
from .api.responses.adapter import ResponsesAdapter
from .api.responses.store import ResponseStore
from .dispatch.engine_client import EngineClient
from .frontend import Frontend
from .model_info import ModelInfo
from .protocol import limits

HTTP_APIS: list[Callable[[Frontend], ApiAdapter]] = [
    OpenAIAdapter,
    AnthropicAdapter,
]
_STOP_GRACE_SECONDS = 1.0  # for responses and errors that are already being sent
_GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", limits.BODY_BYTES),
    # A message that no handler has asked for yet stays with its sender, but for a small window.
    ("grpc.http2.bdp_probe", 0),
    # Pings find callers that vanished without closing their connection, and callers may ping as they like.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.max_ping_strikes", 0),
    # By default gRPC cancels calls once 1,000 wait for Python to take them. The scheduler handles overload.
    ("grpc.server.max_pending_requests", 16_384),
    ("grpc.server.max_pending_requests_hard_limit", 16_384),
]


class ApiServer:
    """Owns the public listeners."""

    def __init__(
        self, settings: TokenizerSettings, model: ModelInfo, engine: EngineClient, admin: object
    ) -> None:
        self._settings = settings
        self._frontend = Frontend(settings, model, engine)
        access = Access(settings)
        connection_age = ConnectionAge(settings.connection_age)
        self._grpc = server.Server([*_GRPC_OPTIONS, *connection_age.grpc_options()], [GrpcGuard(access)])
        self._grpc.add("Inference", InferenceService.add_to, InferenceService(self._frontend, access))
        self._grpc.add("Admin", admin_pb2_grpc.add_AdminServicer_to_server, admin)
        apis = [api(self._frontend) for api in HTTP_APIS]
        store_of = partial(
            ResponseStore, engine.records, settings.response_ttl, settings.response_store_mib * 2**20
        )
        apis.append(ResponsesAdapter(self._frontend, store_of))
        app = HttpApp(self._frontend, access, apis, settings.cors_origins, event_ids=settings.event_ids).app
        connection_age.watch(app, lambda: self._frontend.draining)
        self._http = web.AppRunner(
            app,
            handler_cancellation=True,  # so that a disconnect ends a request that is writing nothing
            access_log=None,
            auto_decompress=False,  # it would inflate bodies before their key is checked
            read_bufsize=2**16,
            shutdown_timeout=_STOP_GRACE_SECONDS,
        )
        self._health = (False, False)

    async def start(self) -> tuple[int, int]:
        """Return the HTTP port and the gRPC port."""
        settings, context, credentials = self._settings, None, None
        if certificates := read_certificates(settings):
            context, credentials = certificates.http_server(), certificates.grpc_server()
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
        self._frontend.note_fleet()
        if (self._frontend.ready, self._frontend.needed) != self._health:
            spawn(self._publish_health())

    async def drain(self) -> None:
        """Both servers go on listening meanwhile, so that late arrivals are told to try elsewhere."""
        self._frontend.draining = True
        await self._publish_health()
        await self._frontend.drain(self._settings.drain_timeout)

    async def stop(self) -> None:
        await asyncio.gather(self._http.cleanup(), self._grpc.stop(_STOP_GRACE_SECONDS))

    async def _publish_health(self) -> None:
        ready, needed = self._health = self._frontend.ready, self._frontend.needed
        await self._grpc.set_ready(needed, but=None if ready else "Inference")


def read_certificates(settings: TokenizerSettings) -> Certificates | None:
    return Certificates.named("tls", settings.tls_cert, settings.tls_key)
