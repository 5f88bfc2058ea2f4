"""What the API server needs of a model's image processor.

A processor only chooses sizes and resizes. Workers get bytes, and normalize them and cut them into patches on the
device. As floats, they would be eight times as large for Qwen.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from PIL import Image

from .decoding import Size


class ImagePlan(NamedTuple):
    """How an image becomes inputs of the vision tower, all of one size."""

    text: str  # replaces the placeholder, and has the image token once for each input
    inputs: int
    size: tuple[int, int]  # the height and width of each
    tokens: int  # of each
    resize: Callable[[Image.Image], Iterable[bytes]]  # gives each as uint8 [height, width, 3]

    @property
    def pixels(self) -> int:
        return self.inputs * self.size[0] * self.size[1]


class ImageProcessor(Protocol):
    """It is made from the checkpoint's `Vision` and folder. `options` are a request's `mm_processor_kwargs`."""

    placeholder: str  # what the chat template writes for an image

    def check(self, options: Mapping[str, Any]) -> None:
        """Raises `InvalidOption`."""

    def plan(self, size: Size, options: Mapping[str, Any], *, low_detail: bool) -> ImagePlan:
        """From the image's size alone, so that its cost is known before it is decoded. Raises `BadMedia`."""
