"""Puts given embeddings, and what the vision tower sees in tiles, in place of tokens' embeddings."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..kernels.device import upload
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Fault, MultimodalInput, NewRequestData, Row
from .idefics3 import VisionTower


@dataclass(slots=True)
class _Held:
    mm_input: MultimodalInput
    seen: Tensor | None = None  # of a tile that the end of a step has cut


class Placeholder(NamedTuple):
    """The positions of an inlay that one step covers."""

    held: _Held
    within: slice  # of the inlay
    target: slice  # of the step's tokens
    row: int


class MultimodalEmbeddings:
    def __init__(self, tower: VisionTower | None) -> None:
        self._tower = tower
        self._ahead: dict[int, list[_Held]] = {}  # by slot: those that no step has finished

    def add_request(self, new_request: NewRequestData) -> None:
        if new_request.extras.mm_inputs:
            self._ahead[new_request.slot] = [_Held(mm_input) for mm_input in new_request.extras.mm_inputs]
        else:
            self._ahead.pop(new_request.slot, None)

    def take(self, rows: list[Row]) -> list[Placeholder]:
        """What these rows cover. Inlays that end within or before them are forgotten."""
        pieces, first = [], 0
        for row, (slot, start, size, _) in enumerate(rows if self._ahead else ()):
            if ahead := self._ahead.pop(slot, None):
                for held in ahead:
                    at = held.mm_input.start
                    low, high = max(start, at), min(start + size, at + held.mm_input.length)
                    if low < high:
                        target = slice(first + low - start, first + high - start)
                        pieces.append(Placeholder(held, slice(low - at, high - at), target, row))
                if left := [
                    held for held in ahead if held.mm_input.start + held.mm_input.length > start + size
                ]:
                    self._ahead[slot] = left
            first += size
        return pieces

    def lay(self, pieces: list[Placeholder], x: Tensor) -> None:
        """x: [tokens, hidden], the step's inputs."""
        unseen = []
        for piece in pieces:
            held, within, target, _ = piece
            if held.mm_input.kind == "embeddings":
                vectors = np.frombuffer(held.mm_input.data, np.float32).reshape(-1, x.shape[1])
                x[target] = upload(vectors[within].copy(), x.device)
            elif held.seen is not None:
                x[target] = held.seen[within]
            else:
                unseen.append(piece)
        if unseen:
            self._look(unseen, x)

    def lay_or_blame(self, pieces: list[Placeholder], x: Tensor) -> list[Fault]:
        try:
            self.lay(pieces, x)
        except Exception as error:
            if len(pieces) == 1:
                return [Fault(pieces[0].row, "", log_failure("reading an image or embeddings", error))]
            return [fault for piece in pieces for fault in self.lay_or_blame([piece], x)]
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

    def _look(self, pieces: list[Placeholder], x: Tensor) -> None:
        assert self._tower
        side, most = self._tower.vision.tile_side, self._tower.tiles_at_once
        for batch in (pieces[at : at + most] for at in range(0, len(pieces), most)):
            tiles = np.stack([np.frombuffer(piece.held.mm_input.data, np.uint8) for piece in batch])
            features = self._tower.forward(upload(tiles, x.device).view(-1, side, side, 3))
            for (held, within, target, _), seen in zip(batch, features, strict=True):
                x[target] = seen[within]
                if within.stop < len(seen):
                    held.seen = seen.clone()
