"""Sends each matrix product to the kernel that is fastest for its number of tokens."""

import torch.nn.functional as F
from torch import Tensor

from . import linear_ref
from .elementwise import gate, rms_norm
from .launch import is_hopper
from .operands import Linear, Norm
from .products import Ending, Tiles, matmul, matvec

# Measured on an H100 in whole decode steps. Each entry serves up to its number of tokens; cuBLAS does the rest.
TUNED: dict[Ending, dict[int, Tiles]] = {
    "store": {1: Tiles(1, 8, 1024, 4, 1), 16: Tiles(16, 32, 256, 4, 4)},
    "gate": {1: Tiles(1, 8, 1024, 4, 1), 16: Tiles(16, 64, 128, 4, 4)},
    "add": {1: Tiles(1, 4, 1024, 4, 1), 16: Tiles(16, 32, 256, 4, 4)},
}


def norm_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    if tiles := _tiles(x, "store"):
        return _product(x, norm, linear, x.new_empty(len(x), len(linear.weight)), "store", tiles)
    return F.linear(rms_norm(x, norm), *linear)


def norm_gated_linear(x: Tensor, norm: Norm, linear: Linear) -> Tensor:
    if tiles := _tiles(x, "gate"):
        return _product(x, norm, linear, x.new_empty(len(x), len(linear.weight) // 2), "gate", tiles)
    return gate(F.linear(rms_norm(x, norm), *linear))


def add_linear(residual: Tensor, x: Tensor, linear: Linear) -> None:
    if tiles := _tiles(x, "add"):
        _product(x, None, linear, residual, "add", tiles)
    else:
        linear_ref.add_linear(residual, x, linear)


def _tiles(x: Tensor, ending: Ending) -> Tiles | None:
    if len(x) > 1 and not _fits(x):
        return None
    return next((tiles for most, tiles in TUNED[ending].items() if len(x) <= most), None)


def _fits(x: Tensor) -> bool:
    """Whether the tuned tiles fit in shared memory."""
    return is_hopper(x.device) and x.itemsize == 2


def _product(
    x: Tensor, norm: Norm | None, linear: Linear, out: Tensor, ending: Ending, tiles: Tiles
) -> Tensor:
    if tiles.tokens == 1:
        matvec(x, norm, linear, out, ending, tiles)
    else:
        matmul(rms_norm(x, norm) if norm else x, linear, out, ending, tiles)
    return out
