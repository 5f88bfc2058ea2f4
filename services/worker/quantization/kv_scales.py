"""Reads the scales with which a checkpoint was calibrated for an FP8 KV cache."""

import math
from collections.abc import Mapping

from torch import Tensor

from kvbaton.errors import StartupError

# Within an attention block, as compressed-tensors, ModelOpt and AutoFP8 name them.
_NAMES = "{0}_scale", "{0}_proj.{0}_scale", "kv_scale"


def kv_scales(stored: Mapping[str, Tensor], block: str) -> tuple[float, float]:
    """What a layer's keys and values are divided by before they are rounded. Of one for each head, the largest."""
    return _scale(stored, block, "k"), _scale(stored, block, "v")


def _scale(stored: Mapping[str, Tensor], block: str, plane: str) -> float:
    name = next(filter(stored.__contains__, (block + each.format(plane) for each in _NAMES)), None)
    scale = float(stored[name].float().max()) if name else 1.0
    if not 0 < scale < math.inf:
        raise StartupError(f"weight {name} is {scale}, and a scale must be a positive number")
    return scale
