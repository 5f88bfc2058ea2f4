"""Sends each matrix product to the kernel that is fastest for its number of tokens: ours or cuBLAS."""

import torch.nn.functional as F
from torch import Tensor

from .elementwise import gate, rms_norm
from .gated_matmul import gated_matmul
from .launch import is_hopper
from .matvec import add_matvec, norm_matvec
from .operands import Linear, Norm

FUSED_GATE_TOKENS = 512  # fewer leave part of the card without a tile


def product(x: Tensor, linear: Linear) -> Tensor:
    return F.linear(x, *linear)


def norm_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    return norm_matvec(x, norm, linear) if len(x) == 1 else F.linear(rms_norm(x, norm), *linear)


def norm_gated_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    aligned = linear.bias is None and not any(size % 16 for size in linear.weight.shape)
    if len(x) >= FUSED_GATE_TOKENS and aligned and _has_tma(x):
        return gated_matmul(rms_norm(x, norm), linear.weight)
    # For one token too: at this size, cuBLAS gains more over our matvec than two more launches cost.
    return gate(F.linear(rms_norm(x, norm), *linear))


def add_linear(residual: Tensor, x: Tensor, linear: Linear) -> None:
    if len(x) == 1:
        add_matvec(residual, x, linear)
        return
    residual.addmm_(x, linear.weight.T)
    if linear.bias is not None:
        residual += linear.bias


def _has_tma(x: Tensor) -> bool:
    return is_hopper(x.device) and x.itemsize == 2
