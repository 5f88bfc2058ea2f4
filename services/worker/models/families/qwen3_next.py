"""Qwen3-Next and the language model of Qwen3.5: gated delta nets, with gated attention in some layers."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...kernels.experts_ref import Routing
from ...layers.attention import Attention
from ...layers.block import AttentionBlock, Layer, MlpBlock, pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.linear_attention import delta_net
from ...layers.mlp import GatedMlp
from ...layers.moe import MoE
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder
from ..mtp import MtpLayout


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader, norm_offset=1.0)
    ctx.require("attn_output_gate", True, None)
    ctx.require("output_gate_type", "silu", "swish", None)
    ctx.require("mamba_ssm_dtype", "float32", None)
    ctx.require("use_sliding_window", False, None)
    if ctx.config.model_type != "qwen3_next":
        ctx.require("mlp_only_layers", [], None)
        ctx.require("norm_topk_prob", True, None)
    kinds = ctx.layer_types("linear_attention", "full_attention")
    layers = [
        pre_norm_layer(ctx, name, _attention(ctx, name, kinds[index]), _mlp(ctx, name, index))
        for index, name in ctx.layers()
    ]
    return Decoder(ctx, layers)


def mtp_layout(target: BuildContext) -> MtpLayout:
    def load_layer(ctx: BuildContext, name: str = "mtp.layers.0.") -> Layer:
        mlp = _mlp(ctx, name, ctx.count("num_hidden_layers"))
        return pre_norm_layer(ctx, name, _attention(ctx, name, "full_attention"), mlp)

    target.require("mtp_use_dedicated_embeddings", False, None)
    return MtpLayout("mtp.", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", load_layer)


def _attention(ctx: BuildContext, name: str, kind: str) -> AttentionBlock:
    if kind == "linear_attention":
        return delta_net(ctx, name, by_key_head=ctx.config.model_type == "qwen3_next")
    # Qwen3.5 gives a token three positions (mrope_section), which in text are equal.
    rotations, bias = ctx.rotations(partial=True), ctx.config.attention_bias
    return Attention(ctx, name, rotations, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)


def _mlp(ctx: BuildContext, name: str, index: int) -> MlpBlock:
    config = ctx.config
    if config.model_type == "qwen3_next":
        listed = index in config.mlp_only_layers
        dense = listed or not config.num_experts or (index + 1) % ctx.count("decoder_sparse_step")
    else:
        dense = config.model_type == "qwen3_5_text"
    if dense:
        return GatedMlp(ctx, name)
    shared = GatedMlp(
        ctx,
        f"{name}mlp.shared_expert.",
        ctx.count("shared_expert_intermediate_size"),
        inputs=("gate_proj", "up_proj"),
        output="down_proj",
    )
    return MoE(
        ctx,
        f"{name}mlp.",
        ctx.count("num_experts"),
        ctx.count("moe_intermediate_size"),
        Routing(ctx.count("num_experts_per_tok"), getattr(config, "norm_topk_prob", True)),
        shared=shared,
        shared_gate="shared_expert_gate",
    )
