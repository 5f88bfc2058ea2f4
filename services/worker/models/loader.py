"""Fills a store with a rank's part of the weights."""

import copy
from collections.abc import Mapping

import torch
from torch import Tensor

from ..kernels.operands import Linear
from ..ranks.collectives import Ranks
from .storage import Storage
from .store import Store
from .weights import Part, Weights


class Loader:
    """It stacks the matrices that share an input. Layers claim room in the pool from `storage`."""

    def __init__(
        self, weights: Weights, store: Store, page_size: int = 1, ranks: Ranks | None = None
    ) -> None:
        self.store, self.storage, self.ranks = store, Storage(page_size, store.dtype), ranks or Ranks()
        self._read_from(weights, listed=True)
        store.unused = weights.shapes()

    def beside(self, weights: Weights) -> "Loader":
        """For a draft. Its weights are in the same store, and updates do not know them."""
        other = copy.copy(self)
        other._read_from(weights, listed=False)
        return other

    def _read_from(self, weights: Weights, *, listed: bool) -> None:
        self._weights, self._listed, self._stored = weights, listed, set(weights.shapes())
        self._read: set[str] = set()
        self.stores_weights = bool(self._stored)

    def has(self, name: str) -> bool:
        return name in self._stored

    def unread(self) -> set[str]:
        return self._stored - self._read

    def stored(self, *spellings: str) -> str:
        """The first of these that starts the name of a stored weight; failing that, the first."""
        return next(
            (each for each in spellings if any(name.startswith(each) for name in self._stored)), spellings[0]
        )

    def linear(
        self,
        parent: str,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        rows: Mapping[str, tuple[range, ...]] | None = None,
        columns: range | None = None,
    ) -> Linear:
        """Sizes are the whole model's. This rank holds `rows` of some outputs, or `columns` of the inputs."""

        def part(name: str, *rest: int) -> Part:
            if columns is not None and rest:
                return Part((outputs[name], *rest), 1, (columns,))
            return Part((outputs[name], *rest), 0, (rows or {}).get(name, (range(outputs[name]),)))

        def stack(suffix: str, *rest: int) -> Tensor:
            return self._stack({f"{parent}{name}.{suffix}": part(name, *rest) for name in outputs})

        if bias and columns is not None and self.ranks.column:  # the ranks' results are summed
            self._read.update(f"{parent}{name}.bias" for name in outputs)
            bias = False
        self.store.matrices.append(weight := stack("weight", inputs))
        return Linear(weight, stack("bias") if bias else None)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(name, self.store.allocate(*shape, dtype=dtype))

    def part(self, name: str, part: Part, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(name, self.store.allocate(*part.shape, dtype=dtype), part)

    def fill(self, name: str, target: Tensor, part: Part | None = None) -> Tensor:
        """Load a weight into `target`, a contiguous part of what `store.allocate` gave."""
        part = part if part and part.shape != part.whole else None
        self._weights.fill(name, target, part)
        self._read.add(name)
        if self._listed:
            self.store.named[name] = target
            self.store.unused.pop(name, None)
            if part:
                self.store.parts[name] = part
        return target

    def _stack(self, parts: dict[str, Part]) -> Tensor:
        heights = [part.shape[0] for part in parts.values()]
        stack = self.store.allocate(sum(heights), *next(iter(parts.values())).shape[1:])
        for (name, part), target in zip(parts.items(), stack.split(heights), strict=True):
            self.fill(name, target, part)
        return stack
