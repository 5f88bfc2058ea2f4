"""Launches latent_prefill.cu, the prefill of MLA for Hopper GPUs and DeepSeek's sizes."""

from functools import cache

import torch
from torch import Tensor

from ..launch import is_hopper
from ..operands import Batch
from ..tiles import TILE_TOKENS
from .nvrtc import SHARED_BYTES, TYPES, CudaKernel, KernelSpec, aligned, arguments_type

_QUERIES = 64  # of a block of threads
_Arguments = arguments_type(pointers=8, integers=3)


def prefill_spec(
    dtype: torch.dtype, heads: int, page: int, page_stride: int, *rotary_strides: int
) -> KernelSpec:
    macros = {"OPERAND": TYPES[dtype], "HEADS": heads, "PAGE": page, "PAGE_STRIDE": page_stride}
    macros["SHARED_BYTES"] = SHARED_BYTES
    macros["ROTARY_STRIDE"], macros["ROTARY_HEAD_STRIDE"] = rotary_strides
    return KernelSpec("latent_prefill", macros, threads=384, shared_bytes=SHARED_BYTES)


def suits(absorbed: Tensor, rotary: Tensor, pool: Tensor) -> bool:
    sizes = (absorbed.shape[2], rotary.shape[2]) == (512, 64)
    return is_hopper(pool.device) and pool.dtype in TYPES and sizes and aligned(absorbed, rotary, pool)


def prefill(
    absorbed: Tensor, rotary: Tensor, pool: Tensor, layer: int, batch: Batch, scale: float, out: Tensor
) -> None:
    """Write the prefill rows of `out`. `scale` is for a softmax in base 2."""
    heads, tiles, table = absorbed.shape[1], batch.metadata.tiles, batch.page_table
    kernel = _kernel(pool.device, pool.dtype, heads, pool.shape[4], pool.stride(0), *rotary.stride()[:2])
    tensors = absorbed, rotary, pool[0, 0, layer], out, tiles, batch.positions, batch.slots, table
    arguments = _Arguments(*map(Tensor.data_ptr, tensors), *absorbed.stride()[:2], table.shape[1], scale)
    kernel.launch(len(tiles) * TILE_TOKENS * heads // _QUERIES, arguments)


@cache
def _kernel(device: torch.device, dtype: torch.dtype, *sizes: int) -> CudaKernel:
    return CudaKernel(prefill_spec(dtype, *sizes))
