"""Resizes an image as the image processor of Qwen2.5-VL, Qwen3-VL and Qwen3.5 does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from kvbaton.checkpoint.vision import MOST_ASPECT_RATIO, GridVision, image_settings

from .base import ImagePlan
from .decoding import Size
from .fetch import BadMedia

_LOW_DETAIL_PIXELS = 512 * 512  # as with OpenAI


class QwenProcessor:
    """An image keeps about its own size, in whole tokens, unless that is outside the bounds."""

    placeholder = "<|image_pad|>"

    def __init__(self, vision: GridVision, folder: Path) -> None:
        self._vision, resample = vision, image_settings(folder).get("resample")
        self._resample = resample if resample in list(Image.Resampling) else Image.Resampling.BICUBIC

    def check(self, options: Mapping[str, Any]) -> None:
        self._vision.with_options(options)

    def plan(self, size: Size, options: Mapping[str, Any], *, low_detail: bool) -> ImagePlan:
        vision, shown = self._vision.with_options(options), f"is {size[0]} by {size[1]} pixels"
        if low_detail and vision.max_pixels > _LOW_DETAIL_PIXELS:
            vision = vision.with_options({"max_pixels": _LOW_DETAIL_PIXELS})
        if max(size) > MOST_ASPECT_RATIO * min(size):
            raise BadMedia(f"{shown}; the limit for its aspect ratio is {MOST_ASPECT_RATIO} to 1")
        height, width = smart_resize(
            size[1], size[0], vision.token_side, vision.min_pixels, vision.max_pixels
        )
        if (tokens := height * width // vision.token_side**2) > (most := self._vision.most_tokens):
            raise BadMedia(
                f"{shown}, and would take {tokens} tokens with these mm_processor_kwargs; the limit is {most}"
            )

        def resize(image: Image.Image) -> list[bytes]:
            return [image.resize((width, height), self._resample).tobytes()]

        return ImagePlan(self.placeholder, 1, (height, width), tokens, resize)
