"""Holds a model's tensors under their checkpoint names, on the device or offloaded to the host."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvbaton.checkpoint.quant_config import QuantConfig

from ..distributed.weight_shard import WeightShard
from ..kernels import packed
from ..quantization.base import LinearMethod
from ..quantization.formats import WeightFormats


class QuantizedWeight(NamedTuple):
    """A weight that a method holds as several tensors."""

    method: LinearMethod[Any]
    shape: tuple[int, ...]  # of the whole weight


class Parameters:
    """One rank's weights. They are updated and offloaded in place, so views of them stay valid."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, quant_configs: Sequence[QuantConfig] = ()
    ) -> None:
        self.device, self.dtype = device, dtype
        self.formats = WeightFormats(quant_configs, device)
        self.quantized: dict[str, QuantizedWeight] = {}
        self.named: dict[str, Tensor] = {}
        self.shards: dict[str, WeightShard] = {}  # of the tensors that this rank does not hold whole
        self.tied: dict[str, str] = {}  # from an alias to the name of its weight
        self.untied: dict[str, str] = {}  # pairs that the config ties, and the checkpoint does not
        self.transposed: set[str] = set()  # updates and reads have their last two dimensions swapped
        # The shapes of the checkpoint's weights that this rank does not hold.
        self.unused: dict[str, tuple[int, ...]] = {}
        self.packable: list[Tensor] = []  # matrices that a CPU multiplies faster from a packed copy
        self.on_device = True
        self.lock = threading.RLock()
        self._packed: list[Tensor] = []
        self._allocations: list[Tensor] = []
        self._host_copies: dict[int, Tensor] = {}  # by the id of their allocation

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self._allocations)

    @property
    def quantized_bytes(self) -> int:
        return sum(self.named[held].nbytes for name in self.quantized for held in self.held_names(name))

    def held_names(self, name: str) -> list[str]:
        """The tensors that hold a quantized weight."""
        method, shape = self.quantized[name]
        return list(method.held_shapes(name, shape))

    def whole_shape(self, name: str) -> tuple[int, ...] | None:
        """The unsharded shape of a tensor that an update may bring, whichever rank holds it."""
        shape = self._held_shape(self.tied.get(name, name))
        return (*shape[:-2], shape[-1], shape[-2]) if shape and name in self.transposed else shape

    def swapped(self, name: str, tensor: Tensor) -> Tensor:
        """A view in the layout of updates and reads if it is in ours, and the other way round."""
        return tensor.mT if name in self.transposed else tensor

    def _held_shape(self, name: str) -> tuple[int, ...] | None:
        if name in self.named:
            return self.shards[name].whole if name in self.shards else tuple(self.named[name].shape)
        if name in self.quantized:
            return self.quantized[name].shape
        if (weight := self.formats.weight_of(name)) and weight in self.unused:
            held = (method.held_shapes(weight, self.unused[weight]) for method in self.formats.methods)
            return next((shapes[name] for shapes in held if name in shapes), None)
        return self.unused.get(name)

    def local_tensors(self, name: str, whole: Tensor) -> dict[str, Tensor]:
        """What this rank keeps of an update's tensor: nothing, a shard, or a shard of each held tensor."""
        tensors = {name: (whole := self.swapped(name, whole))}
        if name in self.quantized:  # from the model's dtype, as at start-up
            whole = whole if whole.itemsize == 1 else whole.to(self.dtype)
            tensors = self.quantized[name].method.from_update(name, whole)
        return {
            each: self.shards[own].of(tensor) if own in self.shards else tensor
            for each, tensor in tensors.items()
            if (own := self.tied.get(each, each)) in self.named
        }

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        self._allocations.append(torch.empty(shape, device=self.device, dtype=dtype or self.dtype))
        return self._allocations[-1]

    @contextmanager
    def access(self, view: Tensor) -> Iterator[Tensor]:
        """Lock a view of an allocation. While the weights are offloaded, this yields its host copy."""
        with self.lock:
            copy = self._host_copies.get(id(view if view._base is None else view._base))
            yield view if copy is None else copy.as_strided(view.shape, view.stride(), view.storage_offset())

    def pack(self) -> None:
        """Renew the packed copies. Call this after the weights have changed."""
        if self._packed and self.on_device:
            with ThreadPoolExecutor(torch.get_num_threads()) as threads:
                list(threads.map(packed.pack, self._packed))

    def start_packing(self, free_bytes: int) -> None:
        """Keep packed copies from now on, unless they would take memory that the KV pool needs."""
        needed = sum(matrix.nbytes for matrix in self.packable) // 2
        suits = packed.AVAILABLE and self.device.type == "cpu" and self.dtype == torch.float32
        self._packed = self.packable[:] if suits and needed < free_bytes // 4 else []
        self.pack()

    def offload(self) -> None:
        """Move the weights to the host. Storages shrink in place, so every view is valid again after `reload`."""
        with self.lock:
            self.on_device = False
            for matrix in self._packed:
                packed.unpack(matrix)
            for each in self._allocations:
                if id(each) not in self._host_copies:
                    self._host_copies[id(each)] = each.to("cpu", copy=True)
                each.untyped_storage().resize_(0)

    def reload(self) -> None:
        """Undo `offload`. The host copies stay until `drop_host_copies`, so a failed wake-up is undone for free."""
        with self.lock:
            for each in self._allocations:
                each.untyped_storage().resize_(each.nbytes)
            for each in self._allocations:
                each.copy_(self._host_copies[id(each)])
            self.on_device = True
            self.pack()

    def drop_host_copies(self) -> None:
        with self.lock:
            self._host_copies.clear()
