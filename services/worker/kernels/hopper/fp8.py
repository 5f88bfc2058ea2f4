"""Launches fp8_matmul.cu, the matmul of FP8 weights for Hopper GPUs."""

import ctypes
import struct
from functools import cache, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from ..experts_ref import Routes, most_tiles
from ..fp8_ref import group_width
from ..launch import is_hopper, multiprocessors
from ..operands import Epilogue, Matrix
from .matmul import epilogue_arguments
from .nvrtc import SHARED_BYTES, TYPES, CudaKernel, KernelSpec, addresses, tensor_map

_ARGUMENTS = struct.Struct("128s128s7P7if40x")
_STEP = 128  # inputs at a time


class Tile(NamedTuple):
    """What a block of fp8_matmul.cu multiplies at a time."""

    tokens: int
    rows: int  # of the weight; of both halves, if it is gated


# With the microseconds that a tile takes for 4,096 inputs.
TILES = {
    Tile(16, 64): 5.0,
    Tile(16, 128): 8.0,
    Tile(32, 64): 5.5,
    Tile(32, 128): 8.5,
    Tile(64, 64): 7.5,
    Tile(64, 128): 10.5,
    Tile(128, 64): 11.0,
    Tile(128, 128): 14.5,
    Tile(256, 128): 25.0,
}
# By the most pairs that an expert has on average.
EXPERT_TILES = {
    10: Tile(16, 128),
    20: Tile(32, 128),
    48: Tile(64, 128),
    112: Tile(128, 128),
    1 << 30: Tile(256, 128),
}


def suits(x: Tensor, matrix: Matrix) -> bool:
    """x: the inputs, before they are quantized."""
    if matrix.scales is None or not (is_hopper(x.device) and x.dtype in TYPES):
        return False
    rows, inputs = matrix.weight.shape[-2:]
    aligned = not any(size % 16 for size in (rows, inputs, matrix.weight.data_ptr()))
    return aligned and group_width(inputs, matrix.scales.shape[-1]) in (0, _STEP)


@lru_cache(4096)
def choose_tile(tokens: int, rows: int, multiprocessors: int) -> Tile:
    """For a dense layer.

    The cost is the time of the busiest multiprocessor, and a share of what all read from the L2 cache. Its constants
    are fitted to `benchmarks.format_tiles fp8`.
    """

    def cost(tile: Tile) -> float:
        tiles = cdiv(tokens, tile.tokens) * cdiv(rows, tile.rows)
        return cdiv(tiles, multiprocessors) * TILES[tile] + tiles * (tile.tokens + tile.rows) / 3000

    return min(TILES, key=cost)


def matmul(
    x: Tensor,
    token_scales: Tensor,
    matrix: Matrix,
    out: Tensor,
    epilogue: Epilogue,
    tile: Tile,
    routes: Routes | None = None,
) -> None:
    """x and its scales are from `fp8.quantize`. out is contiguous, and has the type of the bias.

    With `routes`, out has a row for each pair, and x one for each pair or for each token. Experts have no bias.
    """
    (weight, bias, scales), (rows, inputs) = matrix, matrix.weight.shape[-2:]
    assert scales is not None
    if routes:
        experts, tokens, x_map = len(weight), len(routes.weights), b""
    else:
        # The copy engine is slow to make up zeros past a matrix's end, so it reads whatever lies there.
        padded = x.as_strided((cdiv(len(x), tile.tokens) * tile.tokens, inputs), x.stride())
        experts, tokens, x_map = 1, len(x), tensor_map(padded, tile.tokens)
    packed = _ARGUMENTS.pack(
        tensor_map(weight.view(-1, inputs), tile.rows // 2), x_map,
        *addresses(x, token_scales, scales, bias, out),
        *((routes.counts.data_ptr(), routes.pairs.data_ptr()) if routes else (0, 0)),
        experts, len(out) // len(x), tokens, out.shape[1], inputs, scales.shape[-1], *epilogue_arguments(epilogue),
    )  # fmt: skip
    tiles = most_tiles(len(out), experts, tile.tokens) * cdiv(rows, tile.rows)
    _kernels(out.dtype, x.device)[tile].launch(
        min(tiles, multiprocessors(x.device)), ctypes.create_string_buffer(packed)
    )


def kernel_spec(tile: Tile, dtype: torch.dtype) -> KernelSpec:
    # A buffer and its notes, as in `Shared` of fp8_matmul.cu.
    stage_bytes = _STEP * (tile.tokens + tile.rows) + max(4 * tile.rows, 8 * tile.tokens) + 24
    macros = {"OPERAND": TYPES[dtype], "TOKENS": tile.tokens, "ROWS": tile.rows}
    macros |= {"STAGES": SHARED_BYTES // stage_bytes, "SHARED_BYTES": SHARED_BYTES}
    return KernelSpec("fp8_matmul", macros, 128 + 2 * tile.rows, SHARED_BYTES)


@cache
def _kernels(dtype: torch.dtype, device: torch.device) -> dict[Tile, CudaKernel]:
    """All at once, so that no step has to wait for a compiler."""
    return {tile: CudaKernel(kernel_spec(tile, dtype)) for tile in TILES}
