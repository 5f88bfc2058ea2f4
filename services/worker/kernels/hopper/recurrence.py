"""Launches recurrence.cu, which carries the states of Mamba2 and gated delta nets through chunks on Hopper GPUs."""

from functools import cache

import torch
from torch import Tensor

from ..launch import is_hopper, multiprocessors
from ..operands import Batch, StateRows
from ..recurrent_operands import Recurrence, Sizes
from .nvrtc import SHARED_BYTES, TYPES, CudaKernel, KernelSpec, arguments_type

_ROWS = 64  # of a head's matrix, in a block of threads
_Arguments = arguments_type(pointers=12, integers=4)


def suits(mixed: Tensor, sizes: Sizes) -> bool:
    return (
        is_hopper(mixed.device)
        and mixed.dtype in TYPES
        and sizes.key_dim == 128
        and sizes.value_dim % _ROWS == 0
    )


def across_chunks(
    mixed: Tensor,
    within: tuple[Tensor, Tensor | None, Tensor],
    layer: Recurrence,
    matrices: StateRows,
    batch: Batch,
    out: Tensor,
) -> None:
    """`within` has the `reads`, `solved` and `decays` of recurrent_chunks.py, for chunks of 64."""
    pool, table, slices = matrices.pool, matrices.table, layer.sizes.values // _ROWS
    rows = batch.row_firsts, batch.row_chunks, batch.row_slots, batch.row_starts
    tensors = mixed, *within, layer.skip, out, *rows, table, pool
    pointers = (None if each is None else each.data_ptr() for each in tensors)
    kernel = _kernel(mixed.device, mixed.dtype, layer.sizes, pool.stride(0), pool.shape[1])
    side_by_side = max(1, multiprocessors(mixed.device) // slices)
    kernel.launch(
        slices * side_by_side,
        _Arguments(*pointers, len(mixed), len(batch.last), table.stride(0), matrices.first),
    )


def recurrence_spec(dtype: torch.dtype, sizes: Sizes, page_stride: int, page_rows: int) -> KernelSpec:
    macros = {
        "OPERAND": TYPES[dtype],
        "DELTA": int(sizes.delta),
        "HEADS": sizes.heads,
        "GROUPS": sizes.groups,
        "VALUE_DIM": sizes.value_dim,
        "CHANNELS": sizes.channels,
        **dict(zip(("QUERIES_AT", "KEYS_AT", "VALUES_AT"), sizes.starts, strict=True)),
        "PAGE_STRIDE": page_stride,
        "PAGE_ROWS": page_rows,
        "SHARED_BYTES": SHARED_BYTES,
    }
    return KernelSpec("recurrence", macros, threads=256, shared_bytes=SHARED_BYTES)


@cache
def _kernel(
    device: torch.device, dtype: torch.dtype, sizes: Sizes, page_stride: int, page_rows: int
) -> CudaKernel:
    return CudaKernel(recurrence_spec(dtype, sizes, page_stride, page_rows))
