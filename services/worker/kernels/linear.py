"""Sends each matmul to the kernel that is fastest for its number of tokens: ours or cuBLAS."""

import torch
import torch.nn.functional as F
from torch import Tensor

from . import fp8, invariance, linear_ref, partition
from .elementwise import add, gate, rms_norm
from .hopper import fp8 as hopper_fp8
from .hopper import matmul as hopper
from .launch import is_hopper, multiprocessors
from .matmul import MatmulConfig, matmul
from .matmul_tma import TmaConfig, matmul_tma, suits
from .matvec import MatvecConfig, matvec
from .operands import PLAIN, Epilogue, Matrix, Norm

Config = MatvecConfig | MatmulConfig | TmaConfig | hopper.Tile | hopper_fp8.Tile | None  # None is cuBLAS
ANY = 1 << 30
# For a Hopper, by whether the weights are FP8 and by the epilogue, then by the largest number of tokens.
# `python -m benchmarks.tiles` chooses them. A few tokens in 16 bits go to hopper/matmul.py instead, where they can,
# and FP8 with block scales or a bias goes to hopper/fp8.py.
CONFIGS: dict[tuple[bool, str], dict[int, Config]] = {
    (False, "plain"): {1: MatvecConfig(4, 4096, 8), ANY: None},
    (False, "gated"): {1: MatvecConfig(8, 1024, 4), 384: None, ANY: TmaConfig(128, 256, 64, 8, 3)},
    (False, "added"): {1: MatvecConfig(4, 1024, 4), ANY: None},
    (True, "plain"): {
        1: MatvecConfig(8, 4096, 8),
        16: MatmulConfig(16, 64, 256, 4, 4),
        32: MatmulConfig(32, 64, 256, 4, 4),
        64: MatmulConfig(64, 64, 256, 4, 4),
        128: MatmulConfig(128, 64, 256, 4, 4),
        512: TmaConfig(128, 128, 128, 4, 5),
        ANY: TmaConfig(128, 256, 128, 8, 4),
    },
    (True, "gated"): {
        1: MatvecConfig(4, 4096, 4),
        16: MatmulConfig(16, 64, 256, 4, 4),
        32: MatmulConfig(32, 64, 256, 4, 4),
        64: MatmulConfig(64, 64, 128, 4, 5),
        128: TmaConfig(128, 256, 128, 8, 3),
        256: TmaConfig(128, 128, 128, 4, 5),
        ANY: TmaConfig(128, 256, 128, 8, 4),
    },
    (True, "added"): {
        1: MatvecConfig(8, 1024, 4, 128),
        16: MatmulConfig(16, 64, 256, 4, 6),
        64: MatmulConfig(32, 64, 256, 4, 6),
        128: MatmulConfig(64, 64, 256, 4, 6),
        256: MatmulConfig(128, 64, 256, 4, 4),
        512: TmaConfig(128, 128, 128, 4, 5),
        ANY: TmaConfig(128, 256, 128, 8, 3),
    },
}
# These fit any GPU and dtype.
_FALLBACK_MATVEC, _FALLBACK_MATMUL = MatvecConfig(4, 1024, 4), MatmulConfig(32, 64, 64, 4, 3)
_WITHOUT_TMA = MatmulConfig(128, 128, 128, 8, 4)  # for FP8 that suits neither kernel with TMA
# With batch invariance, these stand in for cuBLAS where it cannot keep the order. By the most outputs of all tokens.
IN_ORDER = {
    1 << 18: MatmulConfig(16, 64, 128, 4, 6),
    1 << 21: MatmulConfig(64, 64, 128, 4, 4),
    ANY << 30: MatmulConfig(128, 128, 64, 8, 4),
}
_LEAST_CUBLAS_ROWS = 1024


def choose_config(x: Tensor, matrix: Matrix, epilogue: Epilogue) -> Config:
    if not invariance.enabled():
        return _fastest_config(x, len(x), matrix, epilogue)
    # The tensor cores add a product's inputs in one order, whatever the tile. The matvec does not use them.
    if config := _fastest_config(x, max(len(x), 2), matrix, epilogue):
        return config
    # cuBLAS promises no order, so it gets only the kinds of size for which tests have checked it.
    rows, inputs = matrix.weight.shape
    usual = len(x) > hopper.HEIGHTS[-1] and rows >= _LEAST_CUBLAS_ROWS and not (rows % 16 or inputs % 16)
    if usual and epilogue.added in (None, 1):
        return None
    return next(config for most, config in IN_ORDER.items() if len(x) * rows <= most)


def _fastest_config(x: Tensor, tokens: int, matrix: Matrix, epilogue: Epilogue) -> Config:
    is_fp8 = matrix.scales is not None
    if not (is_hopper(x.device) and (is_fp8 or x.itemsize == 2)):
        return _FALLBACK_MATVEC if tokens == 1 else _FALLBACK_MATMUL if is_fp8 else None
    if tokens > 1 and (tile := hopper.choose_tile(x, matrix)):
        return tile
    if tokens > 1 and not suits(matrix) and hopper_fp8.suits(x, matrix):
        return hopper_fp8.choose_tile(tokens, len(matrix.weight), multiprocessors(x.device))
    # On a part of the GPU, cuBLAS's clusters of blocks leave multiprocessors idle.
    kind = "gated" if partition.current.get() and not is_fp8 and tokens > 1 else epilogue.kind
    config = next(config for most, config in CONFIGS[is_fp8, kind].items() if tokens <= most)
    if isinstance(config, TmaConfig) and not (suits(matrix) and x.itemsize == 2):
        return _WITHOUT_TMA if is_fp8 else None
    if isinstance(config, TmaConfig) and not is_fp8:
        # Where the weight has too few rows to fill the GPU, cuBLAS is faster, since it can split K.
        programs = -(-tokens // config.tokens) * len(matrix.weight) // config.rows
        return config if 3 * programs > multiprocessors(x.device) else None
    return config


def linear(
    x: Tensor, matrix: Matrix, norm: Norm | None = None, epilogue: Epilogue = PLAIN, out: Tensor | None = None
) -> Tensor:
    if (config := choose_config(x, matrix, epilogue)) is None:
        return _by_cublas(rms_norm(x, norm) if norm else x, matrix, epilogue, out)
    if out is None:
        out = x.new_empty(len(x), len(matrix.weight) // (2 if epilogue.activation else 1))
    if isinstance(config, MatvecConfig):
        matvec(x, norm, matrix, out, epilogue, config)
        return out
    token_scales = None
    if matrix.scales is not None:
        x, token_scales = fp8.quantize(x, norm)
    elif norm:
        x = rms_norm(x, norm)
    if isinstance(config, hopper.Tile):
        hopper.matmul(x, matrix, out, epilogue, config)
    elif isinstance(config, hopper_fp8.Tile):
        assert token_scales is not None
        hopper_fp8.matmul(x, token_scales, matrix, out, epilogue, config)
    elif isinstance(config, TmaConfig):
        matmul_tma(x, token_scales, matrix, out, epilogue, config)
    else:
        matmul(x, token_scales, matrix, out, epilogue, config)
    return out


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    if not invariance.enabled():
        return linear_ref.float32_linear(x, weight)
    out = x.new_empty(len(x), len(weight), dtype=torch.float32)
    matmul(x, None, Matrix(weight, None), out, PLAIN, next(iter(IN_ORDER.values())))
    return out


def _by_cublas(x: Tensor, matrix: Matrix, epilogue: Epilogue, out: Tensor | None) -> Tensor:
    if out is None or epilogue.added is None:
        whole = F.linear(x, matrix.weight, matrix.bias)
        return gate(whole, epilogue.activation) if epilogue.activation else whole
    if invariance.enabled():  # some of cuBLAS's kernels round a result before they add it, and some do not
        add(out, F.linear(x, matrix.weight, matrix.bias))
        return out
    out.addmm_(x, matrix.weight.T, alpha=epilogue.added)
    return out if matrix.bias is None else out.add_(matrix.bias, alpha=epilogue.added)
