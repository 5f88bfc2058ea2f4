"""Page checksums on the host."""

import numpy as np
import torch
from torch import Tensor

SPREAD = 0x2545F4914F6CDD1D  # turns a word's position into its multiplier


def checksums(words: Tensor, pages: Tensor, spans: list[tuple[int, int]] | None = None) -> Tensor:
    """Sum each page's words, each times an odd number that depends on its position, modulo 2**64.

    words: [page, word], int64. pages: [count]. Returns [count], int64.
    With `spans`, each a first word and a count, a page stands for just those words, one span after another.
    """
    unsigned = words.numpy().view(np.uint64)
    at = np.concatenate([np.arange(first, first + count) for first, count in spans]) if spans else slice(None)
    rows = (unsigned[page, at] for page in pages.tolist())
    width = sum(count for _, count in spans) if spans else words.shape[1]
    spread = np.arange(1, width + 1, dtype=np.uint64) * np.uint64(SPREAD)
    multipliers = (spread ^ (spread >> 29)) | 1
    # A product only carries upwards. Without the fold, two flipped top bits would cancel.
    sums = [np.dot(row ^ (row >> 32), multipliers) for row in rows]
    return torch.from_numpy(np.array(sums, np.uint64).view(np.int64))
