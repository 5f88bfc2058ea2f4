"""Launches the kernels of Mamba2 and gated delta nets for Hopper GPUs.

within_chunks.cu and across_chunks.cu are for prefill. With batch invariance, token_by_token.cu takes all rows.
"""

import math
from functools import cache

import torch
from torch import Tensor

from ..launch import is_hopper, multiprocessors
from ..operands import Batch, StateRows
from ..recurrent_common import logged_rows
from ..recurrent_operands import Recurrence, Sizes
from .limits import takes_recurrence
from .nvrtc import SHARED_BYTES, TYPES, CudaKernel, KernelSpec, addresses, arguments_type

_ROWS = 64  # of a head's matrix, in a block of across_chunks.cu
_TOKEN_ROWS, _STAGED_BYTES = 32, 39 << 10  # of a block of token_by_token.cu
_WithinArguments, _AcrossArguments = arguments_type(10, 2), arguments_type(12, 4)
_TokenArguments = arguments_type(18, 5)


def suits(mixed: Tensor, sizes: Sizes) -> bool:
    return is_hopper(mixed.device) and mixed.dtype in TYPES and takes_recurrence(sizes)


def recur_by_token(
    mixed: Tensor, projected: Tensor, layer: Recurrence, matrices: StateRows, batch: Batch, out: Tensor
) -> None:
    sizes, pool, table, units = layer.sizes, matrices.pool, matrices.table, multiprocessors(mixed.device)
    *_, kernel = _kernels(mixed.device, mixed.dtype, sizes, pool.stride(0), pool.shape[1])
    weights = layer.columns.steps, layer.columns.rates, layer.log_decay, layer.step_bias, layer.skip
    log = layer.log[1:] if layer.log else [None] * 3
    rows = batch.row_firsts, batch.row_chunks, batch.row_slots, batch.row_starts
    pointers = addresses(mixed, projected, *weights, out, *log, pool, *rows, table)
    numbers = logged_rows(layer.log, batch), projected.stride(0), table.stride(0), matrices.first
    slices = sizes.values // _TOKEN_ROWS
    if decodes := len(batch.lengths):
        arguments = _TokenArguments(*pointers, batch.lengths.data_ptr(), decodes, *numbers)
        kernel.launch(slices * decodes, arguments, shared_bytes=_STAGED_BYTES)
    if batch.has_prefill:
        # A block is bound by arithmetic. It asks for so much memory that the GPU must spread the blocks evenly.
        spread = max(_STAGED_BYTES, SHARED_BYTES // -(-slices // units) - 1024)
        arguments = _TokenArguments(*pointers, None, len(batch.last), *numbers)
        kernel.launch(slices * max(1, units // slices), arguments, shared_bytes=spread)


def recur_chunks(
    mixed: Tensor,
    projected: Tensor,
    between: tuple[Tensor, Tensor | None, Tensor],
    layer: Recurrence,
    matrices: StateRows,
    batch: Batch,
    out: Tensor,
) -> None:
    """`between` is the empty `reads`, `solved` and `decays` of recurrent_chunks.py, for chunks of 64."""
    sizes, tiles, pool, table = layer.sizes, batch.metadata.tiles, matrices.pool, matrices.table
    within, across, _ = _kernels(mixed.device, mixed.dtype, sizes, pool.stride(0), pool.shape[1])
    weights = layer.columns.steps, layer.columns.rates, layer.log_decay, layer.step_bias
    within.launch(
        2 * len(tiles) * sizes.heads // _own_heads(sizes),
        _WithinArguments(
            *addresses(mixed, projected, tiles, *weights, *between), len(mixed), projected.stride(0)
        ),
    )
    rows = batch.row_firsts, batch.row_chunks, batch.row_slots, batch.row_starts
    slices = sizes.values // _ROWS
    pointers = addresses(mixed, *between, layer.skip, out, *rows, table, pool)
    across.launch(
        slices * max(1, multiprocessors(mixed.device) // slices),
        _AcrossArguments(*pointers, len(mixed), len(batch.last), table.stride(0), matrices.first),
    )


def recurrence_specs(dtype: torch.dtype, sizes: Sizes, page_stride: int, page_rows: int) -> list[KernelSpec]:
    macros = {
        "OPERAND": TYPES[dtype],
        "DELTA": int(sizes.delta),
        "HEADS": sizes.heads,
        "OWN_HEADS": _own_heads(sizes),
        "GROUPS": sizes.groups,
        "VALUE_DIM": sizes.value_dim,
        "CHANNELS": sizes.channels,
        **dict(zip(("QUERIES_AT", "KEYS_AT", "VALUES_AT"), sizes.starts, strict=True)),
        "PAGE_STRIDE": page_stride,
        "PAGE_ROWS": page_rows,
        "SHARED_BYTES": SHARED_BYTES,
        "STAGED_BYTES": _STAGED_BYTES,
    }
    return [
        KernelSpec("within_chunks", macros, threads=128, shared_bytes=44 << 10),
        KernelSpec("across_chunks", macros, threads=256, shared_bytes=SHARED_BYTES),
        KernelSpec("token_by_token", macros, threads=128, shared_bytes=SHARED_BYTES),
    ]


def _own_heads(sizes: Sizes) -> int:
    """Of a block of within_chunks.cu."""
    return math.gcd(sizes.heads // sizes.groups, 2 if sizes.delta else 8)


@cache
def _kernels(device: torch.device, dtype: torch.dtype, sizes: Sizes, *page: int) -> list[CudaKernel]:
    return list(map(CudaKernel, recurrence_specs(dtype, sizes, *page)))
