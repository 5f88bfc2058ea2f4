"""Reads an image file's header, and decodes it as a viewer would show it."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from .fetch import BadMedia
from .gif import from_first_frame

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # the JPEG reader also opens a camera's MPO
LONGEST_SIDE = 65535  # a resize takes memory in proportion, however thin the image is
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
            raise BadMedia(f"{shown}; the limit is {most_pixels // factor} pixels")
        if max(width, height) > LONGEST_SIDE:
            raise BadMedia(f"{shown}; the limit for a side is {LONGEST_SIDE}")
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
    except BadMedia:
        raise
    except UnidentifiedImageError:
        raise BadMedia("is not a PNG, JPEG, WebP or GIF image") from None
    except Exception as error:  # Pillow's readers raise many kinds
        raise BadMedia(f"is a damaged image: {str(error)[:200]!r}") from None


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
