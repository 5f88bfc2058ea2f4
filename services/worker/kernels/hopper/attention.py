"""Launches decode.cu and prefill.cu, the attention for Hopper GPUs and the usual head sizes."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .. import invariance, partition
from ..launch import is_hopper, multiprocessors
from ..operands import Batch
from ..splits import padded_rows
from ..tiles import TILE_TOKENS
from .limits import takes_attention
from .nvrtc import SHARED_BYTES, TYPES, CudaKernel, KernelSpec, aligned, arguments_type

# Of segments.cuh. They fix the order of attention's sums, so other values give other bits.
SEGMENT, PER_OCTAVE = 1024, 4
_BARRIER_BYTES = 256
_PARTS = 1536  # the most parts of tiles, counted once for each head, in a prefill that cuts contexts
_Arguments = arguments_type(10, 3)


class Variant(NamedTuple):
    """What the kernels are compiled for. Strides count values."""

    dtype: torch.dtype  # of the queries
    fp8: bool  # whether the pool is
    heads: int
    group: int  # query heads for each KV head
    dim: int  # of queries and keys
    value_dim: int
    window: int
    page: int
    query_stride: int
    query_head_stride: int
    page_stride: int
    kv_head_stride: int
    out_stride: int
    sinks: bool = False
    slices: int = 1  # of a head's values, each of `value_dim` and counted in `heads` and `group`
    folds: bool = False  # whether prefill keeps to the order of segments.cuh, as decode always does

    def prefill(self) -> KernelSpec:
        # The sums of earlier segments take the place of a third stage, where they fit it.
        in_shared = self.folds and self.value_dim <= 128
        folded_bytes = 4 * TILE_TOKENS * self.value_dim * in_shared
        more = {"partials": self.parts, "folds_in_shared": in_shared}
        return self._spec("prefill", TILE_TOKENS, 1, 3, folded_bytes, more)

    def decode(self, rows: int) -> KernelSpec:
        queries = 16 * -(-self.group // self.slices // 16)
        return self._replace(folds=False)._spec("decode", queries, 2 + self.fp8, 5, 8 * rows, {"rows": rows})

    @property
    def parts(self) -> int:
        return 0 if self.window else _PARTS

    def _spec(
        self, name: str, queries: int, query_stages: int, stages: int, own_bytes: int, more: dict[str, int]
    ) -> KernelSpec:
        # A head of 256 leaves registers for fewer scores, and one of 512 leaves shared memory for fewer keys.
        keys = (128 if self.value_dim <= 128 else 64) // self.slices
        stage_bytes = keys * (self.dim * (1 if self.fp8 else 2) + 2 * self.value_dim)
        other_bytes = 2 * self.dim * queries * query_stages + _BARRIER_BYTES + own_bytes
        stages = min(stages, (SHARED_BYTES - other_bytes) // stage_bytes)
        numbers = dict(zip(self._fields[1:], self[1:], strict=True)) | more
        numbers |= {"decode": name == "decode", "segment": SEGMENT, "per_octave": PER_OCTAVE}
        numbers |= {"queries": queries, "query_stages": query_stages, "keys": keys, "stages": stages}
        macros = {macro.upper(): int(value) for macro, value in numbers.items()} | {
            "RESULT": TYPES[self.dtype],
            "OPERAND": "f16" if self.fp8 else TYPES[self.dtype],  # FP8 converts to it in one instruction
        }
        return KernelSpec(name, macros, threads=384, shared_bytes=other_bytes + stages * stage_bytes)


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
    (tokens, heads, dim), device, rows = queries.shape, pool.device, len(batch.lengths)
    slices, has_tiles = -(-dim // 256), len(batch.metadata.tiles) > 0
    variant = Variant(
        queries.dtype, pool.itemsize == 1, slices * heads, slices * heads // pool.shape[1], dim, dim // slices,
        window, pool.shape[4], *queries.stride()[:2], *pool.stride()[:2], heads * dim, sinks is not None, slices,
        invariance.enabled(),
    )  # fmt: skip
    out = queries.new_empty(tokens, heads * dim)
    pointers = queries.data_ptr(), pool.data_ptr() + layer * pool.stride(2) * pool.itemsize, out.data_ptr()
    # All that either kernel uses is allocated first, and held to the end, or they could be given the same memory.
    parts = empty_parts(variant, device) if has_tiles else None
    segments = _most_segments(batch.page_table.shape[1] * variant.page, window)
    partials = out.new_empty(rows * segments, variant.heads, variant.value_dim + 4, dtype=torch.float32)
    decode = _decode(variant, padded_rows(batch.lengths), device) if rows else None
    if parts is not None:
        prefill(variant, pointers, batch, parts, scale, sinks)
    if decode:
        counters = _counters("decode", padded_rows(batch.lengths) * heads, device, partition.current.get())
        _launch(decode, pointers, batch.lengths, batch, partials, counters, sinks, has_tiles, scale)
    return out


def _most_segments(length: int, window: int) -> int:
    """As `segment_of` in segments.cuh counts them."""
    if window:
        return window // SEGMENT + 2
    last = (length - 1) // SEGMENT
    octave = (last // PER_OCTAVE | 1).bit_length() - 1
    return octave * PER_OCTAVE + (last >> octave) + 1


def empty_parts(variant: Variant, device: torch.device) -> Tensor:
    slots = variant.parts + variant.folds * multiprocessors(device)
    return torch.empty(slots, TILE_TOKENS, variant.value_dim + 8, dtype=torch.float32, device=device)


def prefill(
    variant: Variant,
    pointers: tuple[int, int, int],
    batch: Batch,
    parts: Tensor,
    scale: float,
    sinks: Tensor | None = None,
) -> None:
    """`pointers` are those of the queries, of the first keys in page 0, and of the output."""
    kernel = _prefill(variant, parts.device)
    counters = _counters("prefill", 8 * _PARTS, parts.device, partition.current.get())
    _launch(kernel, pointers, batch.metadata.tiles, batch, parts, counters, sinks, False, scale)


def _launch(
    kernel: CudaKernel, pointers: tuple[int, int, int], work: Tensor, batch: Batch, partials: Tensor,
    counters: Tensor, sinks: Tensor | None, beside_prefill: bool, scale: float,
) -> None:  # fmt: skip
    others = map(Tensor.data_ptr, (work, batch.positions, batch.slots, batch.page_table, partials, counters))
    of_sinks, width = 0 if sinks is None else sinks.data_ptr(), batch.page_table.shape[1]
    arguments = _Arguments(*pointers, *others, of_sinks, len(work), width, beside_prefill, scale)
    kernel.launch(multiprocessors(work.device), arguments)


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
