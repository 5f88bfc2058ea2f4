"""The gated feed-forward block."""

from torch import Tensor

from .config import Product
from .layer import Branch
from .parts import Parts

_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


class GatedMlp:
    def __init__(
        self,
        parts: Parts,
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
        self.kernels = parts.kernels
        self.activation = _ACTIVATIONS[parts.require(activation_field, *_ACTIVATIONS)]
        self.products = [
            Product(dict.fromkeys(inputs, 2 * width // len(inputs)), parts.hidden, bias),
            Product({output: parts.hidden}, width, bias),
        ]
        self.gate_up, self.down = (parts.loader.linear(name, *product) for product in self.products)

    def add(self, x: Tensor, branch: Branch) -> None:
        inner = self.kernels.norm_gated_linear(x, branch.before, self.gate_up, self.activation)
        branch.join(self.kernels, x, inner, self.down)
