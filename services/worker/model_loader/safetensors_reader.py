"""Where weights come from: safetensors files, or a seeded generator."""

import zlib
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ..kernels.fp8_ref import FP8, widen
from ..quantization.fp8 import is_scale, stored_scales

_PIECE_BYTES = 64 << 20


class Part(NamedTuple):
    """What a rank holds of a weight: these runs along one dimension, one after another."""

    whole: tuple[int, ...]
    dim: int
    runs: tuple[range, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.whole[: self.dim], sum(map(len, self.runs)), *self.whole[self.dim + 1 :])

    def of(self, whole: Tensor) -> Tensor:
        """A copy."""
        return torch.cat([whole.narrow(self.dim, run.start, len(run)) for run in self.runs], self.dim)

    def into(self, whole: Tensor, own: Tensor) -> None:
        for run, piece in zip(self.runs, own.split(list(map(len, self.runs)), self.dim), strict=True):
            whole.narrow(self.dim, run.start, len(run)).copy_(piece)


class Weights(Protocol):
    def fill(self, name: str, target: Tensor, part: Part | None = None) -> None:
        """Write the named weight, or a part of it, into `target`, which has the shape that the config implies."""

    def is_fp8(self, name: str) -> bool:
        """Whether a matrix is stored so. With nothing stored, whether the checkpoint's would be."""

    def scaled(self, name: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
        """The values and scales of a weight that is stored as FP8."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all that is stored, by name, but for scales."""

    def differ(self, one: str, other: str) -> bool:
        """Whether both are stored, with other values."""

    def identity(self) -> str:
        """Where the values come from. For stored ones, the worker puts the digest of the files in its place."""


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder, self._fp8 = checkpoint.folder, checkpoint.fp8
        self._files: dict[str, Any] = {}  # by tensor name
        for path in checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        names = (name for name in self._files if not (self._fp8 and is_scale(name)))
        return {name: tuple(self._files[name].get_slice(name).get_shape()) for name in names}

    def mapped(self, name: str) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the weights in {self._folder} lack {name}")
        return self._files[name].get_tensor(name)

    def fill(self, name: str, target: Tensor, part: Part | None = None) -> None:
        scaled = self.scaled(name, part.whole if part else tuple(target.shape))
        stored = widen(*scaled) if scaled else self.mapped(name)
        target.copy_(_upload(part.of(stored) if part else stored, target.device))

    def is_fp8(self, name: str) -> bool:
        return self.mapped(name).dtype == FP8

    def scaled(self, name: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
        if (stored := self.mapped(name)).shape != shape:
            raise StartupError(
                f"weight {name} has shape {list(stored.shape)}, but the config implies {list(shape)}"
            )
        scales = stored_scales(name, stored, self._fp8, self._files, self.mapped)
        return None if scales is None else (stored, scales)

    def differ(self, one: str, other: str) -> bool:
        if one not in self._files or other not in self._files:
            return False
        return not same_values(self.mapped(one), self.mapped(other))

    def identity(self) -> str:
        return "stored"


def same_values(one: Tensor, other: Tensor) -> bool:
    return one is other or torch.equal(one, other.to(one.dtype))


def _upload(stored: Tensor, device: torch.device) -> Tensor:
    """Through pinned pieces, which all cores fill while the card takes the last. The driver would use one core."""
    if device.type != "cuda":
        return stored.to(device)
    out, size = torch.empty(stored.shape, dtype=stored.dtype, device=device), _PIECE_BYTES // stored.itemsize
    for target, piece in zip(out.view(-1).split(size), stored.flatten().split(size), strict=True):
        target.copy_(piece.pin_memory(), non_blocking=True)
    return out


class NoWeights:
    """For a store on the meta device."""

    def fill(self, name: str, target: Tensor, part: Part | None = None) -> None:
        pass

    def is_fp8(self, name: str) -> bool:
        return True

    def scaled(self, name: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
        return None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def differ(self, one: str, other: str) -> bool:
        return False

    def identity(self) -> str:
        return "none"


class RandomWeights(NoWeights):
    """A weight's values depend on its name alone, so they are the same however ranks divide the model."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def fill(self, name: str, target: Tensor, part: Part | None = None) -> None:
        if not target.is_floating_point():
            target.zero_()
            return
        gain = "norm" in name.lower() and name.endswith("weight")
        whole = target.new_empty(part.whole) if part else target
        whole.normal_(float(gain), 0.02, generator=self._generator.manual_seed(zlib.crc32(name.encode())))
        if part:
            target.copy_(part.of(whole))

    def identity(self) -> str:
        return f"random-{self._generator.device.type}"  # each kind of device has its own generator


def open_weights(checkpoint: Checkpoint, device: torch.device, *, random: bool) -> Weights:
    return RandomWeights(device) if random else StoredWeights(checkpoint)
