"""Weights in the model's own dtype."""

from collections.abc import Mapping

from torch import Tensor

from kvbaton.errors import StartupError

from ..distributed.weight_shard import WeightShard, split_stack, stacked_shape
from ..kernels.operands import Matrix
from .base import WeightLoader
from .matrix import MatrixMethod


class UnquantizedMethod(MatrixMethod):
    """Holds each weight as one tensor of the model's dtype."""

    label = "unquantized"

    def load(
        self, loader: WeightLoader, shards: dict[str, WeightShard], bias: Tensor | None, experts: int = 0
    ) -> Matrix:
        stack = loader.allocate(*stacked_shape(shards))
        for name, target in split_stack(stack, shards).items():
            loader.fill(name, target, shards[name])
        return Matrix(stack.view(experts, -1, stack.shape[-1]) if experts else stack, bias)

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
