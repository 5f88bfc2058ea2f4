"""Looks at this machine or container. It needs no torch, so its findings come at once."""

import os
import re
import resource
import shutil
from collections.abc import Iterator
from ctypes.util import find_library
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import pynvml

from ..kv_transfer.rdma_devices import EFA_NOTICE, ROOT, Port, choose_rdma_ports, rdma_ports
from .findings import Finding, Level

_GIB = 1 << 30
_CAP_IPC_LOCK = 14
_OPEN_FILES = 4096
# UCX looks for these, and then for dma-buf, which only NVIDIA's open kernel module has.
_PEER_MEMORY = ("sys/module/nvidia_peermem", "sys/module/nv_peer_mem", "sys/module/efa_nv_peermem")


class Gpu(NamedTuple):
    name: str
    bus_id: str
    free: int
    total: int


def examine(rdma_device: str | None, root: Path = ROOT) -> Iterator[Finding]:
    try:
        gpus, cuda = _list_gpus()
    except pynvml.NVMLError as error:
        gpus = []
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        yield Finding(
            Level.NOTE if absent else Level.WARN,
            "GPU",
            f"none, so workers run on the CPU ({error})",
            "To use one, install NVIDIA's driver. A pod must also ask for nvidia.com/gpu.",
        )
    else:
        yield from _gpus(gpus, cuda)
    ports = rdma_ports(root)
    has_rdma = any(not port.obstacle for port in ports)
    yield from _cards(ports, has_rdma)
    if has_rdma and gpus:
        yield from _gpus_and_cards(gpus, rdma_device, root)
    yield _locked_memory(has_rdma, root)
    yield _open_files()
    yield _shared_memory(len(gpus), root)


def _list_gpus() -> tuple[list[Gpu], int]:
    """Also returns the newest CUDA that the driver runs, as 13000 for 13.0."""
    pynvml.nvmlInit()
    gpus = []
    for handle in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
        pci, memory = pynvml.nvmlDeviceGetPciInfo(handle), pynvml.nvmlDeviceGetMemoryInfo(handle)
        bus_id = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        gpus.append(Gpu(pynvml.nvmlDeviceGetName(handle), bus_id, memory.free, memory.total))
    return gpus, pynvml.nvmlSystemGetCudaDriverVersion()


def _gpus(gpus: list[Gpu], cuda: int) -> Iterator[Finding]:
    for index, gpu in enumerate(gpus):
        memory = f"{gpu.free / _GIB:.1f} of {gpu.total / _GIB:.1f} GiB free"
        yield Finding(Level.OK, f"GPU {index}", f"{gpu.name} at {gpu.bus_id}, {memory}")
    fact = f"runs CUDA {cuda // 1000}.{cuda % 1000 // 10}"
    if cuda < 13000:
        yield Finding(
            Level.WARN, "driver", f"{fact}, and NIXL is built for 13", "Install driver 580 or later."
        )
    else:
        yield Finding(Level.OK, "driver", fact)
    try:
        if version("torch").endswith("+cpu"):
            yield Finding(Level.WARN, "torch", "is built for the CPU alone", "Install a CUDA build of torch.")
    except PackageNotFoundError:
        return  # measuring a link reports that


def _cards(ports: list[Port], has_rdma: bool) -> Iterator[Finding]:
    """A machine has ports that are unplugged or another pod's. They matter only if no other is left."""
    without = "Keep each prefill worker on the machine of its decode worker (the chart's `layout: pair`)."
    if not ports:
        yield Finding(Level.NOTE, "RDMA", "no card, so pages from other machines move by tcp", without)
    for port in ports:
        fact = f"{port.driver or 'no driver'}, {port.link_layer}, {port.gbits:g} Gb/s"
        if port.obstacle:
            remedy = without if port.active else "Check its cable, and on InfiniBand the subnet manager."
            if not port.granted:
                remedy = "Give the pod the card's resource (`worker.rdma`), or the container /dev/infiniband."
            level = Level.NOTE if has_rdma else Level.WARN
            yield Finding(level, port.name, f"{fact}: {port.obstacle}", remedy)
        elif port.driver != "efa":
            yield Finding(Level.OK, port.name, fact)
        elif find_library("efa"):
            yield Finding(Level.NOTE, port.name, f"{fact}. {EFA_NOTICE}", "Measure it with --peer.")
        else:
            remedy = "Install rdma-core's providers (Debian's ibverbs-providers)."
            yield Finding(Level.WARN, port.name, f"{fact}: UCX needs libefa.so.1 for it", remedy)


def _gpus_and_cards(gpus: list[Gpu], rdma_device: str | None, root: Path) -> Iterator[Finding]:
    for index, gpu in enumerate(gpus):
        ports = choose_rdma_ports(rdma_device, gpu.bus_id, root)
        fact = f"uses {', '.join(port.name for port in ports)}"
        place = (root / "sys/bus/pci/devices" / gpu.bus_id).resolve()
        if re.fullmatch(r"\w{4}:\w\w:\w\w\.\w", Path(os.path.commonpath([place, ports[0].device])).name):
            yield Finding(Level.OK, f"GPU {index}", f"{fact}, under the same PCI switch")
        else:
            remedy = "Reads may be slower. If the machine has a nearer card, give the pod that one."
            yield Finding(Level.NOTE, f"GPU {index}", f"{fact}, with no PCI switch in common", remedy)
    driver = root / "proc/driver/nvidia/version"
    if any((root / module).exists() for module in _PEER_MEMORY):
        yield Finding(Level.OK, "GPUDirect", "a peer memory module is loaded")
    elif driver.exists() and "Open Kernel Module" in driver.read_text():
        yield Finding(Level.OK, "GPUDirect", "the open kernel module offers dma-buf")
    else:
        remedy = "Load nvidia_peermem on the node, or use NVIDIA's open kernel module."
        yield Finding(Level.WARN, "GPUDirect", "cards cannot reach GPU memory, so UCX emulates reads", remedy)


def _locked_memory(has_rdma: bool, root: Path) -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    capabilities = re.findall(r"CapEff:\s*(\w+)", (root / "proc/self/status").read_text())[0]
    if limit == resource.RLIM_INFINITY or int(capabilities, 16) >> _CAP_IPC_LOCK & 1:
        return Finding(Level.OK, "memlock", "no limit applies")
    fact = f"{limit / 2**20:g} MiB, without IPC_LOCK"
    if not has_rdma:
        return Finding(Level.OK, "memlock", f"{fact}; only RDMA needs more")
    remedy = "Add the capability IPC_LOCK (the chart's `worker.rdma` does), or set `ulimit -l unlimited`."
    return Finding(Level.WARN, "memlock", f"{fact}, so a card may refuse to register the KV pool", remedy)


def _open_files() -> Finding:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit >= _OPEN_FILES:
        return Finding(Level.OK, "open files", f"{limit:,}")
    remedy = "Set `ulimit -n 65536`, or LimitNOFILE for the service or the container runtime."
    return Finding(
        Level.WARN, "open files", f"{limit:,}, and every client and peer takes one or more", remedy
    )


def _shared_memory(gpus: int, root: Path) -> Finding:
    folder = root / "dev/shm"
    remedy = "Mount 1 GiB or more there: Docker's --shm-size, or an emptyDir with `medium: Memory`."
    if not os.access(folder, os.W_OK):
        return Finding(Level.WARN, "shared memory", "/dev/shm is not writable, which grammars need", remedy)
    free = shutil.disk_usage(folder).free
    fact = f"{free / _GIB:.2f} GiB free in /dev/shm"
    if gpus > 1 and free < _GIB:
        return Finding(Level.WARN, "shared memory", f"{fact}, which NCCL may outgrow", remedy)
    return Finding(Level.OK, "shared memory", fact)
