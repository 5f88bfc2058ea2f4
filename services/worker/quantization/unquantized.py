"""Weights in the model's own dtype."""

from collections.abc import Mapping

import torch
from torch import Tensor

from kvbaton.checkpoint.quant_config import QuantConfig
from kvbaton.errors import StartupError

from ..distributed.weight_shard import WeightShard, split_stack, stacked_shape
from ..kernels.dispatch import pair_for
from ..kernels.experts_ref import Routes
from ..kernels.operands import Epilogue, Matrix, Norm
from .base import LinearMethod, WeightLoader


class UnquantizedMethod(LinearMethod[Matrix]):
    """Holds each weight as one tensor of the model's dtype."""

    label = "unquantized"

    def __init__(self, config: QuantConfig, device: torch.device) -> None:
        super().__init__(config, device)
        self._linear = pair_for("linear", device.type).linear
        self._grouped_matmul = pair_for("experts", device.type).grouped_matmul

    def load(
        self, loader: WeightLoader, shards: dict[str, WeightShard], bias: Tensor | None, experts: int = 0
    ) -> Matrix:
        stack = loader.allocate(*stacked_shape(shards))
        for name, target in split_stack(stack, shards).items():
            loader.fill(name, target, shards[name])
        return Matrix(stack.view(experts, -1, stack.shape[-1]) if experts else stack, bias)

    def apply(
        self, x: Tensor, weights: Matrix, norm: Norm | None, epilogue: Epilogue, out: Tensor | None
    ) -> Tensor:
        return self._linear(x, weights, norm, epilogue, out)

    def apply_experts(
        self, x: Tensor, weights: Matrix, routes: Routes, *, per_token: bool, gated: bool
    ) -> Tensor:
        return self._grouped_matmul(x, weights, routes, per_token, gated)

    def dequantize(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        if (weight := stored[name]).is_floating_point() and weight.itemsize == 1:
            raise StartupError(f"weight {name} is {weight.dtype}, and the config has no quantization_config")
        return weight

    def is_stored(self, name: str, stored: Mapping[str, Tensor]) -> bool:
        return False

    def weight_of(self, name: str) -> str | None:
        return None

    def held_shapes(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {name: shape}

    def from_update(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        return {name: weight}
