"""Products of several tokens with FP8 weights. Each token's input is rounded to FP8 too, with a scale of its own."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .elementwise import gated
from .fp8_ref import FP8, LARGEST, LEAST_SCALE, group_width
from .launch import await_inputs, early_start, is_hopper
from .operands import Linear, Norm


class Tile(NamedTuple):
    tokens: int
    outputs: int  # rows of the weight, of both halves if it is gated
    inputs: int  # at a time
    warps: int
    stages: int


# By the most tokens. Chosen to fit a Hopper's registers and shared memory, and not tuned.
TILES = {
    16: Tile(16, 64, 256, 4, 5),
    64: Tile(64, 64, 256, 4, 4),
    256: Tile(128, 64, 128, 8, 4),
    1 << 30: Tile(128, 256, 128, 8, 4),
}
_MODEST = Tile(32, 64, 64, 4, 3)
_BAND = 16  # tiles of tokens that go through the weight together, and stay in L2
_LARGEST, _LEAST_SCALE = tl.constexpr(LARGEST), tl.constexpr(LEAST_SCALE)


def product(
    x: Tensor,
    linear: Linear,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    onto: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """x: [tokens, inputs], which is normed first if there is a norm. Returns [tokens, outputs].

    With an activation, the first half of the outputs gates the second. With `onto`, scale times the result is added
    to that.
    """
    assert linear.scales is not None
    (tokens, inputs), outputs = x.shape, len(linear.weight) // (2 if activation else 1)
    group, early = group_width(inputs, linear.scales.shape[1]), early_start(x.device)
    values, scales = x.new_empty(tokens, inputs, dtype=FP8), x.new_empty(tokens, dtype=torch.float32)
    block = triton.next_power_of_2(inputs)
    _quantise[(tokens,)](
        x, x.stride(0), *(norm or (None, 0.0, 0.0)), values, scales, inputs, block,
        num_warps=min(max(block // 512, 1), 16), **early,
    )  # fmt: skip
    out = x.new_empty(tokens, outputs) if onto is None else onto
    tile = choose_tile(x.device, tokens, group, bool(activation))
    _matmul[(triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs, tile.outputs),)](
        values, scales, *linear, out, tokens, outputs, inputs, group, activation,
        None if onto is None else float(scale), tile.tokens, tile.outputs, tile.inputs, _BAND,
        num_warps=tile.warps, num_stages=tile.stages, **early,
    )  # fmt: skip
    return out


def choose_tile(device: torch.device, tokens: int, group: int, gated: bool) -> Tile:
    """Its outputs are those of the result."""
    tile = next(tile for most, tile in TILES.items() if tokens <= most) if is_hopper(device) else _MODEST
    # A gate doubles the sums that a thread holds, and so does a scale for each group.
    outputs = max(64, tile.outputs >> gated + bool(group))
    stages = tile.stages - (gated and tile.outputs == 64)
    return tile._replace(outputs=outputs, inputs=min(tile.inputs, group or tile.inputs), stages=stages)


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL).to(tl.float8e4nv)


@triton.jit
def _quantise(
    x: tl.tensor, STRIDE: tl.constexpr, gain: tl.tensor, eps: float, OFFSET: tl.constexpr,
    values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(EARLY)
    row = tl.load(x + token * STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
    if gain is not None:
        row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
        row *= tl.load(gain + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET
    scale = tl.maximum(tl.max(tl.abs(row)) / _LARGEST, _LEAST_SCALE)
    tl.store(values + token * WIDTH + columns, saturate(row / scale), columns < WIDTH)
    tl.store(scales + token, scale)


@triton.jit(do_not_specialize=["tokens"])
def _matmul(
    x: tl.tensor, of_tokens: tl.tensor, weight: tl.tensor, bias: tl.tensor, scales: tl.tensor, out: tl.tensor,
    tokens: int, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, ACTIVATION: tl.constexpr,
    ADDED: tl.constexpr, TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BAND: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """The weight is the left operand, which must have 64 rows for a Hopper's fast instructions; tokens need only 16."""
    ACROSS: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    band, within = tl.program_id(0) // (BAND * ACROSS) * BAND, tl.program_id(0) % (BAND * ACROSS)
    height = tl.minimum(tl.cdiv(tokens, TOKENS) - band, BAND)
    own_tokens = (band + within % height) * TOKENS + tl.arange(0, TOKENS)[None, :]
    own_rows = within // height * OUTPUTS + tl.arange(0, OUTPUTS)[:, None]
    # Beyond the last token or row, the last is computed again and not stored.
    token, row = tl.minimum(own_tokens, tokens - 1).to(tl.int64), tl.minimum(own_rows, N - 1).to(tl.int64)
    ks = tl.arange(0, INPUTS)[:, None]
    sums, ups = tl.zeros([OUTPUTS, TOKENS], tl.float32), tl.zeros([OUTPUTS, TOKENS], tl.float32)
    await_inputs(EARLY)
    for start in range(0, K, INPUTS):
        right = _load(x + token * K + ks + start, ks < K - start, K % INPUTS == 0)
        sums = _add_product(sums, weight, scales, row, right, start, K, GROUP, INPUTS)
        if ACTIVATION is not None:
            ups = _add_product(ups, weight, scales, row + N, right, start, K, GROUP, INPUTS)
    of_token = tl.load(of_tokens + token)
    result = _finish(sums, of_token, scales, bias, row, GROUP)
    if ACTIVATION is not None:
        result = gated(
            result, _finish(ups, of_token, scales, bias, row + N, GROUP), ACTIVATION == "gelu_tanh"
        )
    where, real = out + own_tokens.to(tl.int64) * N + own_rows, (own_tokens < tokens) & (own_rows < N)
    if ADDED is not None:
        result = result * ADDED + tl.load(where, real).to(tl.float32)
    tl.store(where, result, real)


@triton.jit
def _load(where: tl.tensor, real: tl.tensor, ALL: tl.constexpr) -> tl.tensor:
    return tl.load(where) if ALL else tl.load(where, real, 0.0)


@triton.jit
def _add_product(
    sums: tl.tensor, weight: tl.tensor, scales: tl.tensor, row: tl.tensor, right: tl.tensor, start: int,
    K: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    ks = tl.arange(0, INPUTS)[None, :]
    left = _load(weight + row * K + ks + start, ks < K - start, K % INPUTS == 0)
    if GROUP > 0:
        sums += tl.dot(left, right) * tl.load(scales + row * tl.cdiv(K, GROUP) + start // GROUP)
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def _finish(
    sums: tl.tensor,
    of_token: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tensor:
    sums *= of_token
    if GROUP == 0:
        sums *= tl.load(scales + row)
    if bias is not None:
        sums += tl.load(bias + row).to(tl.float32)
    return sums
