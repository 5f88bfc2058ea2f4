"""Holds a model's tensors: by their names in the checkpoint, on the device or parked on the host."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..kernels.operands import Linear
from .storage import Storage
from .weights import Weights


class Store:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.named: dict[str, Tensor] = {}
        self.tied: dict[str, str] = {}  # other names of some weights
        self.unused: dict[str, tuple[int, ...]] = {}  # the shapes of what the checkpoint has besides
        self.on_device = True
        self.lock = threading.RLock()
        self._stacks: list[Tensor] = []
        self._parked: dict[int, Tensor] = {}  # host copies, by the id of their stack

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self._stacks)

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self._stacks.append(torch.empty(shape, device=self.device, dtype=dtype or self.dtype))
        return self._stacks[-1]

    @contextmanager
    def reach(self, view: Tensor) -> Iterator[Tensor]:
        """A view of an allocation, or the same part of its host copy while it is parked."""
        with self.lock:
            parked = self._parked.get(id(view if view._base is None else view._base))
            yield (
                view
                if parked is None
                else parked.as_strided(view.shape, view.stride(), view.storage_offset())
            )

    def park(self) -> None:
        """Free the device's memory. Storages shrink in place, so every view is valid again after `fetch`."""
        with self.lock:
            self.on_device = False
            for stack in self._stacks:
                if id(stack) not in self._parked:
                    self._parked[id(stack)] = stack.to("cpu", copy=True)
                stack.untyped_storage().resize_(0)

    def fetch(self) -> None:
        """Undo `park`. The host copies stay in force until `unpark`, so that parking again costs nothing."""
        with self.lock:
            for stack in self._stacks:
                stack.untyped_storage().resize_(stack.nbytes)
            for stack in self._stacks:
                stack.copy_(self._parked[id(stack)])
            self.on_device = True

    def unpark(self) -> None:
        with self.lock:
            self._parked.clear()


class Loader:
    """Fills a store, and stacks the matrices that share an input. Layers claim room in the pool from `storage`."""

    def __init__(self, weights: Weights, store: Store, page_size: int = 1) -> None:
        self.store, self.storage = store, Storage(page_size, store.dtype)
        self._weights = weights
        store.unused = weights.shapes()

    def stored(self, *spellings: str) -> str:
        """The first of these that starts the name of a stored weight; failing that, the first."""
        names = self.store.unused.keys() | self.store.named.keys()
        return next(
            (each for each in spellings if any(name.startswith(each) for name in names)), spellings[0]
        )

    def linear(self, parent: str, outputs: dict[str, int], inputs: int, bias: bool = False) -> Linear:
        def stack(suffix: str, *rest: int) -> Tensor:
            return self._stack({f"{parent}{name}.{suffix}": size for name, size in outputs.items()}, *rest)

        return Linear(stack("weight", inputs), stack("bias") if bias else None)

    def tensor(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.fill(name, self.store.allocate(*shape, dtype=dtype))

    def fill(self, name: str, target: Tensor) -> Tensor:
        """Load a weight into `target`, a contiguous part of what `store.allocate` gave."""
        self._weights.fill(name, target)
        self.store.named[name] = target
        self.store.unused.pop(name, None)
        return target

    def _stack(self, parts: dict[str, int], *rest: int) -> Tensor:
        stack = self.store.allocate(sum(parts.values()), *rest)
        for name, target in zip(parts, stack.split(list(parts.values())), strict=True):
            self.fill(name, target)
        return stack
