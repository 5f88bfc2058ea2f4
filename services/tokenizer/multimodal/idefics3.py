"""Cuts an image into the tiles that Idefics3's image processor would."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from kvbaton.checkpoint.vision import TiledVision, image_settings
from kvbaton.errors import InvalidOption, StartupError

from .base import ImagePlan
from .decoding import Size

_LONGEST_RESIZED = 4096  # the processor's own cap
_IMAGE, _FENCE, _WHOLE = "<image>", "<fake_token_around_image>", "<global-img>"


class Idefics3Processor:
    """Tags name each tile's place. With low detail, the whole image is the only tile."""

    placeholder = _IMAGE

    def __init__(self, vision: TiledVision, folder: Path) -> None:
        self._tokens, self._tiling = (
            vision.tile_tokens,
            Tiling.from_config(image_settings(folder), vision.tile_side),
        )

    def check(self, options: Mapping[str, Any]) -> None:
        if options:
            raise InvalidOption("mm_processor_kwargs", "is not supported for this model; leave it out")

    def plan(self, size: Size, options: Mapping[str, Any], *, low_detail: bool) -> ImagePlan:
        tiling = replace(self._tiling, splits=False) if low_detail else self._tiling
        (columns, rows), text = tiling.grid(size), ""
        for row in range(1, rows + 1):
            text += "".join(f"{_FENCE}<row_{row}_col_{at + 1}>{_IMAGE}" for at in range(columns)) + "\n"
        text += "\n" * bool(rows) + f"{_FENCE}{_WHOLE}{_IMAGE}{_FENCE}"
        return ImagePlan(text, columns * rows + 1, (tiling.side, tiling.side), self._tokens, tiling.tile)


@dataclass(frozen=True)
class Tiling:
    """Cuts images into tiles, with each resize and rounding in the order of Idefics3's image processor.

    transformers' PIL processor gives the same pixels, but takes about five times the peak memory.
    """

    side: int
    resized: int | Size | None  # the longest edge, or both edges
    splits: bool
    resample: Image.Resampling

    @classmethod
    def from_config(cls, config: dict[str, Any], side: int) -> "Tiling":
        size = config.get("size") or {"longest_edge": 1456}
        try:
            resized = size.get("longest_edge") or (size["width"], size["height"])
            edges = resized if isinstance(resized, tuple) else (resized,)
            if not all(isinstance(edge, int) and edge > 0 for edge in edges):
                raise ValueError(f"the size is {size}")
            resample = Image.Resampling(config.get("resample", Image.Resampling.LANCZOS))
        except (AttributeError, KeyError, ValueError) as error:
            raise StartupError(f"the image processor's size or resample is not valid: {error}") from None
        resizes, splits = config.get("do_resize", True), config.get("do_image_splitting", True)
        return cls(side, resized if resizes else None, splits, resample)

    def grid(self, size: Size) -> Size:
        """The columns and rows that an image is cut into; none if it makes only one tile."""
        width, height = _in_whole_tiles(self._resized(size), self.side)
        columns, rows = width // self.side, height // self.side
        return (columns, rows) if self.splits and columns * rows > 1 else (0, 0)

    def tile(self, image: Image.Image) -> Iterator[bytes]:
        """The tiles row by row, and then the whole image as one."""
        side, (columns, rows) = self.side, self.grid(image.size)
        if self.resized is not None:
            image = image.resize(self._resized(image.size), self.resample)
        if self.splits:
            image = image.resize(_in_whole_tiles(image.size, side), self.resample)
        for top in range(0, rows * side, side):
            for left in range(0, columns * side, side):
                yield image.crop((left, top, left + side, top + side)).tobytes()
        yield image.resize((side, side), self.resample).tobytes()

    def _resized(self, size: Size) -> Size:
        if self.resized is None:
            return size
        return self.resized if isinstance(self.resized, tuple) else _scaled(size, self.resized)


def _with_longest(size: Size, edge: int) -> Size:
    ratio = size[0] / size[1]
    return (edge, int(edge / ratio)) if size[0] >= size[1] else (int(edge * ratio), edge)


def _scaled(size: Size, edge: int) -> Size:
    width, height = _with_longest(size, edge)
    if size[0] >= size[1]:
        height += height % 2
    else:
        width += width % 2
    width, height = max(width, 1), max(height, 1)
    if max(width, height) > _LONGEST_RESIZED:
        width, height = _with_longest((width, height), _LONGEST_RESIZED)
    return max(width, 1), max(height, 1)


def _in_whole_tiles(size: Size, side: int) -> Size:
    width, height = _with_longest(size, math.ceil(max(size) / side) * side)
    return max(math.ceil(width / side), 1) * side, max(math.ceil(height / side), 1) * side
