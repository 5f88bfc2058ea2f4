"""How many ranks a worker has, and how they divide the model."""

from typing import Any, NamedTuple


class ParallelSizes(NamedTuple):
    """The tensor-, pipeline- and data-parallel sizes of one worker."""

    tp: int = 1
    pp: int = 1
    dp: int = 1

    @property
    def shards(self) -> int:
        """The ranks that hold one copy of the attention layers, and the pages of the same requests."""
        return self.tp * self.pp

    @property
    def ranks(self) -> int:
        return self.shards * self.dp

    @classmethod
    def of(cls, settings: Any, role: str = "") -> "ParallelSizes":
        """From a worker's settings, or for a role from those of `serve` or `pair`."""
        return cls(*(getattr(settings, f"{role}_{size}" if role else size, 1) for size in cls._fields))


def ranks_per_node(settings: Any) -> int:
    """Of a worker. Each node has a run of consecutive ranks, so TP ranks are the last to be on different nodes."""
    return ParallelSizes.of(settings).ranks // settings.nnodes
