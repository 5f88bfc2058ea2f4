"""Qwen2 and Qwen3, whose later layers may have a sliding window."""

from kvbaton.checkpoint import Checkpoint

from ..attention import Attention
from ..decoder import Decoder
from ..layer import plain_layer
from ..mlp import GatedMlp
from ..parts import Parts
from ..store import Loader

MODEL_TYPES = ("qwen2", "qwen3")


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = Parts(checkpoint, loader)
    third = parts.config.model_type == "qwen3"
    bias, layers = third and parts.config.attention_bias, []
    for name, window in zip(parts.layer_names(), parts.windows(), strict=True):
        attention = Attention(
            parts,
            name,
            parts.rotations(),
            qkv_bias=bias or not third,
            out_bias=bias,
            qk_norm=third,
            window=window,
        )
        layers.append(plain_layer(parts, name, attention, GatedMlp(parts, name)))
    return Decoder(parts, layers)
