"""How our attention kernels divide a batch.

A *decode row* has one token. A decode kernel takes all of them, and finds their contexts in `Batch.lengths`.
A *prefill row* has more, and is cut into *tiles* of at most TILE_TOKENS consecutive queries. A prefill kernel runs
a program for each tile, so a long prompt fills the GPU and the grid does not depend on the rows' lengths.
"""

from typing import NamedTuple

from torch import Tensor

TILE_TOKENS = 128


class TileMetadata(NamedTuple):
    """The `Batch.metadata` of the Triton and torch back ends."""

    tiles: Tensor  # [tiles, 2], int32: the index of the first token, and the count, which is 0 in padding
