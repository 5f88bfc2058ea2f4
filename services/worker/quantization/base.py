"""The interface of a weight format: how a linear layer's weight is read, held, updated and multiplied.

A weight is named as in an unquantized checkpoint, such as "model.layers.0.mlp.up_proj.weight". A method may hold it
as several tensors, such as values and scales. Those are its *held tensors*, and weight updates go by their names.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from kvbaton.checkpoint.quant_config import QuantConfig
from kvbaton.errors import StartupError

from ..distributed.collectives import Ranks
from ..distributed.weight_shard import WeightShard
from ..kernels.experts_ref import Routes
from ..kernels.operands import Epilogue, Norm

W = TypeVar("W")  # what a method keeps for one layer; only the method and its kernels look inside


class WeightLoader(Protocol):
    """What a method uses to load a layer."""

    ranks: Ranks

    @property
    def stored_tensors(self) -> Mapping[str, Tensor]:
        """The checkpoint's tensors as they are on disk. Empty for random weights and in a dry run."""

    def allocate(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Device memory that counts as weights. In a dry run it is on the meta device."""

    def read(self, name: str, shape: tuple[int, ...], shard: WeightShard | None) -> Tensor:
        """A temporary, unquantized copy on the device of a weight of this whole shape, or of a shard of it."""

    def fill(self, name: str, target: Tensor, shard: WeightShard | None = None) -> Tensor:
        """Load an unquantized weight into a view of what `allocate` gave, and register it."""

    def register(self, name: str, target: Tensor, shard: WeightShard | None) -> Tensor:
        """Make a held tensor known to weight updates."""


class LinearMethod(ABC, Generic[W]):
    """One weight format. LoRA wraps `apply` and `apply_experts`, so a method need not know of it."""

    label: str  # the format's name in messages
    needs_experts = False  # whether `apply_experts` reads `Routes.experts`

    def __init__(self, config: QuantConfig, device: torch.device) -> None:
        self.config, self.device = config, device

    @property
    def held_form(self) -> Hashable:
        """Equal for two methods whose held tensors mean the same."""
        return self.config.method, self.config.group_size

    @abstractmethod
    def load(
        self, loader: WeightLoader, shards: dict[str, WeightShard], bias: Tensor | None, experts: int = 0
    ) -> W:
        """Load these weights as one, concatenated along their outputs.

        With `experts`, the concatenation is that many matrices of equal size, for `apply_experts`.
        """

    @abstractmethod
    def apply(
        self, x: Tensor, weights: W, norm: Norm | None, epilogue: Epilogue, out: Tensor | None
    ) -> Tensor:
        """Multiply x [tokens, inputs], after its RMSNorm if there is one. The arguments are `linear_ref.linear`'s.

        A method without fused kernels can run the norm and the gate of kernels/elementwise.py around its matmul.
        """

    @abstractmethod
    def apply_experts(
        self, x: Tensor, weights: W, routes: Routes, *, per_token: bool, activation: str | None
    ) -> Tensor:
        """Multiply each (token, expert) pair by its expert's matrix, as `experts_ref.grouped_matmul` does."""

    @abstractmethod
    def dequantize(self, name: str, stored: Mapping[str, Tensor]) -> Tensor:
        """Any tensor of a checkpoint in this format, as plain numbers."""

    @abstractmethod
    def is_stored(self, name: str, stored: Mapping[str, Tensor]) -> bool:
        """Whether a checkpoint in this format has this weight quantized. Most leave a few unquantized."""

    @abstractmethod
    def weight_of(self, name: str) -> str | None:
        """For a stored or held tensor that is not named as a weight is, such as a scale, the weight that it is of."""

    def packed_shapes(self, stored: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
        """The shapes of the weights that are not stored as one tensor of their own name and shape."""
        return {}

    def stacking_key(self, name: str, stored: Mapping[str, Tensor]) -> Hashable:
        """A dense layer's weights are loaded as one only if their keys are equal."""
        return None

    @abstractmethod
    def held_shapes(self, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        """The held tensors of a whole weight. An update must bring all of them or none."""

    @abstractmethod
    def from_update(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """The held tensors for a whole weight that a trainer has sent."""

    def from_checkpoint(self, name: str, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The held tensors for a whole weight that `is_stored`, without rounding it again."""
        return self.from_update(name, self.dequantize(name, stored))

    def check_update(self, tensors: Mapping[str, Tensor]) -> str | None:
        """Why these held tensors cannot be applied together, if they cannot."""
        return None


def check_shape(name: str, stored: Sequence[int], implied: Sequence[int]) -> None:
    if list(stored) != list(implied):
        raise StartupError(f"weight {name} has shape {list(stored)}, but the config implies {list(implied)}")
