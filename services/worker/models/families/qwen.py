"""Qwen2 and Qwen3, whose later layers may have a sliding window."""

from kvbaton.checkpoint import Checkpoint

from ..attention import Attention
from ..decoder import Decoder
from ..layer import plain_layer
from ..loader import Loader
from ..mlp import GatedMlp
from ..parts import Parts

MODEL_TYPES = ("qwen2", "qwen3")


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = Parts(checkpoint, loader)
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
