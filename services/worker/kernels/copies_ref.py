"""Copies between pages of the pool, in torch."""

from torch import Tensor


def copy_pages(words: Tensor, pairs: Tensor) -> None:
    """words: [page, words]. pairs: [pairs, 2 (from, to)]. Both are int64. A target is in no other pair."""
    words.index_copy_(0, pairs[:, 1], words.index_select(0, pairs[:, 0]))
