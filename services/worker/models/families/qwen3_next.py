"""Qwen3-Next and the language model of Qwen3.5: gated delta nets, with gated attention in some layers."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...kernels.experts_ref import Routing
from ...layers.attention import Attention
from ...layers.block import Feed, Mixer, plain_layer
from ...layers.build_context import BuildContext
from ...layers.linear_attention import delta_net
from ...layers.mlp import GatedMlp
from ...layers.moe import Experts
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder

MODEL_TYPES = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = BuildContext(checkpoint, loader, norm_offset=1.0)
    parts.require("attn_output_gate", True, None)
    parts.require("output_gate_type", "silu", "swish", None)
    parts.require("mamba_ssm_dtype", "float32", None)
    parts.require("use_sliding_window", False, None)
    if parts.config.model_type != "qwen3_next":
        parts.require("mlp_only_layers", [], None)
        parts.require("norm_topk_prob", True, None)
    kinds = parts.layer_types("linear_attention", "full_attention")
    layers = [
        plain_layer(parts, name, _mixer(parts, name, kinds[index]), _feed(parts, name, index))
        for index, name in parts.layers()
    ]
    return Decoder(parts, layers)


def _mixer(parts: BuildContext, name: str, kind: str) -> Mixer:
    if kind == "linear_attention":
        return delta_net(parts, name, by_key_head=parts.config.model_type == "qwen3_next")
    # Qwen3.5 gives a token three positions (mrope_section), which in text are equal.
    rotations, bias = parts.rotations(partial=True), parts.config.attention_bias
    return Attention(parts, name, rotations, qkv_bias=bias, out_bias=bias, qk_norm=True, gated=True)


def _feed(parts: BuildContext, name: str, index: int) -> Feed:
    config = parts.config
    if config.model_type == "qwen3_next":
        listed = index in config.mlp_only_layers
        dense = listed or not config.num_experts or (index + 1) % parts.count("decoder_sparse_step")
    else:
        dense = config.model_type == "qwen3_5_text"
    if dense:
        return GatedMlp(parts, name)
    shared = GatedMlp(
        parts,
        f"{name}mlp.shared_expert.",
        parts.count("shared_expert_intermediate_size"),
        inputs=("gate_proj", "up_proj"),
        output="down_proj",
    )
    return Experts(
        parts,
        f"{name}mlp.",
        parts.count("num_experts"),
        parts.count("moe_intermediate_size"),
        Routing(parts.count("num_experts_per_tok"), getattr(config, "norm_topk_prob", True)),
        shared=shared,
        shared_gate="shared_expert_gate",
    )
