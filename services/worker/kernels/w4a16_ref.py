"""Matmuls of 4-bit weights and unquantized inputs (W4A16), in torch, and the layout that all 4-bit formats share.

A weight is a 4-bit *code* times the scale of its *group* of neighbouring inputs.

| kind  | a code stands for              | a scale is                                         |
| int4  | itself, less the group's zero  | of the model's dtype, and so is the zero behind it |
| mxfp4 | an e2m1 float                  | a byte: the exponent of a power of two, plus 127   |
| nvfp4 | an e2m1 float                  | a byte: an e4m3 float, times the row's own scale   |

A row's codes lie in runs of 32, as eight 16-bit words. Input 8j + i of a run is nibble j of word i. That is the order
in which a GPU thread feeds a tensor core, so one mask turns two words into a pair of operands.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import experts_ref, linear_ref
from .experts_ref import Routes
from .operands import PLAIN, Epilogue, Matrix, Norm

KINDS = "int4", "mxfp4", "nvfp4"
BLOCK = 128  # a row is padded to a multiple of this many inputs
SYMMETRIC_ZERO = 8
E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # the next eight codes are their negatives


class Coding(NamedTuple):
    """What the codes and scales of a matrix mean."""

    kind: str
    group: int  # 16, 32, 64 or 128
    zeros: bool = False  # whether int4 groups have zeros of their own, or else SYMMETRIC_ZERO


class PackedMatrix(NamedTuple):
    """A linear layer's 4-bit weights. For experts, each tensor has one more dimension in front."""

    coding: Coding
    codes: Tensor  # [outputs, padded inputs / 2], uint8
    scales: Tensor  # [outputs, groups], or with zeros [outputs, 2 * groups]
    row_scales: Tensor | None = None  # [outputs, 1], float32
    bias: Tensor | None = None  # [outputs]


def pack(codes: Tensor) -> Tensor:
    """From a byte for each code, in the order of the inputs."""
    nibbles = codes.unflatten(-1, (-1, 4, 8)).short().unbind(-2)
    words = nibbles[0] | nibbles[1] << 4 | nibbles[2] << 8 | nibbles[3] << 12
    return words.flatten(-2).contiguous().view(torch.uint8)


def unpack(packed: Tensor) -> Tensor:
    words = packed.view(torch.int16)
    # Eight codes are moved as one number, which is ten times as fast on a CPU.
    eights = [(words >> shift & 15).byte().view(torch.int64) for shift in (0, 4, 8, 12)]
    return torch.stack(eights, -1).view(torch.uint8).flatten(-2)


def decode(kind: str, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """The float32 weights of codes [..., groups, group], with scales and zeros [..., groups]."""
    if kind == "int4":
        return (
            codes.float().sub_(SYMMETRIC_ZERO if zeros is None else zeros[..., None]).mul_(scales[..., None])
        )
    values = torch.tensor([*E2M1, *(-each for each in E2M1)], device=codes.device)
    values = values.index_select(0, codes.flatten().int()).view(codes.shape)
    factors = scales.view(torch.float8_e8m0fnu if kind == "mxfp4" else torch.float8_e4m3fn).float()
    return values.mul_(factors[..., None])


def dequantize(matrix: PackedMatrix, inputs: int, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs]"""
    (kind, group, has_zeros), scales, zeros = matrix.coding, matrix.scales, None
    if has_zeros:
        scales, zeros = scales[..., ::2], scales[..., 1::2]
    weights = decode(kind, unpack(matrix.codes).unflatten(-1, (-1, group)), scales, zeros).flatten(-2)
    if matrix.row_scales is not None:
        weights *= matrix.row_scales
    return weights[..., :inputs].to(dtype)


def linear(
    x: Tensor,
    matrix: PackedMatrix,
    norm: Norm | None = None,
    epilogue: Epilogue = PLAIN,
    out: Tensor | None = None,
) -> Tensor:
    """As `linear_ref.linear`. x need not have the inputs that pad a row."""
    plain = Matrix(dequantize(matrix, x.shape[1], x.dtype), matrix.bias)
    return linear_ref.linear(x, plain, norm, epilogue, out)


def grouped_matmul(
    x: Tensor, stack: PackedMatrix, routes: Routes, per_token: bool, activation: str | None
) -> Tensor:
    """As `experts_ref.grouped_matmul`."""

    def weight_of(expert: int) -> Tensor:
        own = (
            None if each is None else each[expert] for each in (stack.codes, stack.scales, stack.row_scales)
        )
        return dequantize(PackedMatrix(stack.coding, *own), x.shape[1], x.dtype)  # type: ignore[arg-type]

    return experts_ref.by_expert(x, weight_of, stack.codes.shape[1], routes, per_token, activation)


def reorder(x: Tensor, order: Tensor, norm: Norm | None) -> Tensor:
    """x [tokens, inputs], after its RMSNorm if there is one, with the inputs that `order` lists (int32)."""
    return (linear_ref.rms_norm(x, norm) if norm else x).index_select(1, order)


def reorder_pairs(x: Tensor, orders: Tensor, routes: Routes, per_token: bool) -> Tensor:
    """A row for each pair, in its expert's order of `orders` [local experts, inputs]. It needs `routes.experts`."""
    assert routes.experts is not None
    own = (routes.experts - routes.local.start).clamp(0, len(orders) - 1)
    return (x.repeat_interleave(routes.top, 0) if per_token else x).gather(1, orders[own].long())
