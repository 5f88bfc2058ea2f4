"""Llama."""

from kvbaton.checkpoint import Checkpoint

from ..attention import Attention
from ..decoder import Decoder
from ..layer import plain_layer
from ..loader import Loader
from ..mlp import GatedMlp
from ..parts import Parts

MODEL_TYPES = ("llama",)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = Parts(checkpoint, loader)
    bias, layers = parts.config.attention_bias, []
    for _, name in parts.layers():
        attention = Attention(parts, name, parts.rotations(), qkv_bias=bias, out_bias=bias)
        layers.append(plain_layer(parts, name, attention, GatedMlp(parts, name, bias=parts.config.mlp_bias)))
    return Decoder(parts, layers)
