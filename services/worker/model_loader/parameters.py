"""Holds a model's tensors: by their names in the checkpoint, on the device or parked on the host."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

from ..kernels import packed
from ..kernels.fp8_ref import FP8
from ..quantization.fp8 import SCALE, quantise_weight, scale_shape
from .safetensors_reader import Part


class Parameters:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.group: int | None = None  # inputs that share a scale, if any weights are FP8; 0 is a whole row
        self.named: dict[str, Tensor] = {}
        self.parts: dict[str, Part] = {}  # of those that this rank does not hold whole
        self.tied: dict[str, str] = {}  # other names of some weights
        self.untied: dict[str, str] = {}  # pairs that the config ties, and the checkpoint does not
        self.unused: dict[
            str, tuple[int, ...]
        ] = {}  # the shapes of the checkpoint's others, and other ranks'
        self.matrices: list[Tensor] = []  # allocations that `product` multiplies by
        self.on_device = True
        self.lock = threading.RLock()
        self._packing: list[Tensor] = []
        self._stacks: list[Tensor] = []
        self._parked: dict[int, Tensor] = {}  # host copies, by the id of their stack

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self._stacks)

    @property
    def fp8_bytes(self) -> int:
        return sum(stack.nbytes for stack in self._stacks if stack.dtype == FP8)

    def whole_shape(self, name: str) -> tuple[int, ...] | None:
        name = self.tied.get(name, name)
        if self.group is not None and (of := name.removesuffix(SCALE)) in self.unused and of != name:
            return scale_shape(self.unused[of], self.group)
        if name not in self.named:
            return self.unused.get(name)
        return self.parts[name].whole if name in self.parts else tuple(self.named[name].shape)

    def is_fp8(self, name: str) -> bool:
        return name in self.named and self.named[name].dtype == FP8

    def own_parts(self, name: str, whole: Tensor) -> dict[str, Tensor]:
        """What this rank holds of a weight that has the right shape: nothing, a part, or that and its scales."""
        if self.is_fp8(name) and whole.dtype != FP8:
            # On the host: the pool leaves no room for a second model.
            values, scales = quantise_weight(whole, self.group or 0, torch.device("cpu"))
            return self.own_parts(name, values) | self.own_parts(name + SCALE, scales)
        if (own := self.tied.get(name, name)) not in self.named:
            return {}
        return {name: self.parts[own].of(whole) if own in self.parts else whole}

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

    def pack(self) -> None:
        """Call this once the weights are loaded, and after they have changed."""
        if self._packing and self.on_device:
            with ThreadPoolExecutor(torch.get_num_threads()) as threads:
                list(threads.map(packed.pack, self._packing))

    def start_packing(self, free_bytes: int) -> None:
        """Of the matrices so far. The copies speed a CPU up, but are not worth the room that the pool needs."""
        needed = sum(matrix.nbytes for matrix in self.matrices) // 2
        suits = packed.AVAILABLE and self.device.type == "cpu" and self.dtype == torch.float32
        self._packing = self.matrices[:] if suits and needed < free_bytes // 4 else []
        self.pack()

    def park(self) -> None:
        """Free the device's memory. Storages shrink in place, so every view is valid again after `fetch`."""
        with self.lock:
            self.on_device = False
            for matrix in self._packing:
                packed.unpack(matrix)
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
            self.pack()

    def unpark(self) -> None:
        with self.lock:
            self._parked.clear()
