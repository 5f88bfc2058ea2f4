"""The embedding and the head, whose rows the columns of a stage divide between them."""

import torch
from torch import Tensor

from ..model_loader.safetensors_reader import Part
from .build_context import BuildContext


class VocabParallelEmbedding:
    """All columns hold as many rows. Where that does not come out even, the last overlaps the one before."""

    def __init__(self, parts: BuildContext) -> None:
        self._parts, self._ranks, self._size = parts, parts.ranks, parts.count("vocab_size")
        self._each = -(-self._size // self._ranks.sizes.tp)
        self._first = self._ranks.column * self._each  # that it answers for
        start = min(self._first, self._size - self._each)
        self._rows = range(start, start + self._each)

    def load(self, name: str) -> Tensor:
        return self._parts.loader.part(name, Part((self._size, self._parts.hidden), 0, (self._rows,)))

    def look_up(self, table: Tensor, tokens: Tensor) -> Tensor:
        if self._each == self._size:
            return table.index_select(0, tokens)
        own = (tokens >= self._first) & (tokens < self._first + self._each)
        rows = table.index_select(0, torch.where(own, tokens - self._rows.start, 0))
        return self._ranks.sum(rows.mul_(own[:, None]))

    def join(self, logits: Tensor) -> Tensor:
        """[rows, the column's own] to [rows, vocabulary]"""
        if self._each == self._size:
            return logits
        *others, last = self._ranks.of_columns(logits)
        return torch.cat([*others, last[:, len(others) * self._each - self._size :]], 1)
