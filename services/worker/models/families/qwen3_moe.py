"""Qwen3-MoE: Qwen3's attention, and experts in most layers or all."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...kernels.experts_ref import Routing
from ...layers.attention import Attention
from ...layers.block import Feed, plain_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...layers.moe import Experts
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder

MODEL_TYPES = ("qwen3_moe",)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = BuildContext(checkpoint, loader)
    config, layers = parts.config, []
    bias, window = (
        config.attention_bias,
        0 if config.sliding_window is None else parts.count("sliding_window"),
    )
    for index, name in parts.layers():
        attention = Attention(
            parts, name, parts.rotations(), qkv_bias=bias, out_bias=bias, qk_norm=True, window=window
        )
        layers.append(plain_layer(parts, name, attention, _feed(parts, name, index)))
    return Decoder(parts, layers)


def _feed(parts: BuildContext, name: str, index: int) -> Feed:
    config = parts.config
    if (
        index in config.mlp_only_layers
        or not config.num_experts
        or (index + 1) % parts.count("decoder_sparse_step")
    ):
        return GatedMlp(parts, name)
    routing = Routing(parts.count("num_experts_per_tok"), config.norm_topk_prob)
    return Experts(
        parts, f"{name}mlp.", parts.count("num_experts"), parts.count("moe_intermediate_size"), routing
    )
