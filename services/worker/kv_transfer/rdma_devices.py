"""Chooses the network devices that UCX may use."""

import os
import socket
from pathlib import Path

import psutil

from kvbaton.errors import StartupError
from kvbaton.rpc.server import is_loopback

ROOT = Path("/")


def rdma_ports(root: Path = ROOT) -> dict[str, Path]:
    """Active RDMA ports that we may open, by UCX's name for them (`mlx5_0:1`), with their place in the PCI tree."""
    return {
        f"{state.parents[2].name}:{state.parent.name}": (state.parents[2] / "device").resolve()
        for state in sorted(root.glob("sys/class/infiniband/*/ports/*/state"))
        if state.read_text().split(":")[-1].strip() == "ACTIVE" and _granted(state.parents[2], root)
    }


def _granted(device: Path, root: Path) -> bool:
    """A container sees every device of its host in sysfs, and has device files only for its own."""
    files = [root / "dev/infiniband" / verbs.name for verbs in device.glob("device/infiniband_verbs/uverbs*")]
    return any(os.access(file, os.R_OK | os.W_OK) for file in files)


def choose_rdma_port(named: str | None, gpu_bus_id: str | None, root: Path = ROOT) -> str | None:
    """The named port, or else the one nearest the GPU: by shared PCI bridges, then by NUMA node."""
    ports = rdma_ports(root)
    if named:
        for port in ports:
            if named in (port, port.partition(":")[0]):
                return port
        raise StartupError(f"--rdma-device {named} is not active here; active: {', '.join(ports) or 'none'}")
    if not ports or gpu_bus_id is None:
        return next(iter(ports), None)
    gpu = (root / "sys/bus/pci/devices" / gpu_bus_id.lower()).resolve()

    def nearness(port: str) -> tuple[int, bool]:
        return len(Path(os.path.commonpath([gpu, ports[port]])).parts), _numa(gpu) == _numa(ports[port])

    return max(ports, key=nearness)


def _numa(device: Path) -> str:
    node = device / "numa_node"
    return node.read_text().strip() if node.is_file() else ""


def net_devices(host: str, named: str | None, gpu_bus_id: str | None) -> str:
    """The value of UCX_NET_DEVICES for a worker that peers reach at `host`."""
    if preset := os.environ.get("UCX_NET_DEVICES"):
        if named:
            raise StartupError("--rdma-device and UCX_NET_DEVICES both choose a device; set one")
        return preset
    if is_loopback(host) and not named:
        return "lo"  # UCX has no authentication, so it must not listen further out than the worker does
    try:
        ours = {info[4][0] for info in socket.getaddrinfo(host, None)}
    except OSError as error:
        raise StartupError(f"cannot resolve this worker's address {host}: {error.strerror}") from None
    interfaces = psutil.net_if_addrs()
    # UCX needs tcp beside RDMA. Behind NAT no interface has our address, and any may be the way out.
    tcp = [name for name, addresses in interfaces.items() if any(each.address in ours for each in addresses)]
    return ",".join(filter(None, [choose_rdma_port(named, gpu_bus_id), *(tcp or interfaces)]))
