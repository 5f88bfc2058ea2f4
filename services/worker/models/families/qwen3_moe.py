"""Qwen3-MoE and the language model of Qwen3-VL-MoE: Qwen3's attention, and experts in most layers or all."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...kernels.experts_ref import Routing
from ...layers.attention import Attention
from ...layers.block import MlpBlock, pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...layers.moe import MoE
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    config, layers = ctx.config, []
    bias, window = (
        config.attention_bias,
        0 if config.sliding_window is None else ctx.count("sliding_window"),
    )
    for index, name in ctx.layers():
        attention = Attention(
            ctx, name, ctx.rotations(), qkv_bias=bias, out_bias=bias, qk_norm=True, window=window
        )
        layers.append(pre_norm_layer(ctx, name, attention, _mlp(ctx, name, index)))
    return Decoder(ctx, layers)


def _mlp(ctx: BuildContext, name: str, index: int) -> MlpBlock:
    config = ctx.config
    if (
        index in config.mlp_only_layers
        or not config.num_experts
        or (index + 1) % ctx.count("decoder_sparse_step")
    ):
        return GatedMlp(ctx, name)
    normalizes = config.model_type == "qwen3_vl_moe_text" or config.norm_topk_prob
    routing = Routing(ctx.count("num_experts_per_tok"), normalizes)
    return MoE(ctx, f"{name}mlp.", ctx.count("num_experts"), ctx.count("moe_intermediate_size"), routing)
