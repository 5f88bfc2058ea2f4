"""Puts given embeddings, and what the vision tower sees in tiles, in place of tokens' embeddings."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..batching.step import Fault, Inlay, Row, Seat
from ..failures import log_failure
from ..models.vision import VisionTower
from .device import upload


@dataclass(slots=True)
class _Held:
    inlay: Inlay
    seen: Tensor | None = None  # of a tile that the end of a step has cut


class Piece(NamedTuple):
    """The positions of an inlay that one step covers."""

    held: _Held
    within: slice  # of the inlay
    target: slice  # of the step's tokens
    row: int


class Inlays:
    def __init__(self, tower: VisionTower | None) -> None:
        self._tower = tower
        self._ahead: dict[int, list[_Held]] = {}  # by slot: those that no step has finished

    def seat(self, seat: Seat) -> None:
        if seat.extras.inlays:
            self._ahead[seat.slot] = [_Held(inlay) for inlay in seat.extras.inlays]
        else:
            self._ahead.pop(seat.slot, None)

    def take(self, rows: list[Row]) -> list[Piece]:
        """What these rows cover. Inlays that end within or before them are forgotten."""
        pieces, first = [], 0
        for row, (slot, start, size, _) in enumerate(rows if self._ahead else ()):
            if ahead := self._ahead.pop(slot, None):
                for held in ahead:
                    at = held.inlay.start
                    low, high = max(start, at), min(start + size, at + held.inlay.length)
                    if low < high:
                        target = slice(first + low - start, first + high - start)
                        pieces.append(Piece(held, slice(low - at, high - at), target, row))
                if left := [held for held in ahead if held.inlay.start + held.inlay.length > start + size]:
                    self._ahead[slot] = left
            first += size
        return pieces

    def lay(self, pieces: list[Piece], x: Tensor) -> None:
        """x: [tokens, hidden], the step's inputs."""
        unseen = []
        for piece in pieces:
            held, within, target, _ = piece
            if held.inlay.kind == "embeddings":
                vectors = np.frombuffer(held.inlay.data, np.float32).reshape(-1, x.shape[1])
                x[target] = upload(vectors[within].copy(), x.device)
            elif held.seen is not None:
                x[target] = held.seen[within]
            else:
                unseen.append(piece)
        if unseen:
            self._look(unseen, x)

    def lay_or_blame(self, pieces: list[Piece], x: Tensor) -> list[Fault]:
        try:
            self.lay(pieces, x)
        except Exception as error:
            if len(pieces) == 1:
                return [Fault(pieces[0].row, "", log_failure("reading an image or embeddings", error))]
            return [fault for piece in pieces for fault in self.lay_or_blame([piece], x)]
        return []

    def sample_tiles(self, tokens: int) -> tuple[Inlay, ...]:
        """Blank tiles for the warm-up: a batch for the tower, or as many as start within `tokens`."""
        if not self._tower:
            return ()
        vision = self._tower.vision
        blank, length = bytes(3 * vision.tile_side**2), vision.tile_tokens
        return tuple(
            Inlay(at, length, "pixels", blank) for at in range(min(self._tower.tiles_at_once, tokens))
        )

    def _look(self, pieces: list[Piece], x: Tensor) -> None:
        assert self._tower
        side, most = self._tower.vision.tile_side, self._tower.tiles_at_once
        for batch in (pieces[at : at + most] for at in range(0, len(pieces), most)):
            tiles = np.stack([np.frombuffer(piece.held.inlay.data, np.uint8) for piece in batch])
            features = self._tower.forward(upload(tiles, x.device).view(-1, side, side, 3))
            for (held, within, target, _), seen in zip(batch, features, strict=True):
                x[target] = seen[within]
                if within.stop < len(seen):
                    held.seen = seen.clone()
