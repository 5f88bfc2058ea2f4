"""The part of a weight that one rank holds."""

from typing import NamedTuple

import torch
from torch import Tensor


class WeightShard(NamedTuple):
    """Ranges along one dimension of a weight, which a rank holds concatenated."""

    whole: tuple[int, ...]  # the shape of the whole weight
    dim: int
    runs: tuple[range, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.whole[: self.dim], sum(map(len, self.runs)), *self.whole[self.dim + 1 :])

    def of(self, whole: Tensor) -> Tensor:
        """Copy the shard out of the whole weight."""
        return torch.cat([whole.narrow(self.dim, run.start, len(run)) for run in self.runs], self.dim)

    def into(self, whole: Tensor, own: Tensor) -> None:
        """Copy the shard `own` back into the whole weight."""
        for run, values in zip(self.runs, own.split(list(map(len, self.runs)), self.dim), strict=True):
            whole.narrow(self.dim, run.start, len(run)).copy_(values)


def stacked_shape(shards: dict[str, WeightShard]) -> tuple[int, ...]:
    """The shape of these shards, concatenated along their first dimension."""
    shapes = [shard.shape for shard in shards.values()]
    return sum(shape[0] for shape in shapes), *shapes[0][1:]


def split_stack(stack: Tensor, shards: dict[str, WeightShard]) -> dict[str, Tensor]:
    """Each shard's view of a tensor that holds them concatenated."""
    return dict(zip(shards, stack.split([shard.shape[0] for shard in shards.values()]), strict=True))
