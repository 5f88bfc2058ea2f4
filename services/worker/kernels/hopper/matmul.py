"""Launches matmul.cu, and chooses its tiles."""

import ctypes
import struct
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from ..launch import multiprocessors
from ..operands import Epilogue, Matrix
from .nvrtc import SHARED_BYTES, TYPES, CudaKernel, KernelSpec, compile_kernel, tensor_map

_RING_BYTES = SHARED_BYTES - 1024 - 4096  # after the barriers; a warpgroup may read 32 rows past a buffer
_MOST_STAGES = 16
_HEIGHTS = 16, 32, 64, 96, 128, 192, 256  # the tokens of a tile
_ARGUMENTS = struct.Struct("128s128s2P7if16x")
_EPILOGUES = {"silu": 2, "gelu_tanh": 3}


class Tile(NamedTuple):
    """What one block of threads multiplies."""

    tokens: int
    rows: int  # of the weight; of both halves, if it is gated
    splits: int  # the blocks that share the inputs

    @property
    def groups(self) -> int:
        return -(-self.rows // 64)

    def blocks(self, tokens: int, rows: int) -> int:
        return -(-tokens // self.tokens) * -(-rows // self.rows) * self.splits


def suits(x: Tensor, matrix: Matrix) -> bool:
    weight, bias = matrix.weight, matrix.bias
    pointers = x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr()
    sizes = *weight.shape, x.stride(0), *pointers
    return weight.dtype in TYPES and weight.shape[1] >= 128 and not any(size % 16 for size in sizes)


def tiles(tokens: int, rows: int, blocks: int) -> Iterator[Tile]:
    """The tiles that cover a product in one or two rounds of at most `blocks`."""
    for down, splits, rounds in product((1, 2, 3, 4), (1, 2), (1, 2)):
        height = next((size for size in _HEIGHTS if size * down >= tokens), 0)
        across = max(1, rounds * blocks // (down * splits))
        tile = Tile(height, -(-rows // (16 * across)) * 16, splits)
        if height * (down - 1) < tokens <= height * down and tile.groups <= (3 if height > 128 else 4):
            yield tile


@cache
def choose_tile(tokens: int, rows: int, inputs: int, blocks: int) -> Tile | None:
    def cycles(tile: Tile) -> float:
        """Each 16 inputs take as long as the slower of the tensor cores and the copies to shared memory."""
        each = max(tile.groups * tile.tokens / 2, (tile.rows + tile.tokens) * 32 / 48)
        ends = 3000 + tile.tokens * tile.rows / 12 + 1000 * (tile.splits - 1)
        return -(-tile.blocks(tokens, rows) // blocks) * (each * inputs / 16 / tile.splits + ends)

    return min(tiles(tokens, rows, blocks), key=cycles, default=None)


def tile_for(x: Tensor, matrix: Matrix) -> Tile | None:
    """None if this kernel cannot do the product, or if the weight is too large for it."""
    return choose_tile(len(x), *matrix.weight.shape, multiprocessors(x.device)) if suits(x, matrix) else None


def matmul(x: Tensor, matrix: Matrix, out: Tensor, epilogue: Epilogue, tile: Tile) -> None:
    (tokens, inputs), (weight, bias, _) = x.shape, matrix
    stages = min(_MOST_STAGES, _RING_BYTES // (128 * (tile.rows + tile.tokens)))
    packed = _ARGUMENTS.pack(
        tensor_map(weight, tile.rows // 2 if epilogue.activation else tile.rows), tensor_map(x, tile.tokens),
        out.data_ptr(), 0 if bias is None else bias.data_ptr(), tokens, out.shape[1], inputs,
        tile.rows, tile.splits, stages, _EPILOGUES.get(epilogue.activation or "", epilogue.added is not None),
        1.0 if epilogue.added is None else epilogue.added,
    )  # fmt: skip
    _kernels(x.dtype, x.device)[tile.tokens].launch(
        tile.blocks(tokens, len(weight)),
        ctypes.create_string_buffer(packed),
        threads=512 if tile.tokens > 192 else 128 * (1 + max(2, tile.groups)),
        paired=tile.splits == 2,
    )


def matmul_spec(dtype: torch.dtype, tokens: int) -> KernelSpec:
    run = 128 if tokens > 192 else tokens
    macros = {
        "OPERAND": TYPES[dtype],
        "TOKENS": tokens,
        "RUN": run,
        "SUM_NAMES": '"' + ",".join(f"%{2 + at}" for at in range(run // 2)) + '"',
        "SUM_OPERANDS": ",".join(f'"+f"(d[{at}])' for at in range(run // 2)),
    }
    return KernelSpec("matmul", macros, threads=512, shared_bytes=SHARED_BYTES)


@cache
def _kernels(dtype: torch.dtype, device: torch.device) -> dict[int, CudaKernel]:
    """All at once, so that no step has to wait for one."""
    specs = [matmul_spec(dtype, tokens) for tokens in _HEIGHTS]
    with ThreadPoolExecutor() as threads:
        codes = [code for code, _ in threads.map(compile_kernel, specs)]
    return dict(zip(_HEIGHTS, map(CudaKernel, specs, codes), strict=True))
