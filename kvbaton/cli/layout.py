"""Works out the processes of `kvbaton serve`: their ports, devices and shares of memory."""

import dataclasses
import logging
import os
import re
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import CommonSettings, EngineSettings, ServeSettings

from ..errors import StartupError
from .service import SERVICES, S

log = logging.getLogger(__name__)
LOOPBACK = "127.0.0.1"
# Relative KV pool sizes on a shared GPU. A prefill worker holds a prompt only until its handoff.
POOL_WEIGHTS = {"prefill": 1, "decode": 4, "unified": 4}


class Member(NamedTuple):
    """One process that `serve` or `pair` starts."""

    name: str
    service: str
    settings: CommonSettings


def with_default_roles(settings: ServeSettings, generates: bool, gpus: list[int]) -> ServeSettings:
    """One unified worker is the default on a single GPU, and for a model that has nothing to decode.

    Two processes would take turns on that GPU, each with its own copy of the weights.
    """
    unset = (settings.prefill, settings.decode, settings.unified) == (None, None, 0)
    device = settings.device.strip().lower()
    one_gpu = (len(gpus) == 1 and device in ("auto", "cuda")) or bool(_gpus_of(device, 1))
    sized = any(ParallelSizes.of(settings, role).ranks > 1 for role in ("prefill", "decode"))
    unified = unset and (not generates or (one_gpu and not sized))
    return dataclasses.replace(settings, unified=1) if unified else settings


def worker_roles(settings: ServeSettings) -> list[str]:
    default = 0 if settings.unified and settings.prefill is None and settings.decode is None else 1
    prefill = default if settings.prefill is None else settings.prefill
    decode = default if settings.decode is None else settings.decode
    roles = ["prefill"] * prefill + ["decode"] * decode + ["unified"] * settings.unified
    if not roles:
        raise StartupError("--prefill, --decode and --unified are all 0, so nothing could serve")
    for role in POOL_WEIGHTS.keys() - roles:
        for name, size in ParallelSizes.of(settings, role)._asdict().items():
            if size > 1:
                raise StartupError(f"--{role}-{name} is {size}, and there is no {role} worker")
    if settings.deterministic and len({ParallelSizes.of(settings, role).tp for role in roles}) > 1:
        raise StartupError(
            "--deterministic needs one tensor-parallel size for all workers, since each rounds its own way"
        )
    return roles


def free_gpu_memory() -> list[int]:
    """Free MiB of each GPU that torch will see, in its order. Importing torch to ask would take seconds."""
    import pynvml

    if version("torch").endswith("+cpu"):
        return []
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [
            (str(index), pynvml.nvmlDeviceGetUUID(each), pynvml.nvmlDeviceGetMemoryInfo(each).free >> 20)
            for index, each in enumerate(handles)
        ]
        pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        if error.value not in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            log.warning("NVML cannot list the GPUs (%s), so workers are not spread over them", error)
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [free for _, _, free in gpus]
    names = [name.strip() for name in visible.split(",") if name.strip()]
    return [free for name in names for index, uuid, free in gpus if name == index or uuid.startswith(name)]


def share_devices(settings: EngineSettings, roles: list[str], gpus: list[int]) -> list[dict[str, Any]]:
    """The settings that put each worker on devices, round robin, and divide those between their workers."""
    wanted, sizes = settings.device.strip().lower(), [ParallelSizes.of(settings, role) for role in roles]
    devices = [wanted] * len(roles)
    if gpus and wanted in ("auto", "cuda"):
        devices = [f"cuda:{first}" for first in _first_gpus([each.ranks for each in sizes], len(gpus))]
    assigned = [_gpus_of(device, each.ranks) for device, each in zip(devices, sizes, strict=True)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    shares, prefills = [], {at for at, role in enumerate(roles) if role == "prefill"}
    for role, device, own, own_gpus in zip(roles, devices, sizes, assigned, strict=True):
        together = [at for at, other in enumerate(assigned) if not own_gpus or set(own_gpus) & set(other)]
        if own_gpus and not settings.kv_tokens and any(sizes[at] != own for at in together):
            raise StartupError(
                f"workers of different sizes would share a GPU, of {len(gpus)} in all; "
                "give --kv-tokens, because neither can tell what the other needs"
            )
        threads = settings.threads or max(1, cores * own.ranks // sum(each.ranks for each in sizes))
        # A decode worker can borrow cores only if all others are prefill workers, whose idle time it watches.
        borrows = role == "decode" and len(prefills) == len(roles) - 1 and not (own_gpus or settings.threads)
        spare = cores - threads if borrows and own.ranks == 1 else 0
        known = own_gpus and own_gpus.stop <= len(gpus)
        shares.append(
            {
                **own._asdict(),
                "device": device,
                "device_workers": len(together),
                "beside_prefill": bool(
                    own_gpus and role == "decode" and prefills and prefills <= {*together}
                ),
                "pool_share": POOL_WEIGHTS[role] / sum(POOL_WEIGHTS[roles[at]] for at in together),
                "device_memory_mib": min(gpus[index] for index in own_gpus) if known else None,
                "threads": threads + spare,
                "spare_threads": spare,
            }
        )
    return shares


def _first_gpus(ranks: list[int], count: int) -> Iterator[int]:
    """A worker's ranks take neighbouring GPUs."""
    first = 0
    for needed in ranks:
        if needed > count:
            raise StartupError(f"a worker of {needed} ranks needs a GPU for each, and there are {count}")
        first = first if first + needed <= count else 0
        yield first
        first += needed


def _gpus_of(device: str, ranks: int) -> range:
    match = re.fullmatch(r"cuda:(\d+)", device)
    return range(int(match[1]), int(match[1]) + ranks) if match else range(0)


def inherit(kind: type[S], settings: CommonSettings, **own: Any) -> S:
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{key: value for key, value in dataclasses.asdict(settings).items() if key in names} | own)


def lay_out(
    settings: ServeSettings,
    reserve: Callable[[str, int], int],
    gpus: list[int],
    catalog_records: str | None = None,
) -> list[Member]:
    """`reserve(host, port)` holds a port, any if 0, and returns it. A restarted service gets the same one."""
    roles = worker_roles(settings)
    members: list[Member] = []

    def add(name: str, service: str, **own: Any) -> str:
        if service != "tokenizer":
            own |= {"host": LOOPBACK, "port": reserve(LOOPBACK, 0)}
        if settings.metrics_port:
            own["metrics_port"] = reserve(
                own.get("host", settings.host), settings.metrics_port + len(members)
            )
        members.append(Member(name, service, inherit(SERVICES[service], settings, **own)))
        return f"{LOOPBACK}:{own.get('port')}"

    stores = ",".join(
        add(f"kvstore-{index}", "kvstore", catalog_records=catalog_records)
        for index in range(settings.kvstores)
    )
    shares = share_devices(settings, roles, gpus)
    # Workers that take turns on a GPU have pools sized for their roles, and gain nothing from other roles.
    shared = any(each["device_memory_mib"] and each["device_workers"] > 1 for each in shares)
    adaptive = settings.adaptive_roles and not shared
    schedulers = ",".join(
        add(f"scheduler-{index}", "scheduler", kvstore=stores, adaptive_roles=adaptive)
        for index in range(settings.schedulers)
    )
    for index, (role, share) in enumerate(zip(roles, shares, strict=True)):
        name = f"{role}-{roles[:index].count(role)}"
        add(name, "worker", id=name, role=role, kvstore=stores, **share)
    add("tokenizer", "tokenizer", scheduler=schedulers, min_workers=len(roles))
    return members
