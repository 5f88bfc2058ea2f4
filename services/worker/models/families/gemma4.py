"""The language model of Gemma 4. Its full-attention layers have larger heads than its sliding ones.

26B-A4B has experts beside each MLP. In E2B and E4B the last layers read the KV of earlier ones, and each layer has an
embedding of its own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ...kernels.experts_ref import Routing
from ...kernels.lora_operands import LoraBatch
from ...kernels.operands import Batch
from ...kvcache.layout import KV
from ...layers.attention import Attention
from ...layers.block import Layer, MlpBlock, Residual
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...layers.moe import MoE
from ...layers.per_layer_embedding import PerLayerEmbedding
from ...model_loader.config import count
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder, Multipliers
from .gemma3 import embedding_multiplier, sandwich_norms


class _MlpAndExperts(MoE):
    """Both read the layer's state through norms of their own, as the router does, and each output is normed."""

    def __init__(self, ctx: BuildContext, name: str, mlp: GatedMlp) -> None:
        experts, width = ctx.count("num_experts"), ctx.count("moe_intermediate_size")
        scales = ctx.loader.tensor(f"{name}router.per_expert_scale", experts)
        routing = Routing(
            ctx.count("top_k_experts"), True, logit_scale=ctx.hidden**-0.5, expert_scales=scales
        )
        router = ctx.unquantized_linear(f"{name}router.proj", experts, ctx.hidden)
        block = ctx.loader.stored(f"{name}experts.", f"{name}moe.experts.").removesuffix("experts.")
        super().__init__(ctx, block, experts, width, routing, activation="gelu_tanh", router=router)
        self._mlp, self._before = mlp, ctx.norm(f"{name}pre_feedforward_layernorm_2")
        self._after_mlp, self._after = (
            ctx.norm(f"{name}post_feedforward_layernorm_{each}") for each in (1, 2)
        )
        self._before_router = self._before._replace(
            weight=ctx.loader.tensor(f"{name}router.scale", ctx.hidden)
        )

    def add(self, x: Tensor, residual: Residual, lora: LoraBatch | None) -> None:
        self._add_routed(routed := torch.zeros_like(x), x, lora)
        dense = self._ranks.all_reduce_tp(self._mlp.partial_output(x, residual.before, lora))
        self._kernels.add_norm(both := self._kernels.rms_norm(dense, self._after_mlp), routed, self._after)
        self._kernels.add_norm(x, both, residual.after)

    def _logits_and_inputs(self, x: Tensor, lora: LoraBatch | None) -> tuple[Tensor, Tensor]:
        return self.router(x, lora, self._before_router), self._kernels.rms_norm(x, self._before)


@dataclass
class _Layer(Layer):
    index: int
    embedding: PerLayerEmbedding | None
    scalar: Tensor

    def forward(
        self, ctx: BuildContext, x: Tensor, batch: Batch, kept: Tensor | None, attended: Tensor | None = None
    ) -> Tensor:
        if self.embedding and self.index == 0:
            self.embedding.begin(x, batch)
        x = super().forward(ctx, x, batch, kept, attended)
        if self.embedding:
            self.embedding.add(self.index, x, batch, kept)
        return x.mul_(self.scalar)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    ctx.require("use_bidirectional_attention", "vision", None)
    ctx.require("hidden_activation", "gelu_pytorch_tanh")
    config, windows = ctx.config, ctx.windows()
    storing = ctx.count("num_hidden_layers") - config.num_kv_shared_layers
    if set(config.layer_types[: max(storing, 0)]) != set(config.layer_types):
        raise StartupError("the config's num_kv_shared_layers leaves a kind of layer without KV to read")
    if ctx.ranks.sizes.pp > 1 and (config.num_kv_shared_layers or config.hidden_size_per_layer_input):
        raise StartupError("--pp cannot divide this model: its last layers read what its first ones computed")
    embedding = PerLayerEmbedding(ctx) if config.hidden_size_per_layer_input else None
    layers: list[Layer] = []
    last_stored: dict[str, KV] = {}
    for index, name in ctx.layers():
        kind, own, shares = config.layer_types[index], config.per_layer_config[index], index >= storing
        attention = Attention(
            ctx,
            name,
            ctx.rotations(count(own, "head_dim"), config.rope_parameters[kind], partial=not windows[index]),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=True,
            scale=1.0,
            window=windows[index],
            kv_shape=(count(own, "num_key_value_heads"), own.head_dim),
            keys_as_values=config.attention_k_eq_v and not windows[index],
            shared=last_stored[kind] if shares else None,
        )
        attention.rope, last_stored[kind] = attention.rope._replace(normed_values=True), attention.kv
        width = ctx.count("intermediate_size") * (2 if shares and config.use_double_wide_mlp else 1)
        dense = GatedMlp(ctx, name, width, activation_field="hidden_activation")
        mlp: MlpBlock = _MlpAndExperts(ctx, name, dense) if config.enable_moe_block else dense
        first, second = sandwich_norms(ctx, name)
        layers.append(
            _Layer(first, attention, second, mlp, index, embedding, loader.tensor(f"{name}layer_scalar", 1))
        )
    multipliers = Multipliers(embedding_multiplier(ctx), logit_cap=config.final_logit_softcapping)
    return Decoder(ctx, layers, multipliers)
