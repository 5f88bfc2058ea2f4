"""Chooses the network devices that UCX may use."""

import logging
import os
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

from kvbaton.config.addresses import is_loopback
from kvbaton.errors import StartupError

log = logging.getLogger(__name__)
ROOT = Path("/")
# NIXL's wheel has its own copy of libibverbs. Only libmlx5, which it bundles, and the system's libefa, which its
# UCX links to, register with that copy. The provider of any other card registers with the system's.
_DRIVERS = ("mlx5_core", "efa")
EFA_NOTICE = (
    "UCX drives EFA by its srd transport, which needs the system's libefa.so.1 and is unverified. NIXL advises its "
    "libfabric back end there, which kvbaton does not use, because NIXL's wheel comes without libfabric"
)


class Port(NamedTuple):
    """A port of an RDMA card."""

    name: str  # as UCX has it: `mlx5_0:1`
    device: Path  # its place in the PCI tree
    driver: str
    link_layer: str
    gbits: float
    active: bool
    granted: bool

    @property
    def obstacle(self) -> str | None:
        """Why UCX cannot use it."""
        if not self.granted:
            return "this process may not open it"
        if self.driver not in _DRIVERS:
            return f"NIXL's UCX drives only mlx5 and EFA cards, not {self.driver or 'this kind'}"
        return None if self.active else "its link is not active"


def rdma_ports(root: Path = ROOT) -> list[Port]:
    """All of the machine's, in PCI order. A container sees them all in sysfs, and has device files for its own."""
    ports = []
    for folder in root.glob("sys/class/infiniband/*/ports/*"):
        device = (folder.parents[1] / "device").resolve()
        files = [root / "dev/infiniband" / verbs.name for verbs in device.glob("infiniband_verbs/uverbs*")]
        driver = device / "driver"
        port = Port(
            name=f"{folder.parents[1].name}:{folder.name}",
            device=device,
            driver=driver.resolve().name.partition(".")[0] if driver.exists() else "",
            link_layer=_read(folder / "link_layer"),
            gbits=float(_read(folder / "rate").partition(" ")[0] or 0),
            active=_read(folder / "state").endswith(": ACTIVE"),
            granted=any(os.access(file, os.R_OK | os.W_OK) for file in files),
        )
        ports.append(port)
    return sorted(ports, key=lambda port: (port.device, port.name))


def _read(attribute: Path) -> str:
    try:
        return attribute.read_text().strip()
    except OSError:  # the rate of a port that is down, for one
        return ""


def choose_rdma_ports(named: str | None, gpu_bus_id: str | None, root: Path = ROOT) -> list[Port]:
    """The named port, or else this GPU's share of the usable ones. A worker on the CPU takes the fastest."""
    ports = rdma_ports(root)
    usable = [port for port in ports if not port.obstacle]
    if named:
        for port in usable + ports:
            if named in (port.name, port.name.partition(":")[0]):
                if port.obstacle:
                    raise StartupError(f"--rdma-device {named} cannot be used: {port.obstacle}")
                return [port]
        names = ", ".join(port.name for port in usable) or "none"
        raise StartupError(f"--rdma-device {named} is not in this machine; usable: {names}")
    if not usable:
        return []
    if gpu_bus_id is None:
        return [max(usable, key=_quality)]
    devices = root / "sys/bus/pci/devices"
    ours = (devices / gpu_bus_id.lower()).resolve()
    gpus = {
        each.resolve()
        for each in devices.glob("*")
        if _read(each / "vendor") == "0x10de" and _read(each / "class").startswith("0x03")
    }
    return _deal(usable, gpus | {ours})[ours]


def _deal(ports: list[Port], gpus: set[Path]) -> dict[Path, list[Port]]:
    """Give each GPU the least used of its nearest ports, and then hand out those of them that would idle.

    It goes by all GPUs of the machine, also those of other pods, so that processes agree without talking.
    """
    nearest = {gpu: _nearest(gpu, ports) for gpu in sorted(gpus)}
    dealt: dict[Path, list[Port]] = {}

    def users(port: Port) -> int:
        return sum(port in each for each in dealt.values())

    for gpu in sorted(nearest, key=lambda gpu: len(nearest[gpu])):
        dealt[gpu] = [min(nearest[gpu], key=users)]
    for port in ports:
        if not users(port) and (near := [gpu for gpu in nearest if port in nearest[gpu]]):
            dealt[min(near, key=lambda gpu: len(dealt[gpu]))].append(port)
    return dealt


def _nearest(gpu: Path, ports: list[Port]) -> list[Port]:
    """By shared PCI bridges, then by NUMA node, then by quality."""

    def nearness(port: Port) -> tuple[float, ...]:
        bridges = len(Path(os.path.commonpath([gpu, port.device])).parts)
        return bridges, _read(gpu / "numa_node") == _read(port.device / "numa_node"), *_quality(port)

    ranked = {port: nearness(port) for port in ports}
    return [port for port in ports if ranked[port] == max(ranked.values())]


def _quality(port: Port) -> tuple[float, bool]:
    """Ports that differ in these are seldom on one fabric."""
    return port.gbits, port.link_layer == "InfiniBand"


def net_devices(host: str, named: str | None, gpu_bus_id: str | None, root: Path = ROOT) -> str:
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
    chosen = choose_rdma_ports(named, gpu_bus_id, root)
    if any(port.driver == "efa" for port in chosen):
        log.warning("%s; `kvbaton doctor` measures what you get", EFA_NOTICE)
    if not chosen and (unusable := [f"{port.name}: {port.obstacle}" for port in rdma_ports(root)]):
        log.warning("pages from other machines will move by tcp, not RDMA (%s)", "; ".join(unusable))
    interfaces = psutil.net_if_addrs()
    # UCX needs tcp beside RDMA. Behind NAT no interface has our address, and any may be the way out.
    tcp = [name for name, addresses in interfaces.items() if any(each.address in ours for each in addresses)]
    return ",".join([*(port.name for port in chosen), *(tcp or interfaces)])
