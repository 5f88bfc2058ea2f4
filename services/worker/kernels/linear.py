"""Sends each matrix product to the kernel that is fastest for its number of tokens: ours or cuBLAS."""

import torch.nn.functional as F
from torch import Tensor

from . import fp8
from .elementwise import gate, rms_norm
from .gated_matmul import gated_matmul
from .launch import is_hopper
from .matvec import add_matvec, norm_matvec
from .operands import Linear, Norm

FUSED_GATE_TOKENS = 512  # fewer leave part of the card without a tile


def product(x: Tensor, linear: Linear) -> Tensor:
    if linear.scales is None:
        return F.linear(x, linear.weight, linear.bias)
    return norm_matvec(x, None, linear) if len(x) == 1 else fp8.product(x, linear)


def norm_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    if len(x) == 1:
        return norm_matvec(x, norm, linear)
    return product(rms_norm(x, norm), linear) if linear.scales is None else fp8.product(x, linear, norm=norm)


def norm_gated_linear(x: Tensor, norm: Norm, linear: Linear, activation: str = "silu") -> Tensor:
    gelu = activation == "gelu_tanh"
    if linear.scales is not None:
        if len(x) == 1:
            return gate(norm_matvec(x, norm, linear), gelu)
        return fp8.product(x, linear, norm=norm, activation=activation)
    aligned = linear.bias is None and not any(size % 16 for size in linear.weight.shape)
    if len(x) >= FUSED_GATE_TOKENS and aligned and _has_tma(x):
        return gated_matmul(rms_norm(x, norm), linear.weight, gelu)
    # For one token too: at this size, cuBLAS gains more over our matvec than two more launches cost.
    return gate(product(rms_norm(x, norm), linear), gelu)


def add_linear(residual: Tensor, x: Tensor, linear: Linear, scale: float = 1.0) -> None:
    if len(x) == 1:
        add_matvec(residual, x, linear, scale)
    elif linear.scales is not None:
        fp8.product(x, linear, onto=residual, scale=scale)
    else:
        residual.addmm_(x, linear.weight.T, alpha=scale)
        if linear.bias is not None:
            residual.add_(linear.bias, alpha=scale)


def _has_tma(x: Tensor) -> bool:
    return is_hopper(x.device) and x.itemsize == 2
