"""Launches prefill.cu, decode.cu and quick_decode.cu, the attention for Hopper GPUs and the usual head sizes."""

from functools import cache

import torch
from torch import Tensor

from .. import invariance, partition
from ..launch import is_hopper, multiprocessors
from ..operands import Batch
from ..splits import Partials, padded_rows
from ..tiles import TILE_TOKENS
from .attention_variant import PARTS, Variant
from .limits import takes_attention
from .nvrtc import TYPES, CudaKernel, addresses, aligned, arguments_type

Pointers = tuple[int, int, int]  # of the queries, of the first keys in page 0, and of the output
_Arguments = arguments_type(10, 3)  # of each kernel


def suits(queries: Tensor, pool: Tensor) -> bool:
    _, kv_heads, _, _, page_size, dim = pool.shape
    sizes = takes_attention(dim, queries.shape[1] // kv_heads, page_size, pool.dtype)
    return is_hopper(pool.device) and queries.dtype in TYPES and sizes and aligned(queries, pool)


def attend(
    queries: Tensor, pool: Tensor, layer: int, batch: Batch, scale: float, window: int, sinks: Tensor | None
) -> Tensor:
    """As in attention_ref.py, but `scale` is for a softmax in base 2.

    Prefill is bound by compute and decode by memory, so they run side by side: decode takes the multiprocessors
    that prefill leaves.
    """
    (tokens, heads, dim), device, table = queries.shape, pool.device, batch.page_table
    slices, rows, has_tiles = -(-dim // 256), len(batch.lengths), len(batch.metadata.tiles) > 0
    variant = Variant(
        queries.dtype, pool.itemsize == 1, slices * heads, slices * heads // pool.shape[1], dim, dim // slices,
        window, pool.shape[4], queries.stride(0), queries.stride(1), pool.stride(0), pool.stride(1), heads * dim,
        sinks is not None, slices, invariance.enabled(),
    )  # fmt: skip
    out, quick = queries.new_empty(tokens, heads * dim), not variant.folds and slices == 1
    pointers = queries.data_ptr(), pool.data_ptr() + layer * pool.stride(2) * pool.itemsize, out.data_ptr()
    # All that either kernel uses is allocated first, and held to the end, or they could be given the same memory.
    parts = empty_parts(variant, device) if has_tiles else None
    if quick:
        operands = batch.slots, table, *Partials.empty(batch.lengths, heads, dim, variant.splitting)
    else:
        shape = (
            rows * variant.most_segments(table.shape[1] * variant.page),
            variant.heads,
            variant.value_dim + 4,
        )
        operands = batch.positions, batch.slots, table, out.new_empty(shape, dtype=torch.float32)
    decode = _decode(variant, padded_rows(batch.lengths), quick, device) if rows else None
    if parts is not None:
        prefill(variant, pointers, batch, parts, scale, sinks)
    if decode:
        counters = _counters(
            "decode", 1 + padded_rows(batch.lengths) * heads, device, partition.current.get()
        )
        others = addresses(batch.lengths, *operands, counters, sinks)
        decode.launch(
            multiprocessors(device) * (variant.resident if quick else 1),
            _Arguments(*pointers, *others, rows, table.shape[1], has_tiles, scale),
        )
    return out


def empty_parts(variant: Variant, device: torch.device) -> Tensor:
    slots = variant.parts + variant.folds * multiprocessors(device)
    return torch.empty(slots, TILE_TOKENS, variant.value_dim + 8, dtype=torch.float32, device=device)


def prefill(
    variant: Variant,
    pointers: Pointers,
    batch: Batch,
    parts: Tensor,
    scale: float,
    sinks: Tensor | None = None,
) -> None:
    kernel, tiles, table = _prefill(variant, parts.device), batch.metadata.tiles, batch.page_table
    counters = _counters("prefill", 8 * PARTS, parts.device, partition.current.get())
    others = addresses(tiles, batch.positions, batch.slots, table, parts, counters, sinks)
    arguments = _Arguments(*pointers, *others, len(tiles), table.shape[1], False, scale)
    kernel.launch(multiprocessors(parts.device), arguments)


@cache
def _counters(kernel: str, count: int, device: torch.device, within: partition.Partition | None) -> Tensor:
    """A kernel leaves them at zero. Its launches share them, so those that can overlap need their own."""
    return torch.zeros(count, dtype=torch.int32, device=device)


@cache
def _prefill(variant: Variant, device: torch.device) -> CudaKernel:
    return CudaKernel(variant.prefill())


@cache
def _decode(variant: Variant, rows: int, quick: bool, device: torch.device) -> CudaKernel:
    return CudaKernel(variant.quick_decode(rows) if quick else variant.decode(rows))
