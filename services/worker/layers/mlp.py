"""The gated feed-forward block."""

from torch import Tensor

from ..distributed.partition import scaled
from ..model_loader.config import Product
from .block import Branch
from .build_context import BuildContext

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


class GatedMlp:
    def __init__(
        self,
        parts: BuildContext,
        name: str,
        width: int | None = None,
        *,
        bias: bool = False,
        activation_field: str = "hidden_act",
        inputs: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj"),
        output: str = "mlp.down_proj",
    ) -> None:
        """`name` is the layer's. `inputs` names the gate and the up projection, or one matrix with both."""
        width = width or parts.count("intermediate_size")
        self.kernels, self._ranks = parts.kernels, parts.ranks
        self.activation = _ACTIVATIONS[parts.require(activation_field, *_ACTIVATIONS)]
        own, halves = parts.ranks.width(width), 2 // len(inputs)
        rows = dict.fromkeys(inputs, tuple(scaled(own, 1, half * width) for half in range(halves)))
        self.products = [
            Product(dict.fromkeys(inputs, halves * width), parts.hidden, bias, rows),
            Product({output: parts.hidden}, width, bias, columns=own),
        ]
        self.gate_up, self.down = (parts.loader.linear(name, *product) for product in self.products)

    def add(self, x: Tensor, branch: Branch) -> None:
        inner = self.kernels.norm_gated_linear(x, branch.before, self.gate_up, self.activation)
        branch.join(self.kernels, self._ranks, x, inner, self.down)
