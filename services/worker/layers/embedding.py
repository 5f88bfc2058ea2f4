"""The embedding and the LM head, whose rows are sharded over the TP ranks."""

import torch
from torch import Tensor

from ..distributed.weight_shard import WeightShard
from ..kernels.operands import Matrix
from .build_context import BuildContext
from .linear import Linear


class VocabParallelEmbedding:
    """Every TP rank holds equally many rows. If they do not divide evenly, the last shard overlaps the one before."""

    def __init__(self, ctx: BuildContext, width: int | None = None) -> None:
        self._ctx, self._ranks, self._size = ctx, ctx.ranks, ctx.count("vocab_size")
        self._each = -(-self._size // self._ranks.sizes.tp)
        self._first = self._ranks.tp_rank * self._each  # the first token that this rank looks up
        start = min(self._first, self._size - self._each)
        self._rows = range(start, start + self._each)
        self._shard = WeightShard((self._size, width or ctx.hidden), 0, (self._rows,))

    def load(self, name: str) -> Tensor:
        return self._ctx.loader.shard(name, self._shard)

    def head(self, name: str, tied: Tensor | None = None) -> Linear:
        """The LM head: the `tied` table, or else the weight `name`, which is quantized only if it is stored so."""
        loader = self._ctx.loader
        method, weights = (
            loader.stack({name: self._shard}) if tied is None else (loader.unquantized, Matrix(tied, None))
        )
        if method is loader.unquantized:
            loader.params.packable.append(weights.weight)
        return Linear(method, weights, {})

    def look_up(self, table: Tensor, tokens: Tensor) -> Tensor:
        if self._each == self._size:
            return table.index_select(0, tokens)
        own = (tokens >= self._first) & (tokens < self._first + self._each)
        rows = table.index_select(0, torch.where(own, tokens - self._rows.start, 0))
        return self._ranks.all_reduce_tp(rows.mul_(own[:, None]))

    def gather(self, logits: Tensor) -> Tensor:
        """All-gather [rows, this rank's tokens] to [rows, vocabulary]."""
        if self._each == self._size:
            return logits
        *others, last = self._ranks.all_gather_tp(logits)
        return torch.cat([*others, last[:, len(others) * self._each - self._size :]], 1)
