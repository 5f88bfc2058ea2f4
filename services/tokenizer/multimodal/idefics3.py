"""Decodes an image, and cuts it into the tiles that Idefics3's image processor would."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from kvbaton.errors import StartupError

from .fetch import BadImage
from .gif import from_first_frame

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # the JPEG reader also opens a camera's MPO
LONGEST_SIDE = 65535  # a resize takes memory in proportion, however thin the image is
_LONGEST_RESIZED = 4096  # the processor's own cap
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = [_UPRIGHT[orientation] for orientation in (5, 6, 7, 8)]
Image.MAX_IMAGE_PIXELS = None  # --max-image-pixels takes its place

Size = tuple[int, int]  # width and height


class Header(NamedTuple):
    """What is known of an image before it is decoded."""

    size: Size  # when upright
    transpose: Image.Transpose | None  # makes it upright
    weight: int  # its pixels, or twice that for a format whose decoder takes twice the memory


def read_header(data: bytes, most_pixels: int) -> Header:
    """Decodes no pixel."""
    with _reading():
        image = _open(_tags_first(data))
        (width, height), factor = image.size, 2 if image.format == "WEBP" else 1
        shown = f"is {width} by {height} pixels"
        if width * height * factor > most_pixels:
            raise BadImage(f"{shown}; the limit is {most_pixels // factor} pixels")
        if max(width, height) > LONGEST_SIDE:
            raise BadImage(f"{shown}; the limit for a side is {LONGEST_SIDE}")
    transpose = _transpose_of(image)
    return Header(
        (height, width) if transpose in _SIDEWAYS else (width, height), transpose, width * height * factor
    )


def decode(data: bytes, header: Header) -> Image.Image:
    """The first frame, upright and in RGB."""
    with _reading():
        image = _open(data)
        image.load()
        image = _in_rgb(image)
    return image if header.transpose is None else image.transpose(header.transpose)


def _open(data: bytes) -> Image.Image:
    return Image.open(io.BytesIO(from_first_frame(data)), formats=FORMATS)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP or GIF image") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise BadImage(f"is a damaged image: {str(error)[:200]!r}") from None


def _tags_first(data: bytes) -> bytes:
    """A PNG may have its tags behind its pixels, where Pillow finds them only by decoding those."""
    if not data.startswith(b"\x89PNG"):
        return data
    at, pixels_at, late = 8, 0, bytearray()
    while at + 8 <= len(data):
        end, kind = at + 12 + int.from_bytes(data[at : at + 4]), data[at + 4 : at + 8]
        if kind == b"IDAT":
            pixels_at = pixels_at or at
        elif pixels_at and kind in (b"eXIf", b"tEXt", b"zTXt", b"iTXt") and end <= len(data):
            late += data[at:end]
        at = end
    return data[:pixels_at] + late + data[pixels_at:] if late else data


def _transpose_of(image: Image.Image) -> Image.Transpose | None:
    # ImageOps.exif_transpose also writes the tags back, and fails on odd ones that cameras leave.
    try:  # a PNG's own getexif would decode it
        return _UPRIGHT.get(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show such an image as it is stored
        return None


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip and not scale
        levels = np.asarray(image)
        grey = (levels >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[levels == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        front = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(front, mask=front)
    return image if image.mode == "RGB" else image.convert("RGB")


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
