"""Quantizes the input of a matmul to FP8, with a scale for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .fp8_ref import FP8, LARGEST, LEAST_SCALE
from .hopper.fp8 import TILES
from .launch import await_inputs, early_start
from .operands import Norm

_LARGEST, _LEAST_SCALE = tl.constexpr(LARGEST), tl.constexpr(LEAST_SCALE)
# The values have room for a multiple of this many tokens, so that hopper/fp8.py can read whole tiles.
_PADDED = max(tile.tokens for tile in TILES)


def quantize(x: Tensor, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """x: [tokens, inputs], which is normed first if there is a norm. Returns the values, and scales [tokens]."""
    tokens, inputs = x.shape
    values = x.new_empty(triton.cdiv(tokens, _PADDED) * _PADDED, inputs, dtype=FP8)[:tokens]
    scales = x.new_empty(tokens, dtype=torch.float32)
    block = triton.next_power_of_2(inputs)
    _quantize[(tokens,)](
        x, x.stride(0), *(norm or (None, 0.0, 0.0)), values, scales, inputs, block,
        num_warps=min(max(block // 1024, 1), 16), **early_start(x.device),
    )  # fmt: skip
    return values, scales


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    return tl.clamp(x, -_LARGEST, _LARGEST, propagate_nan=tl.PropagateNan.ALL).to(tl.float8e4nv)


@triton.jit
def _quantize(
    x: tl.tensor, STRIDE: tl.constexpr, gain: tl.tensor, eps: float, OFFSET: tl.constexpr,
    values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if gain is not None:
        gains = tl.load(gain + columns, columns < WIDTH, 0.0).to(tl.float32) + OFFSET
    await_inputs(EARLY)
    row = tl.load(x + token * STRIDE + columns, columns < WIDTH, 0.0).to(tl.float32)
    if gain is not None:
        row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gains
    scale = tl.maximum(tl.max(tl.abs(row)) / _LARGEST, _LEAST_SCALE)
    tl.store(values + token * WIDTH + columns, saturate(row * (1 / scale)), columns < WIDTH)
    tl.store(scales + token, scale)
