"""Chooses a model's image processor. Importing this loads Pillow."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvbaton.checkpoint.vision import GridVision, TiledVision, Vision

from .base import ImageProcessor
from .idefics3 import Idefics3Processor
from .qwen import QwenProcessor

PROCESSORS: dict[type[Vision], Callable[[Any, Path], ImageProcessor]] = {
    TiledVision: Idefics3Processor,
    GridVision: QwenProcessor,
}
