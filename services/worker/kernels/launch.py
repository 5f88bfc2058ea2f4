"""Lets a kernel start while the one before it ends (programmatic dependent launch).

A decode step is hundreds of short kernels. Started early, each hides its launch and fetches its
first weights while the previous kernel finishes.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from . import partition


@cache
def is_hopper(device: torch.device) -> bool:
    """Whether this is the kind of GPU that the kernel configs were tuned on. Others get fallback configs."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def multiprocessors(device: torch.device) -> int:
    """Those that a kernel launched now can use."""
    within = partition.current.get()
    return within.multiprocessors if within else _all_multiprocessors(device)


@cache
def _all_multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def early_start(device: torch.device) -> dict[str, bool]:
    """Launch arguments for a kernel that calls `await_inputs`."""
    return {"EARLY": is_hopper(device), "launch_pdl": is_hopper(device)}


@triton.jit
def await_inputs(EARLY: tl.constexpr) -> None:
    """Every program must call this. Before it, write nothing, and read only weights and the `Batch`."""
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
