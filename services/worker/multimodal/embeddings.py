"""Replaces the embeddings of placeholder tokens with prompt embeddings or with the vision tower's output."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..kernels.device import upload
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Fault, MultimodalInput, NewRequestData, Row
from .idefics3 import VisionTower


@dataclass(slots=True)
class _Pending:
    mm_input: MultimodalInput
    features: Tensor | None = None  # kept for an image tile whose tokens span two steps


class Placeholder(NamedTuple):
    """The positions of a multimodal input that one step covers."""

    pending: _Pending
    within: slice  # of the input
    target: slice  # of the step's tokens
    row: int


class MultimodalEmbeddings:
    """Keeps each request's multimodal inputs until prefill has passed them."""

    def __init__(self, tower: VisionTower | None) -> None:
        self._tower = tower
        self._pending: dict[int, list[_Pending]] = {}  # by slot: those that no step has finished

    def add_request(self, new_request: NewRequestData) -> None:
        if new_request.extras.mm_inputs:
            self._pending[new_request.slot] = [
                _Pending(mm_input) for mm_input in new_request.extras.mm_inputs
            ]
        else:
            self._pending.pop(new_request.slot, None)

    def take(self, rows: list[Row]) -> list[Placeholder]:
        """The placeholders in these rows. Inputs that end within or before the rows are dropped."""
        placeholders, first = [], 0
        for row, (slot, start, size, _) in enumerate(rows if self._pending else ()):
            if waiting := self._pending.pop(slot, None):
                for pending in waiting:
                    at = pending.mm_input.start
                    low, high = max(start, at), min(start + size, at + pending.mm_input.length)
                    if low < high:
                        target = slice(first + low - start, first + high - start)
                        placeholders.append(Placeholder(pending, slice(low - at, high - at), target, row))
                if left := [
                    pending
                    for pending in waiting
                    if pending.mm_input.start + pending.mm_input.length > start + size
                ]:
                    self._pending[slot] = left
            first += size
        return placeholders

    def merge(self, placeholders: list[Placeholder], x: Tensor) -> None:
        """x: [tokens, hidden], the step's inputs."""
        to_encode = []
        for placeholder in placeholders:
            pending, within, target, _ = placeholder
            if pending.mm_input.kind == "embeddings":
                vectors = np.frombuffer(pending.mm_input.data, np.float32).reshape(-1, x.shape[1])
                x[target] = upload(vectors[within].copy(), x.device)
            elif pending.features is not None:
                x[target] = pending.features[within]
            else:
                to_encode.append(placeholder)
        if to_encode:
            self._encode(to_encode, x)

    def merge_or_fail(self, placeholders: list[Placeholder], x: Tensor) -> list[Fault]:
        """As `merge`, but an error fails only the requests whose inputs cause it."""
        try:
            self.merge(placeholders, x)
        except Exception as error:
            if len(placeholders) == 1:
                return [Fault(placeholders[0].row, "", log_failure("reading an image or embeddings", error))]
            return [fault for placeholder in placeholders for fault in self.merge_or_fail([placeholder], x)]
        return []

    def sample_tiles(self, tokens: int) -> tuple[MultimodalInput, ...]:
        """Blank tiles for the warm-up: a batch for the tower, or as many as start within `tokens`."""
        if not self._tower:
            return ()
        vision = self._tower.vision
        blank, length = bytes(3 * vision.tile_side**2), vision.tile_tokens
        return tuple(
            MultimodalInput(at, length, "pixels", blank)
            for at in range(min(self._tower.tiles_at_once, tokens))
        )

    def _encode(self, placeholders: list[Placeholder], x: Tensor) -> None:
        assert self._tower
        side, most = self._tower.vision.tile_side, self._tower.tiles_at_once
        for batch in (placeholders[at : at + most] for at in range(0, len(placeholders), most)):
            tiles = np.stack(
                [np.frombuffer(placeholder.pending.mm_input.data, np.uint8) for placeholder in batch]
            )
            encoded = self._tower.forward(upload(tiles, x.device).view(-1, side, side, 3))
            for (pending, within, target, _), features in zip(batch, encoded, strict=True):
                x[target] = features[within]
                if within.stop < len(features):
                    pending.features = features.clone()
