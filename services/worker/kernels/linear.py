"""Sends each matrix product to the kernel that is fastest for its number of tokens: ours or cuBLAS."""

import torch.nn.functional as F
from torch import Tensor

from . import fp8
from .elementwise import gate, rms_norm
from .launch import is_hopper, multiprocessors
from .matmul import Tile, matmul
from .matmul_tma import TmaTile, matmul_tma, suits
from .matvec import Strip, matvec
from .operands import Epilogue, Linear, Norm

Way = Strip | Tile | TmaTile | None  # None is cuBLAS
ANY = 1 << 30
# For a Hopper, by whether the weights are FP8 and how the product ends, then by the most tokens.
# `python -m benchmarks.tiles` chose them on an H100.
WAYS: dict[tuple[bool, str], dict[int, Way]] = {
    (False, "plain"): {
        1: Strip(4, 4096, 8),
        16: Tile(16, 64, 128, 4, 4),
        32: Tile(32, 64, 128, 4, 4),
        64: Tile(64, 64, 128, 4, 4),
        128: TmaTile(128, 64, 64, 4, 6),
        ANY: None,
    },
    (False, "gated"): {
        1: Strip(8, 1024, 4),
        16: Tile(16, 64, 128, 4, 6),
        32: Tile(32, 64, 128, 4, 6),
        64: Tile(64, 64, 128, 4, 6),
        128: TmaTile(128, 64, 64, 4, 6),
        256: TmaTile(128, 128, 64, 8, 5),
        ANY: TmaTile(128, 256, 64, 8, 3),
    },
    (False, "added"): {
        1: Strip(4, 1024, 4),
        16: Tile(16, 64, 128, 4, 6),
        64: Tile(32, 64, 128, 4, 6),
        ANY: None,
    },
    (True, "plain"): {
        1: Strip(8, 4096, 8),
        16: Tile(16, 64, 256, 4, 4),
        32: Tile(32, 64, 256, 4, 4),
        64: Tile(64, 64, 256, 4, 4),
        128: Tile(128, 64, 256, 4, 4),
        512: TmaTile(128, 128, 128, 4, 5),
        ANY: TmaTile(128, 256, 128, 8, 4),
    },
    (True, "gated"): {
        1: Strip(4, 4096, 4),
        16: Tile(16, 64, 256, 4, 4),
        32: Tile(32, 64, 256, 4, 4),
        64: Tile(64, 64, 128, 4, 5),
        128: TmaTile(128, 256, 128, 8, 3),
        256: TmaTile(128, 128, 128, 4, 5),
        ANY: TmaTile(128, 256, 128, 8, 4),
    },
    (True, "added"): {
        1: Strip(8, 1024, 4),
        16: Tile(16, 64, 256, 4, 6),
        64: Tile(32, 64, 256, 4, 6),
        128: Tile(64, 64, 256, 4, 6),
        256: Tile(128, 64, 256, 4, 4),
        512: TmaTile(128, 128, 128, 4, 5),
        ANY: TmaTile(128, 256, 128, 8, 3),
    },
}
_MODEST_STRIP, _MODEST_TILE = Strip(4, 1024, 4), Tile(32, 64, 64, 4, 3)  # fit any card and number type
_WITHOUT_TMA = Tile(128, 128, 128, 8, 4)  # for FP8


def product(x: Tensor, linear: Linear) -> Tensor:
    return _multiply(x, None, linear, Epilogue())


def norm_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    return _multiply(x, norm, linear, Epilogue())


def norm_gated_linear(x: Tensor, norm: Norm, linear: Linear, activation: str = "silu") -> Tensor:
    return _multiply(x, norm, linear, Epilogue(activation))


def add_linear(residual: Tensor, x: Tensor, linear: Linear, scale: float = 1.0) -> None:
    _multiply(x, None, linear, Epilogue(added=float(scale)), residual)


def choose_way(x: Tensor, linear: Linear, epilogue: Epilogue) -> Way:
    narrow, tokens = linear.scales is not None, len(x)
    if not (is_hopper(x.device) and (narrow or x.itemsize == 2)):
        return _MODEST_STRIP if tokens == 1 else _MODEST_TILE if narrow else None
    way = next(way for most, way in WAYS[narrow, epilogue.kind].items() if tokens <= most)
    if isinstance(way, TmaTile) and not (suits(linear) and x.itemsize == 2):
        return _WITHOUT_TMA if narrow else None
    if isinstance(way, Tile | TmaTile) and not narrow:
        # cuBLAS can divide the inputs, where the rows are too few to fill the card.
        programs = -(-tokens // way.tokens) * len(linear.weight) // way.rows
        return way if 3 * programs > multiprocessors(x.device) else None
    return way


def _multiply(
    x: Tensor, norm: Norm | None, linear: Linear, epilogue: Epilogue, out: Tensor | None = None
) -> Tensor:
    if (way := choose_way(x, linear, epilogue)) is None:
        return _by_cublas(rms_norm(x, norm) if norm else x, linear, epilogue, out)
    if out is None:
        out = x.new_empty(len(x), len(linear.weight) // (2 if epilogue.activation else 1))
    if isinstance(way, Strip):
        matvec(x, norm, linear, out, epilogue, way)
        return out
    of_tokens = None
    if linear.scales is not None:
        x, of_tokens = fp8.quantise(x, norm)
    elif norm:
        x = rms_norm(x, norm)
    if isinstance(way, TmaTile):
        matmul_tma(x, of_tokens, linear, out, epilogue, way)
    else:
        matmul(x, of_tokens, linear, out, epilogue, way)
    return out


def _by_cublas(x: Tensor, linear: Linear, epilogue: Epilogue, out: Tensor | None) -> Tensor:
    if out is None or epilogue.added is None:
        whole = F.linear(x, linear.weight, linear.bias)
        return gate(whole, epilogue.activation == "gelu_tanh") if epilogue.activation else whole
    out.addmm_(x, linear.weight.T, alpha=epilogue.added)
    return out if linear.bias is None else out.add_(linear.bias, alpha=epilogue.added)
