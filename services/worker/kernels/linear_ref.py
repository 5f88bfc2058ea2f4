"""Matrix products with the norm, activation or residual around them, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .fp8_ref import widen
from .operands import Linear, Norm
from .packed import packed

# For a batch of decode rows, oneDNN is up to twice as fast as MKL, which torch would choose.
_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_ONEDNN_TOKENS = range(4, 129) if _HAS_BOTH else range(0)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """x: [..., width]"""
    if x.dtype == torch.float32 and not norm.offset:
        return torch.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    wide = x.float()
    scale = (wide * wide).mean(-1, keepdim=True).add_(norm.eps).rsqrt_()
    if norm.offset:
        return (wide * scale * (norm.weight.float() + norm.offset)).to(x.dtype)
    return (wide * scale).to(x.dtype).mul_(norm.weight)


def add_norm(residual: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> None:
    """residual += scale * norm(x), both [tokens, width]"""
    residual.add_(rms_norm(x, norm), alpha=scale)


def norm_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    """x: [tokens, inputs]. Returns [tokens, outputs]."""
    return product(rms_norm(x, norm), linear)


def norm_gated_linear(x: Tensor, norm: Norm, linear: Linear, activation: str = "silu") -> Tensor:
    """x: [tokens, inputs]. The first half of the outputs gates the second: [tokens, outputs / 2]."""
    gate, up = norm_linear(x, norm, linear).chunk(2, dim=1)
    return (F.gelu(gate, approximate="tanh") if activation == "gelu_tanh" else F.silu(gate)).mul_(up)


def add_linear(residual: Tensor, x: Tensor, linear: Linear, scale: float = 1.0) -> None:
    """residual [tokens, outputs] += scale * linear(x [tokens, inputs])"""
    if (copy := packed(linear.weight)) and linear.bias is None:
        residual.add_(copy.times(x), alpha=scale * copy.scale)
    else:
        residual.add_(product(x, linear), alpha=scale)


def product(x: Tensor, linear: Linear) -> Tensor:
    if linear.scales is not None:
        return F.linear(x, widen(linear.weight, linear.scales).to(x.dtype), linear.bias)
    if copy := packed(linear.weight):
        out = copy.times(x).mul_(copy.factor)
        return out if linear.bias is None else out.add_(linear.bias)
    if len(x) in _ONEDNN_TOKENS and x.dtype == torch.float32:
        return F.linear(x.to_mkldnn(), linear.weight, linear.bias).to_dense()
    return F.linear(x, linear.weight, linear.bias)
