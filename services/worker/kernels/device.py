"""Turns the settings into a device and a dtype, and moves small arrays to that device."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from kvbaton.config.parallel import ranks_per_node
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError


def open_device(settings: WorkerSettings) -> torch.device:
    """Choose the device, and set up torch in the calling thread for it."""
    name = _device_name(settings)
    if settings.threads:
        torch.set_num_threads(settings.threads)
    if settings.spare_threads >= torch.get_num_threads():
        raise StartupError(f"--spare-threads would leave none of the {torch.get_num_threads()} of --threads")
    if name == "cpu":
        return torch.device("cpu")
    index, count = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= count or not torch.cuda.is_available():
        raise StartupError(f"--device {name} is not available: torch {torch.__version__} sees {count} GPUs")
    if any("expandable" in os.environ.get(f"PYTORCH_{part}ALLOC_CONF", "") for part in ("", "CUDA_")):
        # CUDA IPC cannot share expandable segments, and UCX would fall back to tcp without a word.
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def reserve_cores() -> None:
    """Leave torch's parallel work to the calling thread. Threads that first use torch later get one core.

    Each would start an OpenMP team of its own. With more members than cores, all teams sleep between
    operations where they would spin, and every matmul of a step then waits for a wake-up.
    """
    torch.get_num_threads()  # which fixes this thread's count
    with ThreadPoolExecutor(1) as other:
        other.submit(torch.set_num_threads, 1).result()


def use_threads(count: int) -> None:
    if count != torch.get_num_threads():
        torch.set_num_threads(count)
        reserve_cores()


def device_of_rank(settings: WorkerSettings, local_rank: int) -> str:
    if (name := _device_name(settings)) == "cpu":
        return name
    first, ranks, count = (
        int(name.partition(":")[2] or 0),
        ranks_per_node(settings),
        torch.cuda.device_count(),
    )
    if first + ranks > count:
        raise StartupError(
            f"{ranks} ranks need a GPU each, from cuda:{first} on, and torch sees {count} GPUs"
        )
    return f"cuda:{first + local_rank}"


def describe_device(name: str) -> str:
    if name == "cpu":
        return "a CPU"
    return "a GPU of compute capability {}.{}".format(*torch.cuda.get_device_capability(name))


def _device_name(settings: WorkerSettings) -> str:
    if settings.device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:\d+)?", settings.device):
        raise StartupError(f"--device must be auto, cpu, cuda or cuda:N, not {settings.device!r}")
    return settings.device


def choose_dtype(settings: WorkerSettings, stored: torch.dtype | None, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return getattr(torch, settings.dtype)
    if device.type == "cpu":
        return torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """`array` as a source that `device` can copy from without a wait.

    Torch keeps a pinned block out of reuse until the copies queued from it have run.
    """
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    return staged(array, device).to(device, non_blocking=True)
