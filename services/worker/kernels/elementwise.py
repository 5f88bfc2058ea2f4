"""The norm and the gate on their own, for matmuls that do not fuse them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, early_start
from .operands import Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """x: [tokens, width]"""
    out = torch.empty_like(x)
    _launch_norm(x, norm, out, None)
    return out


def add_norm(residual: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> None:
    _launch_norm(x, norm, residual, scale)


def _launch_norm(x: Tensor, norm: Norm, out: Tensor, added: float | None) -> None:
    block = triton.next_power_of_2(x.shape[1])
    warps = min(max(block // 512, 1), 16)
    _rms_norm[(len(x),)](x, *norm, out, added, x.shape[1], block, num_warps=warps, **early_start(x.device))


def add(residual: Tensor, x: Tensor) -> None:
    """Both are contiguous. Unlike torch's kernel, it lets the next one start early."""
    block = 4096
    _add[(triton.cdiv(x.numel(), block),)](
        residual, x, x.numel(), block, num_warps=8, **early_start(x.device)
    )


def gate(both: Tensor, activation: str = "silu") -> Tensor:
    """both: [tokens, 2 * width]. Returns silu(first half) * second half, or the same with GELU's tanh form."""
    tokens, width, block = len(both), both.shape[1] // 2, 2048
    out, gelu = both.new_empty(tokens, width), activation == "gelu_tanh"
    _gate[(tokens * triton.cdiv(width, block),)](both, out, width, block, gelu, **early_start(both.device))
    return out


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Float32 values that `dtype` can hold. The instruction that rounds a pair is much faster than that for one."""
    if dtype == tl.bfloat16:
        pair = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.uint32, True, 1
        )
        return pair.to(tl.float32, bitcast=True)
    else:
        return x.to(dtype).to(tl.float32)


@triton.jit
def gated(gate: tl.tensor, up: tl.tensor, GELU: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Both are first rounded to the output's type, so a gate gives the same bits within a matmul as after one."""
    gate, up = _rounded(gate, dtype), _rounded(up, dtype)
    # For a sigmoid in base 2. GELU's (1 + tanh(y)) / 2 is sigmoid(2 y).
    steepness = tl.fma(gate * gate, -0.1029432396, -2.3022081981) if GELU else -1.4426950409
    return gate / (1 + tl.exp2(gate * steepness)) * up


@triton.jit
def added(result: tl.tensor, SCALE: tl.constexpr, residual: tl.tensor) -> tl.tensor:
    """The result is rounded first, as it is where a kernel adds in memory, or where `add` follows cuBLAS."""
    return _rounded(result * SCALE, residual.dtype) + residual.to(tl.float32)


@triton.jit
def pairwise_sum(x: tl.tensor) -> tl.tensor:
    """The sums of the rows of x, as a column. `tl.sum` adds in an order that depends on how threads share a row."""
    for _ in tl.static_range(15):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, x.shape[0], x.shape[1] // 2, 2), 2)
    return x


@triton.jit
def _rms_norm(
    x: tl.tensor, weight: tl.tensor, eps: float, OFFSET: tl.constexpr, out: tl.tensor, ADDED: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    gain = tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    if OFFSET != 0:
        gain += OFFSET
    await_inputs(EARLY)
    row = tl.load(x + at, columns < WIDTH, 0.0).to(tl.float32)
    row = row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * gain
    if ADDED is not None:
        row = row * ADDED + tl.load(out + at, columns < WIDTH).to(tl.float32)
    tl.store(out + at, row, columns < WIDTH)


@triton.jit
def _add(residual: tl.tensor, x: tl.tensor, count: int, BLOCK: tl.constexpr, EARLY: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    result = tl.load(x + at, at < count).to(tl.float32)
    tl.store(residual + at, added(result, 1.0, tl.load(residual + at, at < count)), at < count)


@triton.jit
def _gate(
    both: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    blocks = tl.cdiv(WIDTH, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64) * WIDTH
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    gate = tl.load(both + 2 * row + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(both + 2 * row + WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row + columns, gated(gate, up, GELU, out.dtype.element_ty), columns < WIDTH)
