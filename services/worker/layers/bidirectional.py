"""A transformer layer in which every token attends to all others: BERT's, and a vision tower's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvbaton.errors import StartupError

from ..kernels.operands import Matrix
from ..model_loader.sharded_loader import Loader

_TANH_GELU = partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": F.relu,
    "silu": F.silu,
}
# Not cuDNN, which builds a plan for every new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class LayerNorm(NamedTuple):
    """A LayerNorm with its weights."""

    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, *self)


def project(x: Tensor, matrix: Matrix) -> Tensor:
    return F.linear(x, matrix.weight, matrix.bias)


class Block(NamedTuple):
    """One layer's attention and MLP. The model applies the norms, before or after them."""

    heads: int
    activation: Callable[[Tensor], Tensor]
    qkv: Matrix
    out: Matrix
    attention_norm: LayerNorm
    up: Matrix
    down: Matrix
    mlp_norm: LayerNorm

    def attend(self, x: Tensor, visible: Tensor | None = None) -> Tensor:
        """x: [sequences, tokens, hidden]. visible: [sequences, 1, 1, tokens], false in padding."""
        queries, keys, values = project(x, self.qkv).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        with sdpa_kernel(_BACKENDS):
            found = F.scaled_dot_product_attention(queries, keys, values, visible)
        return project(found.transpose(1, 2).flatten(2), self.out)

    def mlp(self, x: Tensor) -> Tensor:
        return project(self.activation(project(x, self.up)), self.down)


def layer_norm(loader: Loader, name: str, width: int, eps: float) -> LayerNorm:
    """The first BERT checkpoints have the older names."""
    weight, bias = (
        loader.stored(f"{name}.weight", f"{name}.gamma"),
        loader.stored(f"{name}.bias", f"{name}.beta"),
    )
    return LayerNorm(loader.tensor(weight, width), loader.tensor(bias, width), eps)


def activation(name: str) -> Callable[[Tensor], Tensor]:
    if name not in _ACTIVATIONS:
        raise StartupError(f"activation {name!r} is not supported; supported: {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]
