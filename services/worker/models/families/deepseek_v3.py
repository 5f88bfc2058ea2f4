"""DeepSeek-V3: MLA, a few dense layers, then experts chosen by group beside a shared one."""

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...kernels.experts_ref import Routing
from ...layers.block import Layer, MlpBlock, pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.mla import MLAttention
from ...layers.mlp import GatedMlp
from ...layers.moe import MoE
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder
from ..mtp import MtpLayout


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    ctx.require("scoring_func", "sigmoid", None)
    ctx.require("topk_method", "noaux_tc", None)
    ctx.require("moe_layer_freq", 1, None)
    layers = []
    for index, name in ctx.layers():
        mlp: MlpBlock = (
            GatedMlp(ctx, name) if index < ctx.config.first_k_dense_replace else _experts(ctx, name)
        )
        layers.append(pre_norm_layer(ctx, name, MLAttention(ctx, name), mlp))
    return Decoder(ctx, layers)


def mtp_layout(target: BuildContext) -> MtpLayout:
    def load_layer(ctx: BuildContext) -> Layer:
        return pre_norm_layer(ctx, name, MLAttention(ctx, name), _experts(ctx, name))

    name = f"{target.root}layers.{target.count('num_hidden_layers')}."
    return MtpLayout(name, "enorm", "hnorm", "eh_proj", "shared_head.norm", load_layer)


def _experts(ctx: BuildContext, layer: str) -> MoE:
    config, name = ctx.config, f"{layer}mlp."
    count, width = ctx.count("n_routed_experts"), ctx.count("moe_intermediate_size")
    routing = Routing(
        top=ctx.count("num_experts_per_tok"),
        normalized=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        bias=ctx.loader.tensor(f"{name}gate.e_score_correction_bias", count, dtype=torch.float32),
        groups=ctx.count("n_group"),
        top_groups=ctx.count("topk_group"),
    )
    shared = None
    if config.n_shared_experts:
        shared = GatedMlp(
            ctx,
            f"{name}shared_experts.",
            width * ctx.count("n_shared_experts"),
            inputs=("gate_proj", "up_proj"),
            output="down_proj",
        )
    return MoE(ctx, name, count, width, routing, shared=shared)
