"""The gate and up products of many tokens, gated before they leave the registers. Needs Hopper's TMA."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .elementwise import gated
from .launch import multiprocessors

_TOKENS, _OUTPUTS, _INPUTS = 128, 128, 64  # of a tile; measured on an H200
_BAND = 16  # tiles of tokens that go through the weight together, and stay in L2


def gated_matmul(x: Tensor, weight: Tensor, gelu: bool = False) -> Tensor:
    """x: [tokens, inputs]. weight: [2 * outputs, inputs]. Returns [tokens, outputs].

    Inputs and outputs must be multiples of 16 bytes.
    """
    (tokens, inputs), outputs = x.shape, len(weight) // 2
    out = x.new_empty(tokens, outputs)
    tiles = triton.cdiv(tokens, _TOKENS) * triton.cdiv(outputs, _OUTPUTS)
    _gated_matmul[(min(tiles, multiprocessors(x.device)),)](
        TensorDescriptor.from_tensor(x, [_TOKENS, _INPUTS]),
        TensorDescriptor.from_tensor(weight.view(2, outputs, inputs), [2, _OUTPUTS, _INPUTS]),
        TensorDescriptor.from_tensor(out, [_TOKENS, _OUTPUTS]),
        tokens, outputs, inputs, _TOKENS, _OUTPUTS, _INPUTS, _BAND, gelu, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gated_matmul(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, tokens: int, N: tl.constexpr, K: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, BAND: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes tiles in turn, so that the loads of one overlap the store of the last."""
    down, across = tl.cdiv(tokens, TOKENS), tl.cdiv(N, OUTPUTS)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        band, within = tile // (BAND * across) * BAND, tile % (BAND * across)
        height = tl.minimum(down - band, BAND)
        row, column = (band + within % height) * TOKENS, within // height * OUTPUTS
        sums = tl.zeros([TOKENS, 2 * OUTPUTS], tl.float32)
        for start in range(0, K, INPUTS):
            weights = tl.reshape(weight.load([0, column, start]), 2 * OUTPUTS, INPUTS)
            sums = tl.dot(x.load([row, start]), tl.trans(weights), sums)
        gate, up = tl.split(tl.permute(tl.reshape(sums, TOKENS, 2, OUTPUTS), 0, 2, 1))
        out.store([row, column], gated(gate, up, GELU).to(out.dtype))
