"""Launches decode.cu and prefill.cu, the attention for Hopper GPUs and the usual head sizes."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .. import partition
from ..launch import is_hopper, multiprocessors
from ..operands import Batch
from ..splits import Partials, Splitting, padded_rows
from ..tiles import TILE_TOKENS
from .nvrtc import TYPES, CudaKernel, KernelSpec, aligned, arguments_type

SPLITTING = Splitting(512, 1, 64)  # decode.cu takes `few` to be 1
_BUFFER_BYTES = 224 << 10  # of the 227 KiB of shared memory that a block may have
_PARTS = 1024  # the most parts of tiles, counted once for each head, in a prefill that cuts contexts


class Variant(NamedTuple):
    """What the kernels are compiled for. Strides count values."""

    dtype: torch.dtype  # of the queries
    fp8: bool  # whether the pool is
    heads: int
    group: int  # query heads for each KV head
    dim: int  # of queries and keys
    value_dim: int  # which only prefill.cu allows to differ
    window: int
    page: int
    query_stride: int
    query_head_stride: int
    page_stride: int
    kv_head_stride: int
    out_stride: int
    sinks: bool = False
    slices: int = (
        1  # of a head's values in prefill.cu, each of `value_dim` and counted in `heads` and `group`
    )

    @property
    def resident(self) -> int:
        """The blocks of decode.cu whose registers fit a multiprocessor."""
        return 3 if self.dim <= 128 else 2

    def prefill(self) -> KernelSpec:
        # A head of 256 leaves registers for fewer scores, and one of 512 leaves shared memory for fewer keys.
        keys = (128 if self.value_dim <= 128 else 64) // self.slices
        query_bytes, key_bytes = 2 * self.dim * TILE_TOKENS, self.dim * (1 if self.fp8 else 2)
        stage_bytes = keys * (key_bytes + 2 * self.value_dim)
        stages = min(3, (_BUFFER_BYTES - query_bytes) // stage_bytes)
        shared_bytes = query_bytes + stages * stage_bytes + 16 * (1 + 2 * stages)
        macros = self._macros(keys=keys, stages=stages, partials=_PARTS)
        return KernelSpec("prefill", macros, threads=384, shared_bytes=shared_bytes)

    def decode(self, rows: int) -> KernelSpec:
        splitting = SPLITTING._replace(window=self.window)
        macros = self._macros(
            rows=rows,
            size=splitting.size,
            most=splitting.most,
            capacity=splitting.capacity,
            resident=self.resident,
            converts_queries=self.fp8 and self.dtype is torch.bfloat16,
        )
        return KernelSpec(
            "decode", macros, threads=128, shared_bytes=16 * min(self.group, 8) * (self.dim + 2)
        )

    def _macros(self, **more: int) -> dict[str, object]:
        numbers = dict(zip(self._fields[1:], self[1:], strict=True)) | more
        return {name.upper(): int(value) for name, value in numbers.items()} | {
            "RESULT": TYPES[self.dtype],
            "OPERAND": "f16" if self.fp8 else TYPES[self.dtype],  # FP8 converts to it in one instruction
        }


_PrefillArguments, _DecodeArguments = arguments_type(10, 2), arguments_type(10, 3)


def suits(queries: Tensor, pool: Tensor, dims: tuple[int, ...] = (64, 128, 256)) -> bool:
    *_, page_size, dim = pool.shape
    sizes = dim in dims and dim * pool.itemsize >= 128 and page_size >= 16
    return is_hopper(pool.device) and queries.dtype in TYPES and sizes and aligned(queries, pool)


def attend(
    queries: Tensor, pool: Tensor, layer: int, batch: Batch, scale: float, window: int, sinks: Tensor | None
) -> Tensor:
    """As in attention_ref.py, but `scale` is for a softmax in base 2.

    Prefill is bound by compute and decode by memory, so they run side by side: decode takes the multiprocessors
    that prefill leaves.
    """
    (tokens, heads, dim), device, table = queries.shape, pool.device, batch.page_table
    variant = _variant(queries, pool, window, sinks)
    out, tiles, rows = queries.new_empty(tokens, heads * dim), batch.metadata.tiles, len(batch.lengths)
    shared = queries.data_ptr(), _first_keys(pool, layer), out.data_ptr()
    # All that either kernel uses is allocated first, and held to the end, or they could be given the same memory.
    parts = empty_parts(variant, device) if len(tiles) else None
    partials = Partials.empty(batch.lengths, heads, dim, SPLITTING._replace(window=window))
    decode = _decode(variant, padded_rows(batch.lengths), device) if rows else None
    of_sinks = 0 if sinks is None else sinks.data_ptr()
    if parts is not None:
        prefill(variant, shared, batch, parts, scale, of_sinks)
    if decode:
        counters = _counters(
            "decode", 1 + padded_rows(batch.lengths) * heads, device, partition.current.get()
        )
        pointers = map(Tensor.data_ptr, (batch.lengths, batch.slots, table, *partials, counters))
        decode.launch(
            variant.resident * multiprocessors(device),
            _DecodeArguments(*shared, *pointers, of_sinks, rows, table.shape[1], len(tiles) > 0, scale),
        )
    return out


def prefill_wide(
    queries: Tensor, pool: Tensor, layer: int, batch: Batch, scale: float, window: int, out: Tensor
) -> None:
    """Write the prefill rows of `out`, for heads of 512."""
    whole = _variant(queries, pool, window, None)
    variant = whole._replace(heads=2 * whole.heads, group=2 * whole.group, value_dim=256, slices=2)
    pointers = queries.data_ptr(), _first_keys(pool, layer), out.data_ptr()
    prefill(variant, pointers, batch, empty_parts(variant, pool.device), scale)


def _variant(queries: Tensor, pool: Tensor, window: int, sinks: Tensor | None) -> Variant:
    _, heads, dim = queries.shape
    return Variant(
        queries.dtype, pool.itemsize == 1, heads, heads // pool.shape[1], dim, dim, window, pool.shape[4],
        queries.stride(0), queries.stride(1), pool.stride(0), pool.stride(1), heads * dim, sinks is not None,
    )  # fmt: skip


def _first_keys(pool: Tensor, layer: int) -> int:
    return pool.data_ptr() + layer * pool.stride(2) * pool.itemsize


def empty_parts(variant: Variant, device: torch.device) -> Tensor:
    shape = 0 if variant.window else _PARTS, TILE_TOKENS, variant.value_dim + 8
    return torch.empty(shape, dtype=torch.float32, device=device)


def prefill(
    variant: Variant,
    pointers: tuple[int, int, int],
    batch: Batch,
    parts: Tensor,
    scale: float,
    sinks: int = 0,
) -> None:
    """`pointers` are those of the queries, of the first keys in page 0, and of the output."""
    kernel, tiles, table = _prefill(variant, parts.device), batch.metadata.tiles, batch.page_table
    counters = _counters("prefill", 8 * _PARTS, parts.device, partition.current.get())
    others = map(Tensor.data_ptr, (tiles, batch.positions, batch.slots, table, parts, counters))
    arguments = _PrefillArguments(*pointers, *others, sinks, len(tiles), table.shape[1], scale)
    kernel.launch(multiprocessors(parts.device), arguments)


@cache
def _counters(kernel: str, count: int, device: torch.device, within: partition.Partition | None) -> Tensor:
    """A kernel leaves them at zero. Its launches share them, so those that can overlap need their own."""
    return torch.zeros(count, dtype=torch.int32, device=device)


@cache
def _prefill(variant: Variant, device: torch.device) -> CudaKernel:
    return CudaKernel(variant.prefill())


@cache
def _decode(variant: Variant, rows: int, device: torch.device) -> CudaKernel:
    return CudaKernel(variant.decode(rows))
