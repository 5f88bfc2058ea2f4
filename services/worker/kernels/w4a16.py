"""Sends each matmul of 4-bit weights to the kernel that is fastest for its number of tokens."""

from torch import Tensor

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
    tuned, rows = hopper.suits(x, matrix), len(matrix.codes)
    if len(x) >= MANY_TOKENS[tuned] and rows * x.shape[1] <= _LARGEST_COPY:
        copy = Matrix(portable.dequantize(matrix, x.shape[1], x.dtype), matrix.bias)
        return unquantized.linear(x, copy, norm, epilogue, out)
    if out is None:
        out = x.new_empty(len(x), rows // (2 if epilogue.activation else 1))
    if tuned and (config := hopper.choose_matvec(x, matrix, epilogue)):
        hopper.matvec(x, norm, matrix, out, epilogue, config)
    else:
        (hopper if tuned else portable).matmul(rms_norm(x, norm) if norm else x, matrix, out, epilogue)
    return out


def grouped_matmul(x: Tensor, stack: PackedMatrix, routes: Routes, per_token: bool, gated: bool) -> Tensor:
    experts, rows, _ = stack.codes.shape
    out = x.new_empty(len(routes.weights) * routes.top, rows // (1 + gated))
    if experts < routes.total and not per_token:
        out.zero_()
    kernels = hopper if hopper.suits(x, stack) else portable
    kernels.matmul(x, stack, out, Epilogue("silu" if gated else None), routes, routes.top if per_token else 1)
    return out
