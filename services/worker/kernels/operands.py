"""What the kernels and their references take, besides plain tensors."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

TILE_TOKENS = 128  # most queries in one tile of prefill attention
T = TypeVar("T")


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None  # [outputs]
    scales: Tensor | None = None  # of an FP8 weight, as in fp8_ref.py


class Epilogue(NamedTuple):
    """What becomes of a product."""

    activation: str | None = None  # by which the first half of the outputs gates the second
    added: float | None = None  # this many times it is added to what is there

    @property
    def kind(self) -> str:
        return "gated" if self.activation else "plain" if self.added is None else "added"


class Norm(NamedTuple):
    weight: Tensor  # [width]
    eps: float
    offset: float = 0.0  # added to the weight


class Rope(NamedTuple):
    rotations: Tensor | None  # [position, 2 (cos, sin), turned / 2], float32; a head's first dims are turned
    query_norm: Norm | None  # over each head, before the rotation
    key_norm: Norm | None
    gated: bool = False  # each query is followed by a gate of its size, which is left alone


@dataclass(frozen=True, eq=False)
class Batch:
    """A step's rows on the device, all int32. Rows of one token come first, and tiles cover the rest."""

    tokens: Tensor  # [tokens]; PENDING where the slot's last sampled token is meant
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    last: Tensor  # [rows], the index of each row's last token
    tiles: Tensor  # [tiles, 2]: index of the first token, and count, which is 0 in padding
    lengths: Tensor  # [singles], the context of each row of one token; 0 in padding
    # Each [rows]. A padding row has the spare slot, and 0 in the others. Rows with a length above come
    # first, and there row and token have the same index; the padding of `lengths` lies over other rows.
    row_slots: Tensor
    row_firsts: Tensor  # the index of the first token
    row_starts: Tensor  # its position
    row_sizes: Tensor
    row_chunks: Tensor  # the size of a row that tiles cover; 0 for one with a length
    page_table: Tensor  # [slot, page of the sequence]: the full lane, or that of `in_lane`
    tables: Tensor  # [lane, slot, page]

    def shared(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """`function(batch, *arguments)`, computed by the first layer of a step that asks for it."""
        if (key := (function, *arguments)) not in self._shared:
            self._shared[key] = function(self, *arguments)
        return self._shared[key]

    def in_group(self, group: int) -> "Batch":
        return self.shared(_in_group, group) if group else self

    @cached_property
    def _shared(self) -> dict[Hashable, Any]:
        return {}


def _in_group(batch: Batch, group: int) -> Batch:
    return replace(batch, page_table=batch.tables[group])


class StateRows(NamedTuple):
    """A layer's state. With `page, at = divmod(first + r, pool.shape[1])`, row r is `pool[table[slot, page], at]`."""

    pool: Tensor  # [page, rows of a page, *shape of a row]; only the pages are strided
    table: Tensor  # [slot, page of the state], int32
    first: int  # differs by layer, so a kernel must not be specialised on it
    rows: int

    def read(self, slots: Tensor) -> Tensor:
        """A copy, [slots, rows, *shape of a row]."""
        return self.pool[self._where(slots)]

    def write(self, slots: Tensor, values: Tensor) -> None:
        self.pool[self._where(slots)] = values.to(self.pool.dtype)

    def _where(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        rows = torch.arange(self.first, self.first + self.rows, device=slots.device)
        return self.table[slots[:, None], rows // self.pool.shape[1]].long(), rows % self.pool.shape[1]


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
