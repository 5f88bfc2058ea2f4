"""Granite 4: Mamba2 and attention layers, each with a shared MLP, and in some models experts beside it."""

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

from ...kernels.experts_ref import Routing
from ...layers.attention import Attention
from ...layers.block import Feed, Mixer, plain_layer
from ...layers.build_context import BuildContext
from ...layers.linear_attention import mamba2
from ...layers.mlp import GatedMlp
from ...layers.moe import Experts
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder, Multipliers

MODEL_TYPES = ("granitemoehybrid",)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = BuildContext(checkpoint, loader)
    parts.require("normalization_function", "rmsnorm", None)
    parts.require("position_embedding_type", "rope", "nope", None)
    kinds, scale = (
        parts.layer_types("linear_attention", "full_attention"),
        _factor(parts, "residual_multiplier"),
    )
    layers = [
        plain_layer(parts, name, _mixer(parts, name, kinds[index]), _feed(parts, name), scale)
        for index, name in parts.layers()
    ]
    inputs, divisor = _factor(parts, "embedding_multiplier"), _factor(parts, "logits_scaling")
    return Decoder(parts, layers, Multipliers(inputs=inputs, logits=1 / divisor))


def _mixer(parts: BuildContext, name: str, kind: str) -> Mixer:
    if kind == "linear_attention":
        return mamba2(parts, name)
    rotations = parts.rotations() if parts.config.position_embedding_type == "rope" else None
    bias, scale = parts.config.attention_bias, _factor(parts, "attention_multiplier")
    return Attention(parts, name, rotations, qkv_bias=bias, out_bias=bias, scale=scale)


def _feed(parts: BuildContext, name: str) -> Feed:
    width = parts.count("shared_intermediate_size")
    shared = GatedMlp(parts, f"{name}shared_mlp.", width, inputs=("input_linear",), output="output_linear")
    if not parts.config.num_local_experts:
        return shared
    count, routing = parts.count("num_local_experts"), Routing(parts.count("num_experts_per_tok"), True)
    return Experts(
        parts, f"{name}block_sparse_moe.", count, parts.count("intermediate_size"), routing, shared=shared
    )


def _factor(parts: BuildContext, field: str) -> float:
    if (value := getattr(parts.config, field)) is None or value <= 0:
        raise StartupError(f"the config's {field} must be a positive number, not {value!r}")
    return float(value)
