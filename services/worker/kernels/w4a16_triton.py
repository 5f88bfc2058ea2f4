"""The kernels for 4-bit weights that run on any GPU, for any dtype and shape."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import w4a16_ref
from .elementwise import gated
from .experts import expert_tile
from .experts_ref import Routes, most_tiles
from .launch import await_inputs, early_start
from .operands import Epilogue, Norm
from .w4a16_ref import PackedMatrix

_BLOCK, _SYMMETRIC_ZERO = tl.constexpr(w4a16_ref.BLOCK), tl.constexpr(w4a16_ref.SYMMETRIC_ZERO)
_ROWS = 32  # of the weight, for a program


def matmul(
    x: Tensor,
    matrix: PackedMatrix,
    out: Tensor,
    epilogue: Epilogue,
    routes: Routes | None = None,
) -> None:
    """With `routes`, out has a row for each pair, and x one for each pair or for each token."""
    rows, experts = matrix.codes.shape[-2], len(matrix.codes) if routes else 1
    height = 16 if len(out) <= 16 * (routes.total if routes else 1) or x.itemsize > 2 else 64
    tiles = most_tiles(len(out), experts, height)
    listed = (routes.counts, routes.pairs, len(routes.weights)) if routes else (None, None, len(x))
    _matmul[(tiles * triton.cdiv(rows, _ROWS),)](
        x, *_weights(matrix), matrix.bias, out, *listed, experts, triton.next_power_of_2(experts),
        len(out) // len(x), rows, x.shape[1], *epilogue, height, _ROWS, num_stages=2, **early_start(x.device),
    )  # fmt: skip


def dequantize(matrix: PackedMatrix, inputs: int, dtype: torch.dtype) -> Tensor:
    out = matrix.codes.new_empty(len(matrix.codes), inputs, dtype=dtype)
    _dequantize[(triton.cdiv(len(out), _ROWS) * triton.cdiv(inputs, w4a16_ref.BLOCK),)](
        *_weights(matrix), out, *out.shape, _ROWS, **early_start(out.device)
    )
    return out


def reorder(x: Tensor, order: Tensor, norm: Norm | None) -> Tensor:
    return _launch_reorder(x, order[None], norm, None, 1)


def reorder_pairs(x: Tensor, orders: Tensor, routes: Routes, per_token: bool) -> Tensor:
    return _launch_reorder(x, orders, None, routes, routes.top if per_token else 1)


def _launch_reorder(
    x: Tensor, orders: Tensor, norm: Norm | None, routes: Routes | None, share: int
) -> Tensor:
    out, block = x.new_empty(len(x) * share, orders.shape[1]), triton.next_power_of_2(orders.shape[1])
    _reorder[(len(out),)](
        x, x.shape[1], orders, orders.stride(0), *((routes.experts, routes.local.start) if routes else (None, 0)),
        len(orders), share, *(norm or (None, 0.0, 0.0)), out, out.shape[1], block,
        num_warps=min(max(block // 512, 1), 16), **early_start(x.device),
    )  # fmt: skip
    return out


def _weights(matrix: PackedMatrix) -> tuple[object, ...]:
    return matrix.codes.view(torch.int32), matrix.scales, matrix.row_scales, *matrix.coding


@triton.jit
def _load_block(
    words: tl.tensor, scales: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr, ZEROS: tl.constexpr,
    blocks: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """The float32 weights [rows, 128] of these blocks, which are numbered through all rows, without row scales."""
    ROWS: tl.constexpr = blocks.shape[0]
    GROUPS: tl.constexpr = _BLOCK // GROUP
    packed = tl.reshape(tl.load(words + blocks[:, None] * 16 + tl.arange(0, 16)[None, :]), ROWS, 4, 1, 4, 1)
    shifts = 4 * tl.arange(0, 4)[None, None, :, None, None] + 16 * tl.arange(0, 2)[None, None, None, None, :]
    codes = tl.reshape(packed >> shifts & 15, ROWS, GROUPS, GROUP)
    groups = blocks[:, None, None] * GROUPS + tl.arange(0, GROUPS)[None, :, None]
    scale = tl.load(scales + (2 * groups if ZEROS else groups))
    if KIND == "int4":
        zero = tl.load(scales + 2 * groups + 1).to(tl.float32) if ZEROS else _SYMMETRIC_ZERO
        weights = (codes.to(tl.float32) - zero) * scale.to(tl.float32)
    else:
        # A small float's bits, in their places in a float16, lack only the difference of the exponents' biases.
        weights = _as_half((codes & 7) << 9 | (codes & 8) << 12) * 2.0**14
        if KIND == "mxfp4":
            weights *= (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        else:
            weights *= _as_half(scale.to(tl.int32) << 7) * 2.0**8
    return tl.reshape(weights, ROWS, _BLOCK)


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _dequantize(
    words: tl.tensor, scales: tl.tensor, row_scales: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr,
    ZEROS: tl.constexpr, out: tl.tensor, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: ROWS neighbouring blocks."""
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    blocks = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), N * BLOCKS - 1)
    weights, rows = _load_block(words, scales, KIND, GROUP, ZEROS, blocks), (blocks // BLOCKS)[:, None]
    if row_scales is not None:
        weights *= tl.load(row_scales + rows)
    columns = (blocks % BLOCKS * _BLOCK)[:, None] + tl.arange(0, _BLOCK)[None, :]
    await_inputs(EARLY)
    tl.store(out + rows * K + columns, weights, columns < K)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, row_scales: tl.tensor, KIND: tl.constexpr, GROUP: tl.constexpr,
    ZEROS: tl.constexpr, bias: tl.tensor, out: tl.tensor, counts: tl.tensor, pairs: tl.tensor, tokens: int,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, SHARE: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    ACTIVATION: tl.constexpr, ADDED: tl.constexpr, HEIGHT: tl.constexpr, ROWS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: some tokens, or some pairs of one expert, and some rows of the weight."""
    ACROSS: tl.constexpr = (N + ROWS - 1) // ROWS
    BLOCKS: tl.constexpr = (K + _BLOCK - 1) // _BLOCK
    tile, across = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS
    # Beyond the last token or row, the last is computed again and not stored.
    rows, ks = (
        tl.minimum(across * ROWS + tl.arange(0, ROWS), N - 1).to(tl.int64),
        tl.arange(0, _BLOCK)[None, :],
    )
    if ACTIVATION is not None:  # each gate beside its up
        rows = rows // 2 + rows % 2 * (N // 2)
    await_inputs(EARLY)
    if counts is None:
        offsets, count = tile * HEIGHT + tl.arange(0, HEIGHT), tokens
        own = tl.minimum(offsets, count - 1).to(tl.int64)[:, None]
    else:
        expert, offsets = expert_tile(counts, tile, EXPERTS, EXPERTS_BLOCK, HEIGHT)
        if expert >= EXPERTS:
            return
        count = tl.load(counts + expert)
        own = tl.load(pairs + expert * tokens + tl.minimum(offsets, count - 1)).to(tl.int64)[:, None]
        rows += expert * N
    sums = tl.zeros([HEIGHT, ROWS], tl.float32)
    for block in range(BLOCKS):
        left = tl.load(x + own // SHARE * K + block * _BLOCK + ks, ks < K - block * _BLOCK, 0.0)
        right = _load_block(words, scales, KIND, GROUP, ZEROS, rows * BLOCKS + block).to(left.dtype)
        sums = tl.dot(left, tl.trans(right), sums, input_precision="ieee")
    if row_scales is not None:
        sums *= tl.load(row_scales + rows)[None, :]
    if bias is not None:
        sums += tl.load(bias + rows).to(tl.float32)[None, :]
    WIDTH: tl.constexpr = N if ACTIVATION is None else N // 2
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(sums, HEIGHT, ROWS // 2, 2))
        result = gated(gate, up, ACTIVATION == "gelu_tanh", out.dtype.element_ty)
    else:
        result = sums
    columns = across * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    where, real = out + own * WIDTH + columns, (offsets < count)[:, None] & (columns < WIDTH)
    if ADDED is not None:
        result = result * ADDED + tl.load(where, real).to(tl.float32)
    tl.store(where, result, real)


@triton.jit
def _reorder(
    x: tl.tensor, K: tl.constexpr, orders: tl.tensor, STRIDE: tl.constexpr, experts: tl.tensor, FIRST: tl.constexpr,
    LOCAL: tl.constexpr, SHARE: tl.constexpr, gain: tl.tensor, eps: float, OFFSET: tl.constexpr, out: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one row of `out`. With a norm, the order lists all inputs."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    real = columns < WIDTH
    if experts is not None:
        await_inputs(EARLY)
        orders += tl.minimum(tl.maximum(tl.load(experts + row) - FIRST, 0), LOCAL - 1) * STRIDE
    order = tl.load(orders + columns, real, 0)
    if gain is not None:
        gains = tl.load(gain + order).to(tl.float32) + OFFSET
    if experts is None:
        await_inputs(EARLY)
    values = tl.load(x + row // SHARE * K + order, real, 0.0).to(tl.float32)
    if gain is not None:
        values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * gains
    tl.store(out + row * WIDTH + columns, values, real)
