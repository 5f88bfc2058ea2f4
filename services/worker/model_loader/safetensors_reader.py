"""Where weights come from: safetensors files, or a seeded generator."""

import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ..distributed.weight_shard import WeightShard
from ..quantization.base import check_shape
from ..quantization.formats import WeightFormats
from .transposed import is_transposed

_UPLOAD_BYTES = 64 << 20


class Weights(Protocol):
    """A source of a model's weights."""

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        """The tensors as they are on disk, if any are."""

    def fill(self, name: str, target: Tensor, shard: WeightShard | None = None) -> None:
        """Write a weight, or a shard of it, unquantized into `target`, whose shape is what the config implies."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every stored weight. Auxiliary tensors such as scales are left out."""

    def differ(self, one: str, other: str) -> bool:
        """Whether both are stored, with different values."""

    def identity(self) -> str:
        """Where the values come from. For stored weights, the worker replaces this with the files' digest."""


class SafetensorsFiles(Mapping[str, Tensor]):
    """The tensors of a checkpoint's files, memory-mapped on demand."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder, self._config = checkpoint.folder, checkpoint.config
        self._files: dict[str, Any] = {}  # by tensor name
        for path in checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the weights in {self._folder} lack {name}")
        tensor = self._files[name].get_tensor(name)
        return tensor.mT if is_transposed(self._config, name, self._stored_shape) else tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def shape(self, name: str) -> tuple[int, ...]:
        shape = self._stored_shape(name)
        return (
            (shape[0], shape[2], shape[1]) if is_transposed(self._config, name, self._stored_shape) else shape
        )

    def _stored_shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._files[name].get_slice(name).get_shape())


class StoredWeights:
    """The weights of a checkpoint on disk."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.tensors = SafetensorsFiles(checkpoint)
        self._formats = WeightFormats(checkpoint.quant_configs, torch.device("cpu"))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes.copy()

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        plain = {name: self.tensors.shape(name) for name in self.tensors if not self._formats.weight_of(name)}
        return plain | self._formats.packed_shapes(self.tensors)

    def fill(self, name: str, target: Tensor, shard: WeightShard | None = None) -> None:
        stored = self._formats.dequantize(name, self.tensors)
        check_shape(name, stored.shape, shard.whole if shard else target.shape)
        target.copy_(_upload(shard.of(stored) if shard else stored, target.device))

    def differ(self, one: str, other: str) -> bool:
        if one not in self.tensors or other not in self.tensors:
            return False
        return not same_values(self.tensors[one], self.tensors[other])

    def identity(self) -> str:
        return "stored"


def same_values(one: Tensor, other: Tensor) -> bool:
    return one is other or torch.equal(one, other.to(one.dtype))


def _upload(stored: Tensor, device: torch.device) -> Tensor:
    """Copy through pinned chunks. All cores fill one while the GPU takes the last; the driver would use one core."""
    if device.type != "cuda":
        return stored.to(device)
    if stored.dim() == 3 and not stored.is_contiguous() and stored.mT.is_contiguous():
        return _upload(stored.mT, device).mT  # a CPU would take seconds to transpose it
    out, size = torch.empty(stored.shape, dtype=stored.dtype, device=device), _UPLOAD_BYTES // stored.itemsize
    for target, chunk in zip(out.view(-1).split(size), stored.flatten().split(size), strict=True):
        target.copy_(chunk.pin_memory(), non_blocking=True)
    return out


class NoWeights:
    """The source for a dry run on the meta device."""

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return {}

    def fill(self, name: str, target: Tensor, shard: WeightShard | None = None) -> None:
        pass

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def differ(self, one: str, other: str) -> bool:
        return False

    def identity(self) -> str:
        return "none"


class RandomWeights(NoWeights):
    """Random values that depend only on a weight's name, so they are the same for any parallel layout."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def fill(self, name: str, target: Tensor, shard: WeightShard | None = None) -> None:
        if not target.is_floating_point():
            target.zero_()
            return
        gain = "norm" in name.lower() and name.endswith("weight")
        whole = target.new_empty(shard.whole) if shard else target
        whole.normal_(float(gain), 0.02, generator=self._generator.manual_seed(zlib.crc32(name.encode())))
        if shard:
            target.copy_(shard.of(whole))

    def identity(self) -> str:
        return f"random-{self._generator.device.type}"  # each kind of device has its own generator


def open_weights(checkpoint: Checkpoint, device: torch.device, *, random: bool) -> Weights:
    return RandomWeights(device) if random else StoredWeights(checkpoint)
