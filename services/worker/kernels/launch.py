"""Lets a kernel start while the one before it ends (programmatic dependent launch).

A decode step is hundreds of short kernels. Started early, each hides its launch and fetches its
first weights behind the tail of the last.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_PREFETCH = tl.constexpr("""{
    .reg .pred wanted; .reg .u32 row; .reg .u64 at;
    mov.u32 row, %tid.x; setp.lt.s32 wanted, row, $2; mad.wide.u32 at, row, $3, $1; mov.u32 $0, 0;
    @wanted cp.async.bulk.prefetch.L2.global [at], $4;
}""")


@cache
def is_hopper(device: torch.device) -> bool:
    """Whether this is the kind of card that tile sizes were tuned on. Others get modest ones."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def early_start(device: torch.device) -> dict[str, bool]:
    """Launch arguments for a kernel that calls `await_inputs`."""
    return {"EARLY": is_hopper(device), "launch_pdl": is_hopper(device)}


def prefetched_bytes(weight: torch.Tensor, wanted: int) -> int:
    """How much of each row `prefetch` may take."""
    row = weight.shape[1] * weight.itemsize
    return min(wanted, row) if is_hopper(weight.device) and not (row % 16 or weight.data_ptr() % 16) else 0


@triton.jit
def await_inputs(EARLY: tl.constexpr, RELEASE: tl.constexpr = True) -> None:
    """Every program must call this. Before it, write nothing, and read only weights and the `Batch`."""
    if EARLY:
        if RELEASE:
            gdc_launch_dependents()
        gdc_wait()


@triton.jit
def release_next(EARLY: tl.constexpr) -> None:
    """Let the next kernel start, where `await_inputs` has not."""
    if EARLY:
        gdc_launch_dependents()


@triton.jit
def prefetch(first: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, BYTES: tl.constexpr) -> None:
    """Ask for the first BYTES of these rows of WIDTH values to be brought to L2. A thread takes a row."""
    if BYTES > 0:
        stride = tl.full([], WIDTH * first.dtype.element_ty.primitive_bitwidth // 8, tl.int32)
        arguments = [first.to(tl.int64), rows.to(tl.int32), stride, tl.full([], BYTES, tl.int32)]
        tl.inline_asm_elementwise(_PREFETCH, "=r,l,r,r,r", arguments, tl.int32, False, 1)
