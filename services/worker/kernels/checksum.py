"""Page checksums at memory speed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import checksum_ref

_SPREAD = tl.constexpr(checksum_ref.SPREAD)
_BLOCK = 4096


def checksums(words: Tensor, pages: Tensor) -> Tensor:
    sums = torch.zeros(len(pages), dtype=torch.int64, device=words.device)
    _checksums[(len(pages), triton.cdiv(words.shape[1], _BLOCK))](words, pages, sums, words.shape[1], _BLOCK)
    return sums


@triton.jit
def _checksums(
    words: tl.tensor, pages: tl.tensor, sums: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    page = tl.load(pages + tl.program_id(0)).to(tl.int64)
    word = tl.load(words + page * WORDS + at, at < WORDS, 0).to(tl.uint64, bitcast=True)
    spread = (at + 1).to(tl.uint64) * _SPREAD
    total = tl.sum((word ^ (word >> 32)) * ((spread ^ (spread >> 29)) | 1))
    tl.atomic_add(sums + tl.program_id(0), total.to(tl.int64, bitcast=True), sem="relaxed")
