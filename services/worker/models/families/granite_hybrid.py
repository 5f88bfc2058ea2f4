"""Granite 4: Mamba2 and attention layers, each with a shared MLP, and in some models experts beside it."""

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ...kernels.experts_ref import Routing
from ...layers.attention import Attention
from ...layers.block import AttentionBlock, MlpBlock, pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.linear_attention import mamba2
from ...layers.mlp import GatedMlp
from ...layers.moe import MoE
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder, Multipliers


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    ctx.require("normalization_function", "rmsnorm", None)
    ctx.require("position_embedding_type", "rope", "nope", None)
    kinds, scale = (
        ctx.layer_types("linear_attention", "full_attention"),
        _factor(ctx, "residual_multiplier"),
    )
    layers = [
        pre_norm_layer(ctx, name, _attention(ctx, name, kinds[index]), _mlp(ctx, name), scale)
        for index, name in ctx.layers()
    ]
    inputs, divisor = _factor(ctx, "embedding_multiplier"), _factor(ctx, "logits_scaling")
    return Decoder(ctx, layers, Multipliers(inputs=inputs, logits=1 / divisor))


def _attention(ctx: BuildContext, name: str, kind: str) -> AttentionBlock:
    if kind == "linear_attention":
        return mamba2(ctx, f"{name}mamba.")
    rotations = ctx.rotations() if ctx.config.position_embedding_type == "rope" else None
    bias, scale = ctx.config.attention_bias, _factor(ctx, "attention_multiplier")
    return Attention(ctx, name, rotations, qkv_bias=bias, out_bias=bias, scale=scale)


def _mlp(ctx: BuildContext, name: str) -> MlpBlock:
    width = ctx.count("shared_intermediate_size")
    shared = GatedMlp(ctx, f"{name}shared_mlp.", width, inputs=("input_linear",), output="output_linear")
    if not ctx.config.num_local_experts:
        return shared
    count, routing = ctx.count("num_local_experts"), Routing(ctx.count("num_experts_per_tok"), True)
    return MoE(ctx, f"{name}block_sparse_moe.", count, ctx.count("intermediate_size"), routing, shared=shared)


def _factor(ctx: BuildContext, field: str) -> float:
    if (value := getattr(ctx.config, field)) is None or value <= 0:
        raise StartupError(f"the config's {field} must be a positive number, not {value!r}")
    return float(value)
