"""DeepSeek-V3: MLA, a few dense layers, then experts chosen by group beside a shared one.

Kimi K2 and GLM-4.7-Flash are the same. Families that differ only in their attention use `build` and `head_after`.
"""

from collections.abc import Callable

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...kernels.experts_ref import Routing
from ...layers.block import AttentionBlock, Layer, MlpBlock, pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.mla import MLAttention
from ...layers.mlp import GatedMlp
from ...layers.moe import MoE
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder
from ..mtp import MtpLayout

LoadAttention = Callable[[BuildContext, str], AttentionBlock]  # from a layer's name


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    return build(BuildContext(checkpoint, loader), MLAttention)


def mtp_layout(target: BuildContext) -> MtpLayout:
    return head_after(target, MLAttention)


def build(ctx: BuildContext, attention: LoadAttention) -> Decoder:
    ctx.require("scoring_func", "sigmoid", None)
    ctx.require("topk_method", "noaux_tc", None)
    ctx.require("moe_layer_freq", 1, None)
    kinds, layers = getattr(ctx.config, "mlp_layer_types", None), []
    for index, name in ctx.layers():
        dense = kinds[index] == "dense" if kinds else index < ctx.config.first_k_dense_replace
        mlp: MlpBlock = GatedMlp(ctx, name) if dense else _experts(ctx, name)
        layers.append(pre_norm_layer(ctx, name, attention(ctx, name), mlp))
    return Decoder(ctx, layers)


def head_after(target: BuildContext, attention: LoadAttention) -> MtpLayout:
    """An MTP head that is stored as one more layer."""

    def load_layer(ctx: BuildContext) -> Layer:
        return pre_norm_layer(ctx, name, attention(ctx, name), _experts(ctx, name))

    name = f"{target.root}layers.{target.count('num_hidden_layers')}."
    return MtpLayout(name, "enorm", "hnorm", "eh_proj", "shared_head.norm", load_layer)


def routing_by_group(ctx: BuildContext, block: str) -> Routing:
    bias = f"{block}gate.e_score_correction_bias"
    return Routing(
        top=ctx.count("num_experts_per_tok"),
        normalized=bool(ctx.config.norm_topk_prob),
        scale=ctx.config.routed_scaling_factor,
        bias=ctx.loader.tensor(bias, ctx.count("n_routed_experts"), dtype=torch.float32),
        groups=ctx.count("n_group"),
        top_groups=ctx.count("topk_group"),
    )


def _experts(ctx: BuildContext, layer: str) -> MoE:
    name, width, shared = f"{layer}mlp.", ctx.count("moe_intermediate_size"), None
    if ctx.config.n_shared_experts:
        block, wide = f"{name}shared_experts.", width * ctx.count("n_shared_experts")
        shared = GatedMlp(ctx, block, wide, inputs=("gate_proj", "up_proj"), output="down_proj")
    return MoE(ctx, name, ctx.count("n_routed_experts"), width, routing_by_group(ctx, name), shared=shared)
