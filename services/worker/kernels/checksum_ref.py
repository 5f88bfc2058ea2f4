"""Page checksums on the host."""

import numpy as np
import torch
from torch import Tensor

SPREAD = 0x2545F4914F6CDD1D  # turns a word's position into its multiplier


def checksums(words: Tensor, pages: Tensor) -> Tensor:
    """Sum each page's words, each times an odd number that depends on its position, modulo 2**64.

    words: [page, word], int64. pages: [count]. Returns [count], int64.
    """
    unsigned = words.numpy().view(np.uint64)
    spread = np.arange(1, words.shape[1] + 1, dtype=np.uint64) * np.uint64(SPREAD)
    multipliers = (spread ^ (spread >> 29)) | 1
    # A product only carries upwards. Without the fold, two flipped top bits would cancel.
    sums = [np.dot(unsigned[page] ^ (unsigned[page] >> 32), multipliers) for page in pages.tolist()]
    return torch.from_numpy(np.array(sums, np.uint64).view(np.int64))
