"""Start the whole mesh on this machine, each service as its own process."""

import argparse
import asyncio
import dataclasses
import logging
import secrets
import signal
import ssl
import tempfile
from contextlib import ExitStack

from kvbaton.checkpoint.draft import open_draft
from kvbaton.checkpoint.preflight import open_checked
from kvbaton.config.addresses import WILDCARDS
from kvbaton.config.settings import ServeSettings

from ..errors import StartupError
from .check import before_download
from .layout import LOOPBACK, free_gpu_memory, lay_out, with_default_roles, worker_roles
from .service import load_settings
from .supervisor import Supervisor

log = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> int:
    from kvbaton.config.state_dir import sessions_file
    from kvbaton.observability.telemetry import check_otlp_endpoint, start_logging
    from kvbaton.rpc.server import Mesh, bind

    settings = load_settings(ServeSettings, args)
    start_logging("serve", settings.log_level)
    worker_roles(settings)
    mesh = Mesh(settings)
    if settings.otlp_endpoint:
        check_otlp_endpoint(settings.otlp_endpoint)
    if settings.http_port == settings.grpc_port:
        raise StartupError(f"--http-port and --grpc-port are both {settings.http_port}")
    with ExitStack() as ports:

        def reserve(host: str, port: int) -> int:
            return ports.enter_context(bind(host, port)).getsockname()[1]

        reserve(settings.host, settings.http_port)
        reserve(settings.host, settings.grpc_port)
        checkpoint = open_checked(settings, before_download, weights=not settings.random_weights)
        open_draft(settings, checkpoint)
        folder = ports.enter_context(tempfile.TemporaryDirectory(prefix="kvbaton-"))
        # By default only sessions persist, so another `serve` of the model does not inherit a pause or weights.
        catalog_records = None if settings.records else f"{folder}/catalog.sqlite"
        settings = dataclasses.replace(settings, records=settings.records or str(sessions_file()))
        settings = with_default_roles(settings, checkpoint.generates, gpus := free_gpu_memory())
        # With the commit pinned, a service that restarts later still loads the same model.
        settings = dataclasses.replace(settings, revision=checkpoint.commit)
        if not mesh.metadata:
            settings = dataclasses.replace(settings, mesh_token=secrets.token_urlsafe())
        supervisor = Supervisor(lay_out(settings, reserve, gpus, catalog_records))
        return asyncio.run(_serve(settings, supervisor))


async def _serve(settings: ServeSettings, supervisor: Supervisor) -> int:
    """Ctrl-C stops at once. SIGTERM lets open streams finish first."""
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            loop.add_signal_handler(number, signals.put_nowait, number)
    running = asyncio.create_task(supervisor.run())
    announcing = asyncio.create_task(_announce(settings, supervisor))
    stop = asyncio.create_task(signals.get())
    try:
        await asyncio.wait([running, stop], return_when=asyncio.FIRST_COMPLETED)
        if running.done():
            running.result()
        elif stop.result() == signal.SIGTERM and supervisor.serving:
            log.info("letting open streams finish; a second signal stops at once")
            either = [asyncio.create_task(_drain(settings, supervisor)), asyncio.create_task(signals.get())]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    finally:
        announcing.cancel()
        running.cancel()
        await asyncio.wait([running])
    return 0


async def _drain(settings: ServeSettings, supervisor: Supervisor) -> None:
    await supervisor.drain()
    if settings.disk_cache or settings.shared_cache:  # the workers may have the last prefixes still to write
        workers = (each.name for each in supervisor.members if each.service == "worker")
        await asyncio.gather(*map(supervisor.drain, workers))


async def _announce(settings: ServeSettings, supervisor: Supervisor) -> None:
    from kvbaton.rpc.server import join_address

    host = LOOPBACK if settings.host in WILDCARDS else settings.host
    tls = None
    if settings.tls_cert:  # we started this server ourselves, so there is no identity to check
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    while not await _is_healthy(host, settings.http_port, tls):
        await asyncio.sleep(0.05)
    supervisor.serving = True
    url = f"{'https' if tls else 'http'}://{join_address(host, settings.http_port)}/v1"
    name = settings.served_model_name or settings.model
    print(
        f"kvbaton is serving {name}: OpenAI API at {url}, gRPC at {join_address(host, settings.grpc_port)}",
        flush=True,
    )


async def _is_healthy(host: str, port: int, tls: ssl.SSLContext | None) -> bool:
    try:
        reader, writer = await asyncio.open_connection(host, port, ssl=tls)
        try:
            writer.write(b"GET /health HTTP/1.0\r\n\r\n")
            return b" 200 " in await reader.readline()
        finally:
            writer.close()
    except OSError:
        return False
