"""What the runner needs of a vision or audio tower."""

from collections.abc import Generator
from typing import Protocol

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.vision import Vision

from ..model_loader.sharded_loader import Loader
from ..protocol.tower import TowerShape

# A tower works on this many patches at a time, which bounds its temporary memory and the length of a slice.
PATCHES_AT_ONCE = {"cuda": 8192, "cpu": 2048, "meta": 2048}
Encoding = Generator[float, None, Tensor]


class Tower(Protocol):
    """Turns pixels or a spectrogram into the decoder's inputs. Each TP rank of the first stage has it all, unquantized.

    As a family does, it loads twice, first on the meta device, and keeps nothing that it derives from weights.
    """

    roots: tuple[str, ...]  # one of these starts the names of its weights
    shape: TowerShape
    deepstack: int  # the decoder's first layers, to whose outputs it adds features

    def __init__(self, checkpoint: Checkpoint, loader: Loader) -> None: ...

    def encode(self, inputs: list[Tensor], /) -> Encoding:
        """Each input is as `MediaKind` says. Returns [their tokens, 1 + deepstack, the decoder's hidden].

        Wherever it can pause, it yields the work since the last pause, as `shape` counts it. It allocates all that
        it holds across pauses before the first, and never waits for the device.
        """


class Normalizer:
    """Turns bytes into the values that a tower was trained on."""

    def __init__(self, vision: Vision, loader: Loader) -> None:
        self._rescale, self._dtype = vision.rescale, loader.params.dtype
        colours = torch.tensor([vision.mean, vision.deviation], device=loader.params.device)
        self._mean, self._deviation = colours

    def __call__(self, pixels: Tensor) -> Tensor:
        """pixels: uint8 [..., 3]"""
        return pixels.float().mul_(self._rescale).sub_(self._mean).div_(self._deviation).to(self._dtype)
