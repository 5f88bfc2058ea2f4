"""Nemotron-H and Nemotron 3: each layer is one block, of Mamba2, of attention without rope, of experts or an MLP."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import AttentionBlock, Layer, MlpBlock, Residual
from ...layers.build_context import BuildContext
from ...layers.linear_attention import mamba2
from ...layers.mlp import SquaredReluMlp
from ...layers.moe import LatentMoE, MoE
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder
from .deepseek_v3 import routing_by_group

# This family's names for the fields that the blocks read.
_FIELDS = {
    "rms_norm_eps": "layer_norm_epsilon",
    "hidden_act": "mamba_hidden_act",
    "mamba_n_heads": "mamba_num_heads",
    "mamba_n_groups": "n_groups",
    "mamba_d_state": "ssm_state_size",
    "mamba_d_head": "mamba_head_dim",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_proj_bias": "use_bias",
}


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    vars(ctx.config).update({usual: getattr(ctx.config, own) for usual, own in _FIELDS.items()})
    ctx.require("mlp_hidden_act", "relu2")
    ctx.require("mlp_bias", False)
    ctx.require("attention_bias", False)
    ctx.require("sliding_window", None)
    kinds, layers = ctx.layer_types("linear_attention", "full_attention", "moe", "mlp"), []
    for index, name in ctx.layers():
        residual, kind = Residual(ctx.norm(f"{name}norm")), kinds[index]
        if kind.endswith("attention"):
            layers.append(Layer(residual, _attention(ctx, name, kind), residual, None))
        else:
            layers.append(Layer(residual, None, residual, _mlp(ctx, f"{name}mixer.", kind)))
    return Decoder(ctx, layers, embedding="embeddings", norm="norm_f")


def _attention(ctx: BuildContext, name: str, kind: str) -> AttentionBlock:
    if kind == "linear_attention":
        return mamba2(ctx, f"{name}mixer.", norm_by_group=True)
    return Attention(ctx, name, None, module="mixer")


def _mlp(ctx: BuildContext, block: str, kind: str) -> MlpBlock:
    if kind == "mlp":
        return SquaredReluMlp(ctx, block, ctx.count("intermediate_size"))
    shared = SquaredReluMlp(ctx, f"{block}shared_experts.", ctx.count("moe_shared_expert_intermediate_size"))
    count, width = ctx.count("n_routed_experts"), ctx.count("moe_intermediate_size")
    experts = LatentMoE if ctx.config.moe_latent_size else MoE
    return experts(
        ctx, block, count, width, routing_by_group(ctx, block), shared=shared, activation="squared_relu"
    )
