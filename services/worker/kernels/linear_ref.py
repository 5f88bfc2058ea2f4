"""Matrix products with the norm, activation or residual around them, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Linear, Norm


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """x: [..., width]"""
    wide = x.float()
    scale = (wide * wide).mean(-1, keepdim=True).add_(norm.eps).rsqrt_()
    return (wide * scale).to(x.dtype).mul_(norm.weight)


def norm_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    """x: [tokens, inputs]. Returns [tokens, outputs]."""
    return F.linear(rms_norm(x, norm), *linear)


def norm_gated_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    """x: [tokens, inputs]. The first half of the outputs gates the second: [tokens, outputs / 2]."""
    gate, up = norm_linear(x, norm, linear).chunk(2, dim=1)
    return F.silu(gate).mul_(up)


def add_linear(residual: Tensor, x: Tensor, linear: Linear) -> None:
    """residual [tokens, outputs] += linear(x [tokens, inputs])"""
    torch.addmm(residual, x, linear.weight.T, out=residual)
    if linear.bias is not None:
        residual += linear.bias
