"""Matmuls with the norm before them and the gate or the residual after them, in torch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .fp8_ref import dequantize
from .operands import PLAIN, Epilogue, Matrix, Norm
from .packed import packed

# For a batch of decode rows, oneDNN is up to twice as fast as MKL, which torch would choose.
_HAS_BOTH = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_ONEDNN_TOKENS = range(4, 129) if _HAS_BOTH else range(0)
_ONEDNN_STEP = 8  # it compiles a kernel for each number of rows, so they are padded to a multiple of this


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """x: [..., width]"""
    if x.dtype == torch.float32 and not norm.offset:
        return torch.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
    as_float = x.float()
    scale = (as_float * as_float).mean(-1, keepdim=True).add_(norm.eps).rsqrt_()
    if norm.offset:
        return (as_float * scale * (norm.weight.float() + norm.offset)).to(x.dtype)
    return (as_float * scale).to(x.dtype).mul_(norm.weight)


def add_norm(residual: Tensor, x: Tensor, norm: Norm, scale: float = 1.0) -> None:
    """residual += scale * norm(x), both [tokens, width]"""
    residual.add_(rms_norm(x, norm), alpha=scale)


def gate(both: Tensor, activation: str = "silu") -> Tensor:
    """both: [tokens, 2 * width]. Returns activation(first half) * second half."""
    first, second = both.chunk(2, dim=1)
    return (F.gelu(first, approximate="tanh") if activation == "gelu_tanh" else F.silu(first)).mul_(second)


def linear(
    x: Tensor, matrix: Matrix, norm: Norm | None = None, epilogue: Epilogue = PLAIN, out: Tensor | None = None
) -> Tensor:
    """Multiply x [tokens, inputs], after its RMSNorm if there is one, and apply the epilogue.

    Returns [tokens, outputs], or half as many outputs if the epilogue gates. One that adds does so to `out`.
    """
    if norm:
        x = rms_norm(x, norm)
    if out is None or epilogue.added is None:
        result = _matmul(x, matrix)
        return gate(result, epilogue.activation) if epilogue.activation else result
    if (copy := packed(matrix.weight)) and matrix.bias is None:
        return out.add_(copy.times(x), alpha=epilogue.added * copy.scale)
    return out.add_(_matmul(x, matrix), alpha=epilogue.added)


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """The product, which is not rounded to the type of its operands."""
    return F.linear(x.float(), weight.float())


def _matmul(x: Tensor, matrix: Matrix) -> Tensor:
    if matrix.scales is not None:
        return F.linear(x, dequantize(matrix.weight, matrix.scales).to(x.dtype), matrix.bias)
    if copy := packed(matrix.weight):
        out = copy.times(x).mul_(copy.factor)
        return out if matrix.bias is None else out.add_(matrix.bias)
    if len(x) in _ONEDNN_TOKENS and x.dtype == torch.float32:
        padded = F.pad(x, (0, 0, 0, -len(x) % _ONEDNN_STEP))
        return F.linear(padded.to_mkldnn(), matrix.weight, matrix.bias).to_dense()[: len(x)]
    return F.linear(x, matrix.weight, matrix.bias)
