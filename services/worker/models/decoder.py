"""One decoder for every family, driven by its config."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.choice import kernels_for
from ..kernels.operands import Batch, Linear, Norm, Rope
from .config import ModelConfig
from .weights import Weights


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    rope: Rope
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(
        self, config: ModelConfig, weights: Weights, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._kernels = kernels_for(device.type)
        loader = _Loader(config, weights, device, dtype)
        words = config.vocabulary
        embedding = loader.linear("model", {"embed_tokens": words}, config.hidden)
        self._embedding = embedding.weight
        self._layers = [loader.layer(f"model.layers.{index}") for index in range(config.layers)]
        self._norm = loader.norm("model.norm", config.hidden)
        self._head = embedding if config.tied else loader.linear("", {"lm_head": words}, config.hidden)

    def forward(self, tokens: Tensor, batch: Batch, pool: Tensor, *, every: bool = False) -> Tensor:
        """Store the KV of tokens [tokens] in the pool.

        Returns each row's last state, [rows, hidden], or with `every` all states, [tokens, hidden].
        """
        kernels = self._kernels
        x = self._embedding.index_select(0, tokens)
        for index, layer in enumerate(self._layers):
            qkv = kernels.norm_linear(x, layer.attention_norm, layer.qkv)
            queries = kernels.rotate_and_store(qkv, layer.rope, pool, index, batch)
            found = kernels.attend(queries, pool, index, batch)
            if (
                layer is self._layers[-1] and len(batch.tiles) and not every
            ):  # the other tokens have left their KV
                x, found = x.index_select(0, batch.last), found.index_select(0, batch.last)
            kernels.add_linear(x, found, layer.out)
            kernels.add_linear(x, kernels.norm_gated_linear(x, layer.mlp_norm, layer.gate_up), layer.down)
        return x

    def logits(self, states: Tensor) -> Tensor:
        """states: [rows, hidden]. Returns [rows, vocabulary]."""
        return self._kernels.norm_linear(states, self._norm, self._head)


class _Loader:
    """Knows the weights' names, and stacks the matrices that share an input."""

    def __init__(
        self, config: ModelConfig, weights: Weights, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._config, self._weights, self._device, self._dtype = config, weights, device, dtype
        self._rotations = config.rotations().to(device)

    def layer(self, name: str) -> Layer:
        c, traits = self._config, self._config.traits
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        queries, keys = c.heads * c.head_dim, c.kv_heads * c.head_dim
        query_norm, key_norm = (
            self.norm(f"{attention}.{part}", c.head_dim) if traits.qk_norm else None
            for part in ("q_norm", "k_norm")
        )
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        return Layer(
            attention_norm=self.norm(f"{name}.input_layernorm", c.hidden),
            qkv=self.linear(attention, qkv, c.hidden, traits.qkv_bias),
            rope=Rope(self._rotations, query_norm, key_norm),
            out=self.linear(attention, {"o_proj": c.hidden}, queries, traits.out_bias),
            mlp_norm=self.norm(f"{name}.post_attention_layernorm", c.hidden),
            gate_up=self.linear(mlp, {"gate_proj": c.mlp, "up_proj": c.mlp}, c.hidden, traits.mlp_bias),
            down=self.linear(mlp, {"down_proj": c.hidden}, c.mlp, traits.mlp_bias),
        )

    def linear(self, parent: str, outputs: dict[str, int], inputs: int, bias: bool = False) -> Linear:
        parts = {f"{parent}.{name}".lstrip("."): size for name, size in outputs.items()}
        return Linear(self._stack(parts, "weight", inputs), self._stack(parts, "bias") if bias else None)

    def norm(self, name: str, width: int) -> Norm:
        return Norm(self._stack({name: width}, "weight"), self._config.eps)

    def _stack(self, parts: dict[str, int], suffix: str, *rest: int) -> Tensor:
        stack = torch.empty(sum(parts.values()), *rest, device=self._device, dtype=self._dtype)
        for name, target in zip(parts, stack.split(list(parts.values())), strict=True):
            self._weights.fill(f"{name}.{suffix}", target)
        return stack
