"""Where weights come from: safetensors files, or a seeded generator."""

import json
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvbaton.checkpoint import Checkpoint, digest
from kvbaton.errors import StartupError


class Weights(Protocol):
    def fill(self, name: str, target: Tensor) -> None:
        """Write the named weight into `target`, which has the shape that the config implies."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of all that is stored, by name."""

    def identity(self) -> str:
        """A cheap value that is equal in workers with equal weights."""


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder = checkpoint.folder
        self._files: dict[str, Any] = {}  # by tensor name
        for path in checkpoint.weight_files():
            try:
                file = safe_open(path, framework="pt")
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {path}: {error}") from None
            self._files |= dict.fromkeys(file.keys(), file)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(file.get_slice(name).get_shape()) for name, file in self._files.items()}

    def mapped(self, name: str) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the weights in {self._folder} lack {name}")
        return self._files[name].get_tensor(name)

    def fill(self, name: str, target: Tensor) -> None:
        stored = self.mapped(name)
        if stored.shape != target.shape:
            raise StartupError(
                f"weight {name} has shape {list(stored.shape)}, but the config implies {list(target.shape)}"
            )
        target.copy_(stored.to(target.device))

    def identity(self) -> str:
        parts = []
        for name, file in sorted(self._files.items()):
            stored = file.get_tensor(name)  # mapped, so only the sample is read
            flat = stored.flatten()
            parts.append(json.dumps([name, str(stored.dtype), stored.shape]).encode())
            for start in range(0, len(flat), len(flat) // 4 + 1):
                parts.append(flat[start : start + 256].view(torch.uint8).numpy().tobytes())
        return digest(b"".join(parts))


class RandomWeights:
    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def fill(self, name: str, target: Tensor) -> None:
        gain = "norm" in name.lower() and name.endswith("weight")
        target.normal_(1.0 if gain else 0.0, 0.02, generator=self._generator)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def identity(self) -> str:
        return f"random-{self._generator.device.type}"  # each kind of device has its own generator


class NoWeights:
    """For a store on the meta device."""

    def fill(self, name: str, target: Tensor) -> None:
        pass

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {}

    def identity(self) -> str:
        return "none"


def open_weights(checkpoint: Checkpoint, device: torch.device, *, random: bool) -> Weights:
    return RandomWeights(device) if random else StoredWeights(checkpoint)
