"""The entry point of the API server, which is the service named `tokenizer`."""

import ctypes
import gc
import logging
import os
import sys

from prometheus_client import disable_created_metrics

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import StartupError
from kvbaton.observability import telemetry
from kvbaton.rpc import lifecycle, server

from .admin.service import AdminService
from .api.auth import Access
from .dispatch.dispatcher import Dispatcher
from .model_info import load_model
from .reasoning_parsers.registry import check_reasoning_parser_name
from .server import ApiServer, read_certificates
from .structured_output.checker import configure_subprocesses
from .tool_parsers.registry import check_tool_parser_name

log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from malloc.h
# A request's objects are freed when it ends. At the default of 700, the collector would keep walking them.
_YOUNG_OBJECTS = 20_000


async def run(settings: TokenizerSettings) -> None:
    _check_before_loading(settings)
    mesh = server.Mesh(settings)
    disable_created_metrics()
    if settings.metrics_port:
        telemetry.start_metrics(settings)
    _keep_torch_out()
    configure_subprocesses()
    _return_freed_memory()
    checkpoint = open_checkpoint(settings, weights=False)
    model = load_model(settings, checkpoint)
    gc.freeze()  # a full collection would walk all of transformers, and pause every stream
    gc.set_threshold(_YOUNG_OBJECTS)

    dispatcher = Dispatcher(settings, mesh, checkpoint.identity())
    try:
        api_server = ApiServer(settings, model, dispatcher, AdminService(settings, dispatcher, mesh))
        dispatcher.fleet_changed = api_server.fleet_changed
        terminated = lifecycle.on_sigterm()
        try:
            http, grpc = (server.join_address(settings.host, port) for port in await api_server.start())
            scheme = "https" if settings.tls_cert else "http"
            log.info("listening for %s: OpenAI API at %s://%s/v1, gRPC at %s", model.name, scheme, http, grpc)
            await terminated.wait()
            log.info("draining")
            await api_server.drain()
        finally:
            await api_server.stop()
    finally:
        await dispatcher.close()


def _check_before_loading(settings: TokenizerSettings) -> None:
    """Loading may mean a download, so what can fail without the model fails first."""
    check_tool_parser_name(settings.tool_call_parser)
    check_reasoning_parser_name(settings.reasoning_parser)
    if settings.http_port == settings.grpc_port:
        raise StartupError(f"--http-port and --grpc-port are both {settings.http_port}")
    for port in (settings.http_port, settings.grpc_port):
        server.bind(settings.host, port).close()
    read_certificates(settings)
    Access(settings)


def _keep_torch_out() -> None:
    """transformers imports torch if it can, which costs seconds and hundreds of megabytes."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # or it says that torch is missing


def _return_freed_memory() -> None:
    """glibc would keep freed bodies and images in each thread's own heap, where the budget counts them as free."""
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 2**19)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**22)
    libc.mallopt(_M_ARENA_MAX, 2)
