"""One decoder for every family, driven by its config."""

from typing import NamedTuple

from torch import Tensor

from ..kernels.choice import kernels_for
from ..kernels.operands import Batch, Groups, Linear, Lora, Norm, Rope
from .config import ModelConfig
from .store import Loader


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    rope: Rope
    out: Linear
    mlp_norm: Norm
    gate_up: Linear
    down: Linear


class Decoder:
    def __init__(self, config: ModelConfig, loader: Loader) -> None:
        self._config = config
        self._kernels = kernels_for(loader.store.device.type)
        self._rotations = config.rotations().to(loader.store.device)
        roots = "model.", "model.text_model.", ""
        root = loader.stored(*(f"{each}embed_tokens" for each in roots)).removesuffix("embed_tokens")
        self._embedding = loader.tensor(f"{root}embed_tokens.weight", config.vocabulary, config.hidden)
        self._layers = [self._load_layer(loader, f"{root}layers.{index}.") for index in range(config.layers)]
        self._norm = self._load_norm(loader, f"{root}norm", config.hidden)
        if config.tied:
            loader.store.tied["lm_head.weight"] = f"{root}embed_tokens.weight"
            self._head = Linear(self._embedding, None)
        elif config.generates:
            self._head = loader.linear("", {"lm_head": config.vocabulary}, config.hidden)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding.index_select(0, tokens)

    def forward(self, x: Tensor, batch: Batch, pool: Tensor, *, every: bool = False) -> Tensor:
        """Store the KV of inputs x [tokens, hidden] in the pool. This overwrites x.

        Returns each row's last state, [rows, hidden], or with `every` all states, [tokens, hidden].
        """
        kernels = self._kernels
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

    def forward_adapted(
        self, x: Tensor, batch: Batch, pool: Tensor, loras: list[list[Lora]], groups: Groups, *, every: bool
    ) -> Tensor:
        """`forward` with adapters. Each layer has one Lora for each of the config's `products`."""
        kernels = self._kernels
        for index, (layer, (of_qkv, of_out, of_gate_up, of_down)) in enumerate(
            zip(self._layers, loras, strict=True)
        ):
            normed = kernels.rms_norm(x, layer.attention_norm)
            qkv = kernels.product(normed, layer.qkv)
            kernels.adapt(qkv, normed, of_qkv, groups)
            queries = kernels.rotate_and_store(qkv, layer.rope, pool, index, batch)
            found = kernels.attend(queries, pool, index, batch)
            kernels.add_linear(x, found, layer.out)
            kernels.adapt(x, found, of_out, groups)
            normed = kernels.rms_norm(x, layer.mlp_norm)
            gated = kernels.adapt_and_gate(kernels.product(normed, layer.gate_up), normed, of_gate_up, groups)
            kernels.add_linear(x, gated, layer.down)
            kernels.adapt(x, gated, of_down, groups)
        return x.index_select(0, batch.last) if len(batch.tiles) and not every else x

    def normed(self, states: Tensor) -> Tensor:
        return self._kernels.rms_norm(states, self._norm)

    def logits(self, states: Tensor) -> Tensor:
        """states: [rows, hidden]. Returns [rows, vocabulary]."""
        return self._kernels.norm_linear(states, self._norm, self._head)

    def _load_layer(self, loader: Loader, name: str) -> Layer:
        c = self._config
        query_norm, key_norm = (
            self._load_norm(loader, f"{name}self_attn.{part}", c.head_dim) if c.traits.qk_norm else None
            for part in ("q_norm", "k_norm")
        )
        qkv, out, gate_up, down = c.products()
        return Layer(
            attention_norm=self._load_norm(loader, f"{name}input_layernorm", c.hidden),
            qkv=loader.linear(name, *qkv),
            rope=Rope(self._rotations, query_norm, key_norm),
            out=loader.linear(name, *out),
            mlp_norm=self._load_norm(loader, f"{name}post_attention_layernorm", c.hidden),
            gate_up=loader.linear(name, *gate_up),
            down=loader.linear(name, *down),
        )

    def _load_norm(self, loader: Loader, name: str, width: int) -> Norm:
        return Norm(loader.tensor(f"{name}.weight", width), self._config.eps)
