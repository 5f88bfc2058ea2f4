"""What a worker's nodes must have in common, and the flags that cannot work across nodes."""

import platform
from importlib.metadata import version
from pathlib import Path

from kvbaton.checkpoint.checkpoint import Checkpoint, digest
from kvbaton.checkpoint.draft import speculation_method
from kvbaton.config.addresses import is_loopback
from kvbaton.config.flags import options_of
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import CommonSettings, WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.server import Mesh

from ...model_loader.digest import sampled_digest

# A node's own addresses, secrets, paths and hardware. Any other setting must be the same on all.
_OWN = {each.name for each in options_of(CommonSettings)} - {"peer_timeout"} | {
    *("port", "advertise_host", "id", "kvstore", "node_rank", "master_addr", "master_port"),
    *("model", "revision", "device", "device_memory_mib", "threads", "rdma_device"),
}


def check_nodes(settings: WorkerSettings) -> None:
    nodes, ranks = settings.nnodes, ParallelSizes.of(settings).ranks
    if settings.node_rank >= nodes:
        raise StartupError(f"--node-rank {settings.node_rank} must be below --nnodes, which is {nodes}")
    if nodes == 1:
        return
    if ranks % nodes:
        raise StartupError(f"--tp x --pp x --dp is {ranks}, which --nnodes {nodes} does not divide")
    if not (leader := settings.master_addr):
        raise StartupError(f"--nnodes {nodes} needs --master-addr, the host name or address of node 0")
    if leader.count(":") == 1 or any(each in leader for each in "/[] "):
        raise StartupError(f"--master-addr must be a host name or address alone, not {leader!r}")
    if not Mesh(settings).metadata:
        raise StartupError(f"--nnodes {nodes} needs --mesh-token, even on loopback")
    if is_loopback(settings.host) and not is_loopback(leader):
        raise StartupError(f"other nodes cannot reach --host {settings.host}; give 0.0.0.0, :: or an address")
    for flag, value in (("--disk-cache", settings.disk_cache), ("--shared-cache", settings.shared_cache)):
        if value:
            raise StartupError(
                f"{flag} cannot go with --nnodes {nodes}: the leader fills it from its ranks' host memory"
            )


def describe_node(settings: WorkerSettings, checkpoint: Checkpoint) -> dict[str, str]:
    """It is quick, so it has only a sample of the weights. Their digests are compared after the load."""
    sources = sorted(Path(__file__).parents[2].rglob("*.py"))
    facts = {f"the version of {name}": version(name) for name in ("kvbaton", "torch", "transformers")}
    facts["the version of Python"] = ".".join(platform.python_version_tuple()[:2])
    facts["the digest of the worker's code"] = digest(b"".join(map(Path.read_bytes, sources)))
    for each in options_of(WorkerSettings):
        if each.name not in _OWN:
            facts[each.flag] = str(getattr(settings, each.name))
    facts["--speculate"] = speculation_method(settings) or "None"
    for name, part in (("model", checkpoint), ("draft", checkpoint.draft)):
        if part:
            identity = {key: value for key, value in part.identity().items() if key != "commit"}
            if not settings.random_weights:
                identity["weights"] = sampled_digest(part.weight_files())
            facts |= {f"the digest of the {name}'s {key}": value for key, value in identity.items()}
    return facts


def check_same(leaders: dict[str, str], node: int, theirs: dict[str, str]) -> None:
    if names := [name for name in leaders | theirs if leaders.get(name) != theirs.get(name)]:
        found = (
            f"{name} is {theirs.get(name)} there and {leaders.get(name)} on node 0" for name in names[:8]
        )
        raise StartupError(f"node {node} differs from the leader: {'; '.join(found)}")
