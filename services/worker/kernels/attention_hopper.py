"""Launches attention_hopper.cu, the prefill attention for Hopper GPUs and the usual head sizes."""

import ctypes
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .launch import is_hopper, multiprocessors
from .nvrtc import CudaKernel
from .operands import Batch
from .tiles import TILE_TOKENS

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_BUFFER_BYTES = 224 << 10  # of the 227 KiB of shared memory that a block may have
_PARTIALS = 1024  # the most parts of tiles, counted once for each head, in a launch that cuts contexts
TRIAL = dict(FENCES=1, TURNS=1, SKIPS=1, QREG=0, DEPENDS=1)


class Variant(NamedTuple):
    """What the kernel is compiled for. Strides count values."""

    dtype: torch.dtype  # of the queries
    fp8: bool  # whether the pool is
    heads: int
    group: int  # query heads for each KV head
    dim: int
    window: int
    page: int
    query_stride: int
    query_head_stride: int
    page_stride: int
    kv_head_stride: int

    @property
    def keys(self) -> int:
        """In a block. A head of 256 leaves registers for fewer scores."""
        return 128 if self.dim <= 128 else 64

    @property
    def buffers(self) -> int:
        return min(6, (_BUFFER_BYTES // (2 * self.dim) - TILE_TOKENS) // self.keys)

    def macros(self) -> dict[str, object]:
        numbers = {name.upper(): int(getattr(self, name)) for name in (*self._fields[1:], "keys", "buffers")}
        return numbers | TRIAL | {
            "PARTIALS": _PARTIALS,
            "RESULT": _TYPES[self.dtype],
            # FP8 converts to float16 in one instruction.
            "OPERAND": "f16" if self.fp8 else _TYPES[self.dtype],
            "CONVERTS_QUERIES": int(self.fp8 and self.dtype is torch.bfloat16),
        }


class _Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("queries", "pool", "out", "tiles", "positions", "slots", "table")),
        ("partials", ctypes.c_void_p),
        ("arrivals", ctypes.c_void_p),
        ("num_tiles", ctypes.c_int),
        ("table_width", ctypes.c_int),
        ("scale", ctypes.c_float),
    )


def suits(queries: Tensor, pool: Tensor) -> bool:
    *_, page_size, dim = pool.shape
    aligned = not any(
        size % 16 for each in (queries, pool) for size in (each.data_ptr(), *each.stride()[:2])
    )
    return is_hopper(pool.device) and queries.dtype in _TYPES and dim in (64, 128, 256) and page_size >= 8 and aligned


def prefill(queries: Tensor, pool: Tensor, layer: int, batch: Batch, scale: float, window: int, out: Tensor) -> None:
    """Write the batch's prefill rows of `out`. `scale` is for a softmax in base 2."""
    (_, heads, dim), tiles = queries.shape, batch.metadata.tiles
    variant = Variant(
        queries.dtype, pool.itemsize == 1, heads, heads // pool.shape[1], dim, window, pool.shape[4],
        *queries.stride()[:2], *pool.stride()[:2],
    )  # fmt: skip
    partials = out.new_empty(0 if window else _PARTIALS, TILE_TOKENS, dim + 8, dtype=torch.float32)
    arguments = _Arguments(
        queries.data_ptr(), pool.data_ptr() + layer * pool.stride(2) * pool.itemsize,
        *(each.data_ptr() for each in (out, tiles, batch.positions, batch.slots, batch.page_table)),
        partials.data_ptr(), _arrivals(pool.device).data_ptr(), len(tiles), batch.page_table.shape[1], scale,
    )  # fmt: skip
    _kernel(variant, pool.device).launch(multiprocessors(pool.device), arguments)


@cache
def _arrivals(device: torch.device) -> Tensor:
    """Counts the finished parts of each tile. Launches share it, so they must not overlap."""
    return torch.zeros(_PARTIALS, 8, dtype=torch.int32, device=device)


@cache
def _kernel(variant: Variant, device: torch.device) -> CudaKernel:
    shared_bytes = 2 * variant.dim * (TILE_TOKENS + variant.buffers * variant.keys) + 16 * (1 + variant.buffers)
    return CudaKernel("attention_hopper", variant.macros(), 384, shared_bytes)
