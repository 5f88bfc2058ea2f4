"""What the kernels and their references take, besides plain tensors."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from .lora_operands import LoraBatch

T = TypeVar("T")


class Matrix(NamedTuple):
    """A linear layer's weights as the kernels for unquantized and FP8 weights take them."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None  # [outputs]
    scales: Tensor | None = None  # of an FP8 weight, as in fp8_ref.py


class Epilogue(NamedTuple):
    """What is fused after a matmul."""

    activation: str | None = None  # with which the first half of the outputs gates the second
    added: float | None = None  # the result, times this, is added to the residual

    @property
    def kind(self) -> str:
        return "gated" if self.activation else "plain" if self.added is None else "added"


PLAIN = Epilogue()


class Norm(NamedTuple):
    """An RMSNorm."""

    weight: Tensor  # [width]
    eps: float
    offset: float = 0.0  # added to the weight


class Rope(NamedTuple):
    """What happens to queries and keys before attention."""

    rotations: Tensor | None  # [position, 2 (cos, sin), rope dim / 2], float32; for a head's first dims
    query_norm: Norm | None  # over each head, before the rotation
    key_norm: Norm | None
    gated: bool = False  # each query is followed by a gate of its size, which is left alone
    axes: Tensor | None = None  # of M-RoPE: [rope dim / 2], int32, the `rope_offsets` that each pair follows
    normed_values: bool = False  # values are normed as keys are, but have no weight
    # The projections after the queries. With 1 it gives both keys and values. With 0 nothing is stored.
    projections: int = 2
    kv_scales: tuple[float, float] = 1.0, 1.0  # an FP8 pool gets keys and values divided by these


class BatchShape(NamedTuple):
    """The sizes of a batch, padding included. Batches of one shape lie at the same addresses."""

    tokens: int
    rows: int
    decodes: int  # the leading rows of one token
    prefills: int  # the other rows

    @classmethod
    def of(cls, sizes: list[int]) -> "BatchShape":
        """The shape of rows with these numbers of tokens."""
        decodes = next((row for row, size in enumerate(sizes) if size > 1), len(sizes))
        return cls(sum(sizes), len(sizes), decodes, len(sizes) - decodes)


@dataclass(frozen=True, eq=False)
class Batch:
    """A step's inputs on the device, all int32. A *row* is one sequence's tokens in the step.

    Decode rows have one token and come first, so such a row and its token have the same index. Prefill rows follow.
    """

    tokens: Tensor  # [tokens]; PENDING where the slot's last sampled token is meant
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    last: Tensor  # [rows], the index of each row's last token
    lengths: (
        Tensor  # [decodes], each decode row's context length; 0 in padding, which may overlap prefill rows
    )
    # Each [rows]. A padding row has the spare slot, and 0 in the others.
    row_slots: Tensor
    row_firsts: Tensor  # the index of the first token
    row_starts: Tensor  # its position
    row_sizes: Tensor
    row_chunks: Tensor  # the size of a prefill row; 0 for a decode row
    page_table: Tensor  # [slot, page of the sequence], of the full-attention group or that of `in_group`
    tables: Tensor  # [KV cache group, slot, page]
    has_prefill: bool  # whether the shape has prefill rows, if only as padding
    metadata: Any  # the attention back end's own
    lora: LoraBatch | None = None
    # With M-RoPE, [tokens, 3]: added to `positions`, they give a token's time, row and column.
    rope_offsets: Tensor | None = None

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


# How one row is sampled. Kernels get an array of these as int32 [rows, SAMPLING_WORDS].
SAMPLING_ROW = np.dtype(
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
SAMPLING_WORDS = SAMPLING_ROW.itemsize // 4

# A slot's history has one int32 for each token of the vocabulary: two flags, and a count above them.
IN_PROMPT, IS_STOP, ONE_OUTPUT = 1, 2, 4
