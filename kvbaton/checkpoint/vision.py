"""Reads a vision model's image settings from its config and that of its image processor."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvbaton.errors import StartupError

from .json_files import read_json, read_optional

_DECODERS = ("llama", "qwen2", "qwen3")


@dataclass(frozen=True)
class Vision:
    """An Idefics3 model's image input: square tiles, each of which fills a run of placeholder tokens."""

    tile_side: int
    tile_tokens: int
    image_token: int
    # A pixel's value is (byte * rescale - mean) / deviation, by channel.
    rescale: float = 1 / 255
    mean: tuple[float, ...] = (0.5, 0.5, 0.5)
    deviation: tuple[float, ...] = (0.5, 0.5, 0.5)


def image_settings(folder: Path) -> dict[str, Any]:
    """The image processor's config, which may be in either of two files."""
    nested = read_optional(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_json(folder / "preprocessor_config.json")


def read_vision(folder: Path, config: dict[str, Any]) -> Vision:
    if (kind := config["text_config"]["model_type"]) not in _DECODERS:
        raise StartupError(
            f"a language model of type {kind} is not supported; supported: {', '.join(_DECODERS)}"
        )
    images, tower = image_settings(folder), config.get("vision_config") or {}
    normalizes = images.get("do_normalize", True)

    def by_channel(name: str, neutral: float) -> tuple[float, ...]:
        value = images.get(name, 0.5) if normalizes else neutral
        red, green, blue = value if isinstance(value, list) else [value] * 3
        return float(red), float(green), float(blue)

    try:
        side = tower.get("image_size", 224)
        cut = images.get("max_image_size", {}).get("longest_edge", 364)
        across, rest = divmod(side // tower.get("patch_size", 32), config.get("scale_factor", 2))
        rescale = float(images.get("rescale_factor", 1 / 255)) if images.get("do_rescale", True) else 1.0
        colours = by_channel("image_mean", 0), by_channel("image_std", 1)
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise StartupError(
            f"the vision or image processor config in {folder} is not valid: {error}"
        ) from None
    if cut != side:
        raise StartupError(
            f"the image processor's max_image_size is {cut}, and the model's image_size is {side}"
        )
    if rest or across < 1:
        raise StartupError("the config's scale_factor does not divide the patches of a tile")
    return Vision(side, across**2, config.get("image_token_id", 128257), rescale, *colours)
