"""Launches matmul.cu, the matmul of a few tokens for Hopper GPUs."""

import ctypes
import struct
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .. import invariance
from ..launch import multiprocessors
from ..operands import Epilogue, Matrix
from .nvrtc import SHARED_BYTES, TYPES, CudaKernel, KernelSpec, addresses, tensor_map

# A kernel is compiled for each. With more tokens cuBLAS is as quick, since its blocks share their reads of them.
HEIGHTS = 16, 32, 48
_MOST_ROWS, _MOST_STAGES = 256, 32
_RING_BYTES = SHARED_BYTES - 1024 - 4096  # after the barriers; a warpgroup may read 32 rows past a buffer
_ARGUMENTS = struct.Struct("128s128s2P7if16x")
_ACTIVATIONS = {"silu": 2, "gelu_tanh": 3}  # as in epilogue.cuh


class Tile(NamedTuple):
    """What one block of threads multiplies."""

    rows: int  # of the weight; of both halves, if it is gated
    splits: int  # the blocks that share the inputs


def choose_tile(x: Tensor, matrix: Matrix) -> Tile | None:
    """One block for each multiprocessor. None if this kernel cannot do the product, or cuBLAS is better at its size."""
    (rows, inputs), bias = matrix.weight.shape, matrix.bias
    sizes = rows, inputs, x.stride(0), *addresses(x, matrix.weight, bias)
    if (
        len(x) > HEIGHTS[-1]
        or matrix.weight.dtype not in TYPES
        or inputs < 128
        or any(size % 16 for size in sizes)
    ):
        return None
    blocks = multiprocessors(x.device)
    if invariance.enabled():  # in as many full waves as it takes
        return Tile(16 * -(-rows // (16 * blocks * -(-rows // (blocks * _MOST_ROWS)))), 1)
    # Blocks that share the inputs read half as much of x each, but add in another order.
    tiles = (Tile(16 * -(-rows // (blocks // splits * 16)), splits) for splits in (2, 1))
    return next((tile for tile in tiles if tile.rows <= _MOST_ROWS), None)


def matmul(x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue, tile: Tile) -> None:
    (tokens, inputs), (weight, bias, _), activation = x.shape, matrix, epilogue.activation
    height = next(each for each in HEIGHTS if tokens <= each)
    packed = _ARGUMENTS.pack(
        tensor_map(weight, tile.rows // 2 if activation else tile.rows), tensor_map(x, tokens),
        *addresses(out, bias), tokens, out.shape[1], inputs,
        *tile, min(_MOST_STAGES, _RING_BYTES // (128 * (tile.rows + height))),
        *epilogue_arguments(epilogue),
    )  # fmt: skip
    _kernels(x.dtype, x.device)[height].launch(
        -(-len(weight) // tile.rows) * tile.splits,
        ctypes.create_string_buffer(packed),
        threads=128 * (1 + max(2, -(-tile.rows // 64))),
        cluster=tile.splits,
    )


def epilogue_arguments(epilogue: Epilogue) -> tuple[int, float]:
    """The `Epilogue` of epilogue.cuh, and the scale of the result."""
    activation, added = epilogue
    return _ACTIVATIONS[activation] if activation else added is not None, 1.0 if added is None else added


def matmul_spec(dtype: torch.dtype, height: int) -> KernelSpec:
    macros = {"OPERAND": TYPES[dtype], "TOKENS": height, "MOST_STAGES": _MOST_STAGES}
    return KernelSpec("matmul", macros, threads=640, shared_bytes=SHARED_BYTES)


@cache
def _kernels(dtype: torch.dtype, device: torch.device) -> dict[int, CudaKernel]:
    return {height: CudaKernel(matmul_spec(dtype, height)) for height in HEIGHTS}
