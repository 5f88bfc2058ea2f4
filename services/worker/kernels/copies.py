"""Copies between pages of the pool, with no memory in between."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


def copy_pages(words: Tensor, pairs: Tensor) -> None:
    _copy_pages[(len(pairs), triton.cdiv(words.shape[1], _BLOCK))](words, pairs, words.shape[1], _BLOCK)


@triton.jit
def _copy_pages(words: tl.tensor, pairs: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    pair, at = pairs + 2 * tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(words + tl.load(pair) * WIDTH + at, at < WIDTH)
    tl.store(words + tl.load(pair + 1) * WIDTH + at, values, at < WIDTH)
