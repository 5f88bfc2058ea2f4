"""Decides how many pages the KV pool gets."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from kvbaton.config.parallel import ParallelSizes, ranks_per_node
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError

from .allocator import FIRST_PAGE, pages_for
from .spec import KVCacheSpec

GIB = 1 << 30
_HOST_POOL_LIMIT = 4 * GIB
_HOST_POOL_SHARE = 0.4
_SMALL_HOST_CACHE = 4 * GIB  # the default on a CPU, and where it serves only preemption
_HOST_CACHE_POOLS = 16  # by default it is at most so many times the pool
_FEW_REQUESTS = 4  # --kv-tokens also reserves Mamba state for this many
# Torch's allocator does not count the CUDA context, loaded kernels or graphs, and the driver cannot
# tell one worker's use from that of another which is starting on the same GPU.
UNCOUNTED_GPU_BYTES = GIB
# For each version of cgroups: its folder and its name in /proc/self/cgroup, then limit, usage and what is reclaimable.
_CGROUP_FILES = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


class HostMemory(NamedTuple):
    """In bytes, of the machine or under a limit."""

    total: int
    free: int


class HostBudget(NamedTuple):
    """The host cache of one rank."""

    nbytes: int = 0
    least_free: int = 0  # it stops growing when the machine or container has no more than this left


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return host_memory().free


def host_memory() -> HostMemory:
    machine = psutil.virtual_memory()
    limits = cgroup_limits(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup").read_text())
    return HostMemory(*map(min, zip((machine.total, machine.available), *limits, strict=True)))


def check_room(weight_bytes: int, held_as: str, device: torch.device, free: int) -> None:
    if weight_bytes > free:
        raise StartupError(
            f"the weights need {weight_bytes / GIB:.1f} GiB as {held_as}, and {device} has {free / GIB:.1f} GiB "
            "free; `kvbaton check` lists the layouts that fit"
        )


@contextmanager
def must_fit(device: torch.device, chunk_tokens: int, free: int) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(
            f"the weights, the pool and a step of {chunk_tokens} tokens do not fit in the "
            f"{free / GIB:.1f} GiB free on {device}; "
            "lower --kv-tokens, --memory-fraction, --chunk-tokens or --max-adapters"
        ) from None


def cgroup_limits(root: Path, membership: str) -> list[HostMemory]:
    """Of the process's groups and all above them. A container's is at the root, and a Slurm job's further down."""
    found, paths = [], dict(line.split(":", 2)[1:] for line in membership.splitlines())
    for controller, limit, usage, reclaimable in _CGROUP_FILES:
        own = Path(paths.get(controller, "/").lstrip("/"))
        for folder in (root / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # the other version, or a limit of "max"
                total = int((folder / limit).read_text())
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(counts.get(reclaimable, 0))
                found.append(HostMemory(total, total - used))
    return found


def pool_pages(
    settings: WorkerSettings,
    kv_spec: KVCacheSpec,
    context_length: int,
    page_bytes: int,
    device: torch.device,
    free_at_start: int,
    graph_bytes: int = 0,
) -> int:
    """On a GPU, call this once the largest step has run. `graph_bytes` is for CUDA graphs and image features."""
    if settings.kv_tokens:
        pages = asked_pages(settings, kv_spec, settings.kv_tokens)
        if (needed := pages * page_bytes) > (free := free_bytes(device)):
            raise StartupError(
                f"--kv-tokens {settings.kv_tokens} needs {needed / GIB:.1f} GiB, "
                f"and {device} has {free / GIB:.1f} GiB free"
            )
        return pages
    if device.type == "cuda":
        own = torch.cuda.max_memory_reserved(device) + graph_bytes + UNCOUNTED_GPU_BYTES
        return gpu_pool_pages(settings, page_bytes, free_at_start, own)
    return host_pool_pages(settings, kv_spec, context_length, page_bytes, free_bytes(device))


def host_budget(
    settings: WorkerSettings, gpus: int, pool_bytes: int, weight_bytes: int, memory: HostMemory
) -> HostBudget:
    """For one rank, whose pool and weights these are. `gpus` is 0 on a CPU, and else all that the process can see."""
    ranks, workers = ranks_per_node(settings), settings.device_workers
    free, everyone = memory.free, ParallelSizes.of(settings).ranks
    if settings.host_cache_gib is not None:
        if (asked := settings.host_cache_gib * GIB) > free * settings.nnodes:
            raise StartupError(
                f"--host-cache-gib {settings.host_cache_gib:g} is more than the "
                f"{free / GIB:.1f} GiB of host memory that is free"
                + f" on one of {settings.nnodes} nodes, times their number"
                * (settings.nnodes > 1)
            )
        return HostBudget(int(asked) // everyone, min(GIB, free // 16))
    # Sleep and weight updates keep the weights in host memory. The other half is for whatever else runs here.
    spare = max((free - weight_bytes * ranks * workers) // 2, free // 8) if gpus else free // 4
    # Workers that are started apart cannot count each other, so together they leave a quarter of all memory.
    least_free = min(memory.total // 4, free - min(_SMALL_HOST_CACHE, free // 4))
    spare = min(spare, free - least_free)
    own = min(spare // (workers * max(gpus, ranks)), _HOST_CACHE_POOLS * pool_bytes)
    if not (gpus and settings.prefix_cache):
        own = min(own, _SMALL_HOST_CACHE // ranks)
    return HostBudget(max(own, int((settings.swap_gib or 0) * GIB) // everyone), min(least_free, free // 2))


def asked_pages(settings: WorkerSettings, kv_spec: KVCacheSpec, kv_tokens: int) -> int:
    return _pages_to_hold(kv_spec, kv_tokens, min(settings.max_running, _FEW_REQUESTS))


def host_pool_pages(
    settings: WorkerSettings, kv_spec: KVCacheSpec, context_length: int, page_bytes: int, free: int
) -> int:
    part = settings.pool_share / ranks_per_node(settings)
    share = part * _HOST_POOL_SHARE * free
    one_sequence = kv_spec.pages(context_length) * page_bytes
    budget = min(share, max(part * _HOST_POOL_LIMIT, one_sequence))
    if budget < page_bytes:
        raise StartupError("no memory is left for KV pages after the weights")
    return min(int(budget // page_bytes), settings.max_running * _pages_to_hold(kv_spec, context_length, 1))


def _pages_to_hold(kv_spec: KVCacheSpec, tokens: int, requests: int) -> int:
    """This many tokens in every attention layer, and for each request its state and a snapshot of that."""
    groups = kv_spec.full + kv_spec.window_groups
    return groups * pages_for(tokens, kv_spec.page_size) + 2 * requests * kv_spec.state_pages


def gpu_pool_pages(settings: WorkerSettings, page_bytes: int, free_at_start: int, own_bytes: int) -> int:
    free = settings.device_memory_mib << 20 if settings.device_memory_mib else free_at_start
    left = settings.memory_fraction * free - settings.device_workers * own_bytes
    pages = int(settings.pool_share * left // page_bytes) - FIRST_PAGE
    if pages < 1:
        raise StartupError(
            f"no GPU memory is left for KV pages: {settings.device_workers} x {own_bytes / GIB:.1f} GiB for "
            f"weights and steps, of the {settings.memory_fraction * free / GIB:.1f} GiB that workers may take. "
            "A model that takes images needs less with --language-model-only"
        )
    return pages
