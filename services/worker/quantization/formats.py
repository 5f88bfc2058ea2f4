"""Finds each weight's `LinearMethod`. A checkpoint has one format, or 4 bits for some modules and FP8 for others."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kvbaton.checkpoint.quant_config import UNQUANTIZED, QuantConfig

from .base import LinearMethod
from .registry import linear_method


class WeightFormats:
    """The methods of a model's quantized weights. The first also rounds weights that are stored unquantized."""

    def __init__(self, configs: Sequence[QuantConfig], device: torch.device) -> None:
        self.methods = [linear_method(config, device) for config in configs]
        self._unquantized = linear_method(UNQUANTIZED, device)

    @property
    def label(self) -> str:
        return " and ".join(method.label for method in self.methods)

    def stored_in(self, name: str, stored: Mapping[str, Tensor]) -> LinearMethod[Any] | None:
        """None if the files have this weight unquantized."""
        return next((method for method in self.methods if method.is_stored(name, stored)), None)

    def configured_for(self, name: str) -> LinearMethod[Any] | None:
        """What `stored_in` would say if there were files."""
        return next((method for method in self.methods if method.config.covers(name)), None)

    def dequantize(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        method = self.stored_in(name, stored) or next(iter(self.methods), self._unquantized)
        return method.dequantize(name, stored)

    def weight_of(self, name: str) -> str | None:
        return next(filter(None, (method.weight_of(name) for method in self.methods)), None)

    def packed_shapes(self, stored: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
        return {name: shape for each in self.methods for name, shape in each.packed_shapes(stored).items()}
