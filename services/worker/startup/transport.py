"""Gives a rank's pool a UCX agent, on the devices that the settings allow."""

import logging
import os
import secrets
from typing import Any

import torch

from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError

from ..kv_transfer.rdma_devices import net_devices
from ..kv_transfer.transport import TransportError
from ..kv_transfer.ucx import Memory, Ucx
from ..kvcache.pool import PagePool

log = logging.getLogger(__name__)


def open_ucx(settings: WorkerSettings, pool: PagePool) -> Ucx | None:
    """None if UCX does not work here, and the settings do not insist on it."""
    gpu, bus_id = None, None
    if pool.device.type == "cuda":
        gpu = torch.cuda.current_device() if pool.device.index is None else pool.device.index
        properties: Any = torch.cuda.get_device_properties(gpu)
        bus_id = (
            f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
        )

    def enter_device() -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)
            torch.cuda.synchronize()  # makes the device's context current on this thread

    def locate() -> Memory:
        return Memory(pool.tensor.data_ptr(), pool.tensor.nbytes, pool.page_bytes, gpu)

    devices = _allowed_devices(settings, bus_id)
    try:
        ucx = Ucx(secrets.token_hex(8), locate, devices, enter_device)
    except TransportError as error:
        if settings.transport == "ucx" or settings.rdma_device:
            raise StartupError(
                f"--transport ucx cannot work here ({error}); --transport grpc would"
            ) from None
        log.warning("pages will move over gRPC, which is slow: %s", error)
        return None
    log.info("UCX may use %s", devices)
    return ucx


def _allowed_devices(settings: WorkerSettings, bus_id: str | None) -> str:
    if settings.mesh_cert and settings.transport != "ucx":
        if settings.rdma_device:
            raise StartupError(
                "RDMA cannot encrypt KV pages, so with --mesh-cert, --rdma-device needs --transport ucx"
            )
        log.info("UCX cannot encrypt, so pages from other hosts will move by gRPC, in TLS")
        return "lo"
    if settings.mesh_cert:
        log.warning("with --transport ucx, KV pages are not encrypted")
    host = settings.advertise_host or settings.host
    if ":" in host and host != "::":  # UCX would take an IPv4 address, which peers may not reach
        os.environ.setdefault("UCX_TCP_AF_PRIO", "inet6,inet")
    return net_devices(host, settings.rdma_device, bus_id)
