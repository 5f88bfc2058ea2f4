"""DeepSeek-V3: latent attention, a few dense layers, then experts chosen by group beside a shared one."""

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...kernels.experts_ref import Routing
from ...layers.block import Feed, plain_layer
from ...layers.build_context import BuildContext
from ...layers.mla import LatentAttention
from ...layers.mlp import GatedMlp
from ...layers.moe import Experts
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder

MODEL_TYPES = ("deepseek_v3",)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = BuildContext(checkpoint, loader)
    parts.require("scoring_func", "sigmoid", None)
    parts.require("topk_method", "noaux_tc", None)
    parts.require("moe_layer_freq", 1, None)
    layers = []
    for index, name in parts.layers():
        feed: Feed = (
            GatedMlp(parts, name) if index < parts.config.first_k_dense_replace else _experts(parts, name)
        )
        layers.append(plain_layer(parts, name, LatentAttention(parts, name), feed))
    return Decoder(parts, layers)


def _experts(parts: BuildContext, layer: str) -> Experts:
    config, name = parts.config, f"{layer}mlp."
    count, width = parts.count("n_routed_experts"), parts.count("moe_intermediate_size")
    routing = Routing(
        top=parts.count("num_experts_per_tok"),
        normalised=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        bias=parts.loader.tensor(f"{name}gate.e_score_correction_bias", count, dtype=torch.float32),
        groups=parts.count("n_group"),
        top_groups=parts.count("topk_group"),
    )
    shared = None
    if config.n_shared_experts:
        shared = GatedMlp(
            parts,
            f"{name}shared_experts.",
            width * parts.count("n_shared_experts"),
            inputs=("gate_proj", "up_proj"),
            output="down_proj",
        )
    return Experts(parts, name, count, width, routing, shared=shared)
