"""Reads how a model takes images, from its config and that of its image processor."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kvbaton.config.settings import ModelSettings
from kvbaton.errors import InvalidOption, StartupError, brief

from .hf_config import full_rope
from .json_files import parse_json, read_json, read_optional

log = logging.getLogger(__name__)
MOST_ASPECT_RATIO = 200  # of Qwen's image processor
_IDEFICS3_DECODERS = ("llama", "qwen2", "qwen3")
_CLIP_MEAN, _CLIP_DEVIATION = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]
_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}


class MRope(NamedTuple):
    """Multimodal rotary positions: each frequency follows one of a token's time, row and column."""

    sections: tuple[int, ...]  # how many frequencies each of the three has
    interleaved: bool  # they take turns, and do not each have one run


@dataclass(frozen=True, kw_only=True)
class Vision(ABC):
    """What the API server and the workers know of a model's images."""

    image_token: int
    # A pixel's value is (byte * rescale - mean) / deviation, by channel.
    rescale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @property
    def least_tokens(self) -> int:
        """Of one input of the vision tower, as is the next."""
        return 1

    @property
    @abstractmethod
    def most_tokens(self) -> int: ...

    @abstractmethod
    def sample_size(self, tokens: int) -> tuple[int, int]:
        """The height and width of an input with this many tokens."""


@dataclass(frozen=True, kw_only=True)
class TiledVision(Vision):
    """Idefics3's: an image is cut into square tiles, each of which fills a run of placeholder tokens."""

    tile_side: int
    tile_tokens: int

    @property
    def least_tokens(self) -> int:
        return self.tile_tokens

    @property
    def most_tokens(self) -> int:
        return self.tile_tokens

    def sample_size(self, tokens: int) -> tuple[int, int]:
        return self.tile_side, self.tile_side


@dataclass(frozen=True, kw_only=True)
class GridVision(Vision):
    """Qwen's: an image keeps its proportions, and has a token for each square of a grid."""

    token_side: int  # in pixels
    min_pixels: int
    max_pixels: int
    mrope: MRope

    @property
    def most_tokens(self) -> int:
        """An image that is enlarged has both sides rounded up, and the thinnest keeps one row."""
        least, most = self.min_pixels / self.token_side**2, self.max_pixels / self.token_side**2
        enlarged = (math.sqrt(least * MOST_ASPECT_RATIO) + 1) * (math.sqrt(least / MOST_ASPECT_RATIO) + 1)
        return int(max(most, enlarged, math.sqrt(most * MOST_ASPECT_RATIO)))

    def sample_size(self, tokens: int) -> tuple[int, int]:
        rows = next(rows for rows in range(math.isqrt(tokens), 0, -1) if tokens % rows == 0)
        return rows * self.token_side, tokens // rows * self.token_side

    def with_options(self, options: Mapping[str, Any]) -> "GridVision":
        """With the bounds in `mm_processor_kwargs`. One that is given alone moves the other if it must."""
        given = dict(options)
        if isinstance(size := given.get("size"), dict):
            del given["size"]
            given = {_EDGES.get(name) or name: value for name, value in size.items()} | given
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if name not in _EDGES.values():
                problem = (
                    f"has {brief(name)}, which is not supported; supported: min_pixels, max_pixels, size"
                )
                raise InvalidOption("mm_processor_kwargs", problem)
            if type(value) not in (int, float) or not 1 <= value < 2**40 or value % 1:
                problem = f"must have a positive whole number as {name}, not {brief(value)}"
                raise InvalidOption("mm_processor_kwargs", problem)
        least = int(given.get("min_pixels", min(self.min_pixels, given.get("max_pixels", math.inf))))
        most = int(given.get("max_pixels", max(self.max_pixels, least)))
        if least > most:
            raise InvalidOption("mm_processor_kwargs", f"has a min_pixels above its max_pixels of {most}")
        return replace(self, min_pixels=least, max_pixels=most)


def image_settings(folder: Path) -> dict[str, Any]:
    """The image processor's config, which may be in either of two files."""
    nested = read_optional(folder / "processor_config.json").get("image_processor")
    return nested if isinstance(nested, dict) else read_json(folder / "preprocessor_config.json")


def read_vision(folder: Path, config: dict[str, Any], settings: ModelSettings) -> Vision | None:
    """None if only text is served."""
    read, vision = _READERS.get(config["model_type"]), None
    if read and not settings.language_model_only:
        vision = read(folder, config)
    if not settings.mm_processor_kwargs:
        return vision
    if not isinstance(vision, GridVision):
        raise StartupError("--mm-processor-kwargs needs a Qwen model that takes images")
    try:
        return vision.with_options(parse_json(settings.mm_processor_kwargs, "--mm-processor-kwargs"))
    except InvalidOption as error:
        raise StartupError(f"--mm-processor-kwargs {error.problem}") from None


def _idefics3(folder: Path, config: dict[str, Any]) -> Vision:
    if (kind := config["text_config"]["model_type"]) not in _IDEFICS3_DECODERS:
        raise StartupError(
            f"a language model of type {kind} is not supported; supported: {', '.join(_IDEFICS3_DECODERS)}"
        )
    images, tower = image_settings(folder), config.get("vision_config") or {}
    try:
        side = tower.get("image_size", 224)
        cut = images.get("max_image_size", {}).get("longest_edge", 364)
        across, rest = divmod(side // tower.get("patch_size", 32), config.get("scale_factor", 2))
        colours = _colours(images, 0.5, 0.5)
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
    token = config.get("image_token_id", 128257)
    return TiledVision(tile_side=side, tile_tokens=across**2, image_token=token, **colours)


def _qwen(folder: Path, config: dict[str, Any], *, patch: int, token: int, mrope: MRope) -> Vision | None:
    """The keywords are the model type's defaults. Fine-tunes for text often come without an image processor."""
    try:
        images, tower = image_settings(folder), config["vision_config"]
        sizes = tower.get("patch_size", patch), tower.get("spatial_merge_size", 2)
        if (theirs := (images.get("patch_size", 14), images.get("merge_size", 2))) != sizes:
            raise ValueError(f"its patch and merge sizes are {theirs}, and the model's are {sizes}")
        sections = full_rope(config["text_config"]).get("mrope_section", mrope.sections)
        usual = GridVision(
            image_token=config.get("image_token_id", token),
            token_side=math.prod(sizes),
            min_pixels=56 * 56,
            max_pixels=28 * 28 * 1280,
            mrope=mrope._replace(sections=tuple(sections)),
            **_colours(images, _CLIP_MEAN, _CLIP_DEVIATION),
        )
        bounds = {name: images[name] for name in ("size", *_EDGES.values()) if images.get(name)}
        return usual.with_options(bounds)
    except (StartupError, InvalidOption, AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"it {error.problem}" if isinstance(error, InvalidOption) else error
        log.warning("serving only text, since the model has no usable image processor: %s", reason)
        return None


def _colours(images: dict[str, Any], mean: Any, deviation: Any) -> dict[str, Any]:
    """`mean` and `deviation` are the processor's defaults."""

    def by_channel(name: str, default: Any, neutral: float) -> tuple[float, ...]:
        value = images.get(name, default) if images.get("do_normalize", True) else neutral
        red, green, blue = value if isinstance(value, list) else [value] * 3
        return float(red), float(green), float(blue)

    return {
        "rescale": float(images.get("rescale_factor", 1 / 255)) if images.get("do_rescale", True) else 1.0,
        "mean": by_channel("image_mean", mean, 0),
        "deviation": by_channel("image_std", deviation, 1),
    }


_QWEN3_VL = partial(_qwen, patch=16, token=151655, mrope=MRope((24, 20, 20), True))
_QWEN3_5 = partial(_qwen, patch=16, token=248056, mrope=MRope((11, 11, 10), True))
# By model type. The worker has each one's tower in multimodal/registry.py.
_READERS: dict[str, Callable[[Path, dict[str, Any]], Vision | None]] = {
    "idefics3": _idefics3,
    "qwen2_5_vl": partial(_qwen, patch=14, token=151655, mrope=MRope((16, 24, 24), False)),
    "qwen3_vl": _QWEN3_VL,
    "qwen3_vl_moe": _QWEN3_VL,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
}
