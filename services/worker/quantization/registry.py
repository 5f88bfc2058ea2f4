"""The weight formats, by the `method` of a `QuantConfig`."""

from typing import Any

import torch

from kvbaton.checkpoint.quant_config import QuantConfig

from .base import LinearMethod
from .four_bit import FourBitMethod
from .fp8 import Fp8Method
from .unquantized import UnquantizedMethod

LINEAR_METHODS: dict[str, type[LinearMethod[Any]]] = {
    "none": UnquantizedMethod,
    "fp8": Fp8Method,
    "int4": FourBitMethod,
    "mxfp4": FourBitMethod,
    "nvfp4": FourBitMethod,
}


def linear_method(config: QuantConfig, device: torch.device) -> LinearMethod[Any]:
    return LINEAR_METHODS[config.method](config, device)
