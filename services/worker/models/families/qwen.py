"""Qwen2 and Qwen3, whose later layers may have a sliding window."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import plain_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder

MODEL_TYPES = ("qwen2", "qwen3")


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = BuildContext(checkpoint, loader)
    third = parts.config.model_type == "qwen3"
    bias, windows, layers = third and parts.config.attention_bias, parts.windows(), []
    for index, name in parts.layers():
        attention = Attention(
            parts,
            name,
            parts.rotations(),
            qkv_bias=bias or not third,
            out_bias=bias,
            qk_norm=third,
            window=windows[index],
        )
        layers.append(plain_layer(parts, name, attention, GatedMlp(parts, name)))
    return Decoder(parts, layers)
