"""What the kernels and their references take, besides plain tensors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

TILE_TOKENS = 128  # most queries in one tile of prefill attention


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None  # [outputs]


class Norm(NamedTuple):
    weight: Tensor  # [width]
    eps: float


class Rope(NamedTuple):
    rotations: Tensor  # [position, 2 (cos, sin), dim / 2], float32
    query_norm: Norm | None  # over each head, before the rotation
    key_norm: Norm | None


@dataclass(frozen=True, eq=False)
class Batch:
    """A step's rows on the device, all int32. Rows of one token come first, and tiles cover the rest."""

    tokens: Tensor  # [tokens]; PENDING where the slot's last sampled token is meant
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    last: Tensor  # [rows], the index of each row's last token
    tiles: Tensor  # [tiles, 2]: index of the first token, and count, which is 0 in padding
    lengths: Tensor  # [singles], the context of each row of one token; 0 in padding
    page_table: Tensor  # [slot, page of the sequence]


RANK_BLOCK = 16  # ranks are padded with zeros to a multiple of this, the least that a dot takes


class Lora(NamedTuple):
    """Every adapter's change to one stacked product. The adapter in place p has index p - 1."""

    a: Tensor  # [adapters, parts, rank, inputs]
    b: Tensor  # [adapters, rank, outputs], scaled
    ranks: Tensor  # [adapters, at least parts], int32; 0 where a part is not adapted
    widths: tuple[int, ...]  # the outputs of each part; all but the first are equal


class LoraTiles(NamedTuple):
    """All but `stages` are powers of two."""

    tokens: int
    splits: int  # of the inputs, while shrinking
    inputs: int  # at a time
    stages: int
    outputs: int  # of a program, while expanding
    warps: int


LORA_TILES = {"few": LoraTiles(32, 4, 256, 3, 256, 8), "many": LoraTiles(64, 2, 128, 3, 128, 4)}
FEW_LORA_TOKENS = 1024


@dataclass(frozen=True, eq=False)
class Groups:
    """All of a batch's tokens, in tiles of one adapter each. Both tensors are int32, and -1 in padding."""

    places: Tensor  # [tiles]; 0 is no adapter
    order: Tensor  # [tiles, tiles.tokens], indices of tokens
    tiles: LoraTiles


# How one row is sampled. Kernels get an array of these as int32 [rows, DRAW_WORDS].
DRAW = np.dtype(
    [
        ("key", np.uint32, 2),  # a hash of the seed and the position
        ("slot", np.int32),  # negative if the row does not sample
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("penalised", np.int32),  # whether the slot's history is kept and applied
        ("bans_stops", np.int32),
        ("repetition", np.float32),
        ("frequency", np.float32),
        ("presence", np.float32),
    ]
)
DRAW_WORDS = DRAW.itemsize // 4

# A slot's history has one int32 for each token of the vocabulary: two flags, and a count above them.
IN_PROMPT, IS_STOP, ONE_OUTPUT = 1, 2, 4
