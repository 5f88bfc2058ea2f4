"""The matmul for many tokens, with its epilogue applied in registers. Needs Hopper's TMA."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from . import matmul
from .elementwise import added, gated
from .launch import await_inputs, early_start, multiprocessors
from .matmul import tile_position
from .operands import Epilogue, Matrix


class TmaConfig(NamedTuple):
    """A program's tile of the TMA matmul."""

    tokens: int
    rows: int  # of the weight; of both halves, if it is gated
    inputs: int  # at a time
    warps: int
    stages: int


def suits(matrix: Matrix) -> bool:
    plain = matrix.bias is None and (matrix.scales is None or matrix.scales.shape[1] == 1)
    return plain and not any(size % 16 for size in (*matrix.weight.shape, matrix.weight.data_ptr()))


def matmul_tma(
    x: Tensor, token_scales: Tensor | None, matrix: Matrix, out: Tensor, epilogue: Epilogue, tile: TmaConfig
) -> None:
    """As `matmul`, for a weight that `suits`."""
    (tokens, inputs), outputs, half = x.shape, out.shape[1], tile.rows // 2
    if epilogue.activation:
        weight = TensorDescriptor.from_tensor(matrix.weight.view(2, outputs, inputs), [2, half, tile.inputs])
    else:
        weight = TensorDescriptor.from_tensor(matrix.weight, [tile.rows, tile.inputs])
    tiles = triton.cdiv(tokens, tile.tokens) * triton.cdiv(len(matrix.weight), tile.rows)
    _matmul_tma[(min(tiles, multiprocessors(x.device)),)](
        TensorDescriptor.from_tensor(x, [tile.tokens, tile.inputs]), token_scales, weight, matrix.scales,
        TensorDescriptor.from_tensor(out, [tile.tokens, half]), tokens, outputs, inputs, *epilogue,
        tile.tokens, half, tile.inputs, matmul.BAND,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False, **early_start(x.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _matmul_tma(
    x: tl.tensor, token_scales: tl.tensor, weight: tl.tensor, scales: tl.tensor, out: tl.tensor, tokens: int,
    N: tl.constexpr, K: tl.constexpr, ACTIVATION: tl.constexpr, ADDED: tl.constexpr,
    TOKENS: tl.constexpr, HALF: tl.constexpr, INPUTS: tl.constexpr, BAND: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes tiles in turn, so that the loads of one overlap the store of the last."""
    OWN: tl.constexpr = 2 * HALF if ACTIVATION is None else HALF
    ACROSS: tl.constexpr = (N + OWN - 1) // OWN
    height = tl.cdiv(tokens, TOKENS)
    await_inputs(EARLY)
    for tile in tl.range(tl.program_id(0), height * ACROSS, tl.num_programs(0), flatten=True):
        down, across = tile_position(tile, height, ACROSS, BAND)
        row, column = down * TOKENS, across * OWN
        sums = tl.zeros([TOKENS, 2 * HALF], tl.float32)
        for start in range(0, K, INPUTS):
            if ACTIVATION is None:
                weights = weight.load([column, start])
            else:
                weights = tl.reshape(weight.load([0, column, start]), 2 * HALF, INPUTS)
            sums = tl.dot(x.load([row, start]), tl.trans(weights), sums)
        left, right = tl.split(tl.permute(tl.reshape(sums, TOKENS, 2, HALF), 0, 2, 1))
        if scales is not None:
            of_token = tl.load(token_scales + tl.minimum(row + tl.arange(0, TOKENS), tokens - 1))[:, None]
            columns = column + tl.arange(0, HALF)
            others = columns + HALF if ACTIVATION is None else columns + N
            LAST: tl.constexpr = N - 1 if ACTIVATION is None else 2 * N - 1
            left = left * of_token * tl.load(scales + tl.minimum(columns, LAST))[None, :]
            right = right * of_token * tl.load(scales + tl.minimum(others, LAST))[None, :]
        if ACTIVATION is None:
            _store(out, row, column, left, ADDED)
            _store(out, row, column + HALF, right, ADDED)
        else:
            _store(out, row, column, gated(left, right, ACTIVATION == "gelu_tanh", out.dtype), ADDED)


@triton.jit
def _store(out: tl.tensor, row: tl.tensor, column: tl.tensor, result: tl.tensor, ADDED: tl.constexpr) -> None:
    if ADDED is not None:
        result = added(result, ADDED, out.load([row, column]))
    out.store([row, column], result.to(out.dtype))
