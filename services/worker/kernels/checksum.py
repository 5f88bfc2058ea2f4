"""Page checksums at memory speed."""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import checksum_ref

_SPREAD = tl.constexpr(checksum_ref.SPREAD)
_BLOCK = 4096


def checksums(words: Tensor, pages: Tensor, spans: list[tuple[int, int]] | None = None) -> Tensor:
    sums = torch.zeros(len(pages), dtype=torch.int64, device=words.device)
    if not spans:
        _checksums[(len(pages), triton.cdiv(words.shape[1], _BLOCK))](
            words, pages, sums, words.shape[1], _BLOCK
        )
        return sums
    counts = [count for _, count in spans]
    table = pages.new_tensor(
        [(*span, before) for span, before in zip(spans, accumulate([0, *counts]), strict=False)]
    )
    grid = len(pages), triton.cdiv(max(counts), _BLOCK), len(spans)
    _span_checksums[grid](words, pages, table, sums, words.shape[1], _BLOCK)
    return sums


@triton.jit
def _checksums(
    words: tl.tensor, pages: tl.tensor, sums: tl.tensor, WORDS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    page = tl.load(pages + tl.program_id(0)).to(tl.int64)
    _add(sums, tl.load(words + page * WORDS + at, at < WORDS, 0), at)


@triton.jit
def _span_checksums(
    words: tl.tensor,
    pages: tl.tensor,
    spans: tl.tensor,
    sums: tl.tensor,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """spans: [spans, 3 (first word, count, words in the spans before)]"""
    at, span = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), spans + 3 * tl.program_id(2)
    first = tl.load(pages + tl.program_id(0)).to(tl.int64) * WORDS + tl.load(span)
    _add(sums, tl.load(words + first + at, at < tl.load(span + 1), 0), at + tl.load(span + 2))


@triton.jit
def _add(sums: tl.tensor, words: tl.tensor, positions: tl.tensor) -> None:
    word, spread = words.to(tl.uint64, bitcast=True), (positions + 1).to(tl.uint64) * _SPREAD
    total = tl.sum((word ^ (word >> 32)) * ((spread ^ (spread >> 29)) | 1))
    tl.atomic_add(sums + tl.program_id(0), total.to(tl.int64, bitcast=True), sem="relaxed")
