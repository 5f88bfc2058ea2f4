"""The matmul for a few tokens, and for FP8 weights of any shape and scales."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .elementwise import added, gated
from .fp8_ref import group_width
from .launch import await_inputs, early_start
from .operands import Epilogue, Matrix

BAND = 16  # tiles of tokens that go through the weight together, and stay in L2


class MatmulConfig(NamedTuple):
    """A program's tile of the matmul."""

    tokens: int
    rows: int  # of the weight; of both halves, if it is gated
    inputs: int  # at a time
    warps: int
    stages: int


def matmul(
    x: Tensor,
    token_scales: Tensor | None,
    matrix: Matrix,
    out: Tensor,
    epilogue: Epilogue,
    tile: MatmulConfig,
) -> None:
    """x: [tokens, inputs], of the weight's type, and in FP8 with a scale for each token. out: [tokens, outputs]."""
    (tokens, inputs), outputs = x.shape, out.shape[1]
    group = 0 if matrix.scales is None else group_width(inputs, matrix.scales.shape[1])
    _matmul[(triton.cdiv(tokens, tile.tokens) * triton.cdiv(len(matrix.weight), tile.rows),)](
        x, x.stride(0), token_scales, *matrix, out, tokens, outputs, inputs, group, *epilogue,
        tile.tokens, tile.rows, min(tile.inputs, group, 128) if group else tile.inputs, BAND,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False, **early_start(x.device),
    )  # fmt: skip


@triton.jit
def tile_position(tile: tl.tensor, down: tl.tensor, ACROSS: tl.constexpr, BAND: tl.constexpr) -> tl.tuple:
    """Which tile of tokens and which of the weight's rows, of `down` and ACROSS."""
    band, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
    height = tl.minimum(down - band, BAND)
    return band + within % height, within // height


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor, STRIDE: tl.constexpr, token_scales: tl.tensor, weight: tl.tensor, bias: tl.tensor, scales: tl.tensor,
    out: tl.tensor, tokens: int, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr,
    ADDED: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, INPUTS: tl.constexpr, BAND: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The weight is the left operand, which must have 64 rows for a Hopper's fast instructions; tokens need only 16."""
    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    OWN: tl.constexpr = ROWS // HALVES
    down, across = tile_position(tl.program_id(0), tl.cdiv(tokens, TOKENS), (N + OWN - 1) // OWN, BAND)
    first, members, own_tokens = (
        across * OWN,
        tl.arange(0, ROWS),
        down * TOKENS + tl.arange(0, TOKENS)[None, :],
    )
    if ACTIVATION is not None:  # eight gates and then their ups, which puts each pair in one thread
        members, halves = members // 16 * 8 + members % 8, members // 8 % 2 * N
    else:
        halves = 0
    # Beyond the last token or row, the last is computed again and not stored.
    token = tl.minimum(own_tokens, tokens - 1).to(tl.int64)
    row = (tl.minimum(first + members, N - 1) + halves).to(tl.int64)[:, None]
    ks, sums = tl.arange(0, INPUTS), tl.zeros([ROWS, TOKENS], tl.float32)
    await_inputs(EARLY)
    for start in range(0, K, INPUTS):
        left = _load(weight + row * K + ks[None, :] + start, ks[None, :] < K - start, K % INPUTS == 0)
        right = _load(x + token * STRIDE + ks[:, None] + start, ks[:, None] < K - start, K % INPUTS == 0)
        if GROUP > 0:
            sums = tl.fma(
                tl.dot(left, right), tl.load(scales + row * tl.cdiv(K, GROUP) + start // GROUP), sums
            )
        else:
            sums = tl.dot(left, right, sums)
    if scales is not None:
        sums *= tl.load(token_scales + token)
        if GROUP == 0:
            sums *= tl.load(scales + row)
    if bias is not None:
        sums += tl.load(bias + row).to(tl.float32)
    if ACTIVATION is not None:
        gate, up = tl.split(tl.permute(tl.reshape(sums, ROWS // 16, 2, 8, TOKENS), 0, 2, 3, 1))
        result = tl.reshape(gated(gate, up, ACTIVATION == "gelu_tanh", out.dtype.element_ty), OWN, TOKENS)
    else:
        result = sums
    columns = first + tl.arange(0, OWN)[:, None]
    where, real = out + own_tokens.to(tl.int64) * N + columns, (own_tokens < tokens) & (columns < N)
    if ADDED is not None:
        result = added(result, ADDED, tl.load(where, real))
    tl.store(where, result, real)


@triton.jit
def _load(where: tl.tensor, real: tl.tensor, ALL: tl.constexpr) -> tl.tensor:
    return tl.load(where) if ALL else tl.load(where, real, 0.0)
