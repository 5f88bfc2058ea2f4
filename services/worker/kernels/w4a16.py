"""Sends each matmul of 4-bit weights to the kernel that is fastest for its number of tokens."""

from torch import Tensor

from . import invariance
from . import linear as unquantized
from . import w4a16_triton as portable
from .elementwise import rms_norm
from .experts_ref import Routes
from .hopper import w4a16 as hopper
from .operands import PLAIN, Epilogue, Matrix, Norm
from .w4a16_ref import PackedMatrix

reorder, reorder_pairs = portable.reorder, portable.reorder_pairs

# From this many tokens on, by whether hopper/w4a16.py suits, the weight is dequantized once and not for each tile.
MANY_TOKENS = {True: 2048, False: 257}
_LARGEST_COPY = 1 << 29  # weights; an LM head may have more


def linear(
    x: Tensor,
    matrix: PackedMatrix,
    norm: Norm | None = None,
    epilogue: Epilogue = PLAIN,
    out: Tensor | None = None,
) -> Tensor:
    x, rows = x.contiguous(), len(matrix.codes)
    many = len(x) >= MANY_TOKENS[hopper.suits(x, matrix)] and rows * x.shape[1] <= _LARGEST_COPY
    if many and not invariance.enabled():
        copy = Matrix(portable.dequantize(matrix, x.shape[1], x.dtype), matrix.bias)
        return unquantized.linear(x, copy, norm, epilogue, out)
    if out is None:
        out = x.new_empty(len(x), rows // (2 if epilogue.activation else 1))
    _multiply(x, norm, matrix, out, epilogue, None)
    return out


def grouped_matmul(
    x: Tensor, stack: PackedMatrix, routes: Routes, per_token: bool, activation: str | None
) -> Tensor:
    experts, rows, _ = stack.codes.shape
    out = x.new_empty(len(routes.weights) * routes.top, rows // (2 if activation else 1))
    if experts < routes.total and not per_token:
        out.zero_()
    _multiply(x, None, stack, out, Epilogue(activation), routes)
    return out


def _multiply(
    x: Tensor, norm: Norm | None, matrix: PackedMatrix, out: Tensor, epilogue: Epilogue, routes: Routes | None
) -> None:
    tuned = hopper.suits(x, matrix)
    if tuned and not invariance.enabled() and (config := hopper.choose_matvec(x, matrix, epilogue, routes)):
        hopper.matvec(x, norm, matrix, out, epilogue, config, routes)
    else:
        (hopper if tuned else portable).matmul(
            rms_norm(x, norm) if norm else x, matrix, out, epilogue, routes
        )
