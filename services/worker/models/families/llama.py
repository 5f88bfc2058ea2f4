"""Llama."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import plain_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder

MODEL_TYPES = ("llama",)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = BuildContext(checkpoint, loader)
    bias, layers = parts.config.attention_bias, []
    for _, name in parts.layers():
        attention = Attention(parts, name, parts.rotations(), qkv_bias=bias, out_bias=bias)
        layers.append(plain_layer(parts, name, attention, GatedMlp(parts, name, bias=parts.config.mlp_bias)))
    return Decoder(parts, layers)
