"""Runs the tower as the batch scheduler asks, and keeps its features. The policy is in batching/tower.py."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..kernels.device import upload
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Encode, MultimodalInput, TowerStep
from .tower import Encoding, Tower


@dataclass(slots=True)
class _Run:
    """A pass through the tower that may have paused."""

    images: list[MultimodalInput]
    encoding: Encoding
    done: float = 0.0


class EncoderCache:
    """The features of images or audio, by digest. Whatever a step needs and does not find here is encoded at once."""

    def __init__(self, tower: Tower, batch_tokens: int, device: torch.device) -> None:
        self._tower, self._batch_tokens, self._device = tower, batch_tokens, device
        self.deepstack = tower.deepstack
        self._features: dict[bytes, Tensor] = {}
        self._paused: _Run | None = None

    def clear(self) -> None:
        self._features, self._paused = {}, None

    def run(self, step: TowerStep) -> None:
        """An error is only logged. `features` meets it again, for a row whose request can be failed."""
        self._features = {digest: each for digest, each in self._features.items() if digest in step.kept}
        if self._paused and self._paused.images[0].digest not in step.kept:
            self._paused = None
        try:
            small = []
            for image, until in step.encodes:
                if image.data and until == math.inf and image.length <= self._batch_tokens:
                    small.append(image)
                else:
                    self._slice(Encode(image, until))
            self._encode(small)
        except Exception as error:
            log_failure("encoding an image", error)

    def features(self, images: list[MultimodalInput]) -> list[Tensor]:
        """Each is [tokens, 1 + deepstack, hidden]."""
        self._encode({each.digest: each for each in images if each.digest not in self._features}.values())
        return [self._features[each.digest] for each in images]

    def _slice(self, encode: Encode) -> None:
        run, self._paused = self._paused, None
        if encode.image.data:  # only an image's first slice has its pixels
            run = self._start([encode.image])
        elif not run or run.images[0].digest != encode.image.digest:
            return
        if not self._advance(run, encode.until):
            self._paused = run

    def _encode(self, images: Iterable[MultimodalInput]) -> None:
        for batch in self._batches(images):
            self._advance(self._start(batch), math.inf)

    def _batches(self, images: Iterable[MultimodalInput]) -> Iterator[list[MultimodalInput]]:
        batch: list[MultimodalInput] = []
        for image in images:
            if batch and sum(each.length for each in batch) + image.length > self._batch_tokens:
                yield batch
                batch = []
            if image.length > self._batch_tokens:  # there is no memory for two large ones
                self._paused = None
            batch.append(image)
        if batch:
            yield batch

    def _start(self, images: list[MultimodalInput]) -> _Run:
        return _Run(images, self._tower.encode([upload(_array_of(each), self._device) for each in images]))

    def _advance(self, run: _Run, until: float) -> bool:
        """Returns whether the run has ended."""
        try:
            while run.done < until:
                run.done += next(run.encoding)
        except StopIteration as end:
            parts = end.value.split([each.length for each in run.images])
            for image, part in zip(run.images, parts, strict=True):
                self._features[image.digest] = part.clone() if len(parts) > 1 else part  # to be freed alone
            return True
        return False


def _array_of(mm_input: MultimodalInput) -> np.ndarray:
    dtype, channels = (np.uint8, [3]) if mm_input.kind == "pixels" else (np.float32, [])
    return np.require(
        np.frombuffer(mm_input.data, dtype).reshape(*mm_input.size, *channels), requirements="W"
    )
