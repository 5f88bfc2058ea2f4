"""The worker process: loads the model, then serves it."""

import asyncio
import gc
import logging
import os
import secrets
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from kvbaton.checkpoint import Checkpoint, open_checkpoint
from kvbaton.discovery import Replicas
from kvbaton.errors import StartupError
from kvbaton.rpc import Mesh, bind
from kvbaton.settings import WorkerSettings
from kvbaton.telemetry import start_metrics

from .backends import Backend, Facts, resolve
from .handoff.devices import net_devices
from .handoff.transport import TransportError
from .handoff.ucx import Memory, Ucx
from .worker import Model, Worker

log = logging.getLogger(__name__)


async def run(settings: WorkerSettings) -> None:
    _check(settings)
    with bind(settings.host, settings.port) as holder:  # a busy port fails before the weights load
        port = holder.getsockname()[1]
        metrics_port = start_metrics(settings)
        checkpoint = open_checkpoint(settings, weights=not settings.random_weights)
        thread = ThreadPoolExecutor(1, "step-launcher")
        model = await asyncio.wrap_future(thread.submit(load_model, settings, checkpoint, thread))
        worker = Worker(settings, model, port, metrics_port)

        def on_ready() -> None:
            gc.freeze()  # a full collection of torch's objects would stall every stream
            sys.setswitchinterval(0.0005)  # the launcher must get the interpreter well within a step
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, worker.leave.set)

        await worker.serve(on_ready)


def _check(settings: WorkerSettings) -> None:
    Mesh(settings).server()
    Replicas(settings.kvstore, "--kvstore")
    if settings.host in ("0.0.0.0", "::") and not settings.advertise_host:
        raise StartupError(
            f"--host {settings.host} needs --advertise-host, the address at which peers reach it"
        )


def _facts(settings: WorkerSettings, checkpoint: Checkpoint) -> Facts:
    import torch

    from .models.loading import survey
    from .runner.device import open_device

    layers = "none" if checkpoint.encoder else "full"
    if checkpoint.native and not checkpoint.encoder:
        layers = survey(checkpoint, settings.page_size, torch.float32)[1].storage.kind
    return Facts(
        architecture=(checkpoint.config.get("architectures") or [checkpoint.config["model_type"]])[0],
        native=checkpoint.native,
        layers=layers,
        plain=checkpoint.generates and not checkpoint.nested,
        gpu=open_device(settings).type == "cuda",
        has_triton=find_spec("triton") is not None,
        has_nixl=find_spec("nixl_cu13") is not None,
        ucx_tls=os.environ.get("UCX_TLS", ""),
    )


def load_model(settings: WorkerSettings, checkpoint: Checkpoint, thread: ThreadPoolExecutor) -> Model:
    """Call this on `thread`."""
    import torch

    from .runner.runner import open_runner

    backends = resolve(settings, _facts(settings, checkpoint))
    log.info(
        "%s",
        "; ".join(f"{name}: {each.effective} (asked: {each.requested})" for name, each in backends.items()),
    )
    native, keeps_all = (
        backends["attention"].effective != "transformers",
        backends["cache"].effective == "full",
    )
    runner = open_runner(settings, replace(checkpoint, native=native, keeps_all=keeps_all))
    pool, gpu, bus_id = runner.pool, None, None
    if runner.device.type == "cuda":
        gpu = torch.cuda.current_device() if runner.device.index is None else runner.device.index
        card: Any = torch.cuda.get_device_properties(gpu)
        bus_id = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"

    def enter_device() -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)
            torch.cuda.synchronize()  # makes the device's context current on this thread

    def locate() -> Memory:
        return Memory(pool.tensor.data_ptr(), pool.tensor.nbytes, pool.page_bytes, gpu)

    ucx = None
    if backends["transport"].effective == "ucx":
        devices = net_devices(settings.advertise_host or settings.host, settings.rdma_device, bus_id)
        try:
            ucx = Ucx(secrets.token_hex(8), locate, devices, enter_device)
            log.info("UCX may use %s", devices)
        except TransportError as error:
            if settings.transport == "ucx" or settings.rdma_device:
                raise StartupError(
                    f"--transport ucx cannot work here ({error}); --transport grpc would"
                ) from None
            log.warning("pages will move over gRPC, which is slow: %s", error)
            backends["transport"] = Backend("auto", "grpc")
    return Model(
        launch=runner.launch,
        thread=thread,
        pool=pool,
        footprint=runner.footprint,
        pages=pool.pages,
        host_pages=pool.host_pages,
        chunk_tokens=runner.chunk_tokens,
        context_length=checkpoint.context_length,
        identity=checkpoint.identity(),
        fingerprint=pool.layout() | {"weights": runner.weights_id},
        ucx=ucx,
        backends=backends,
        controls=runner.controls,
        generates=checkpoint.generates,
        encoder=checkpoint.encoder,
    )
