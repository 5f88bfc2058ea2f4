"""Mistral, in which every layer has the sliding window, if there is one and no `layer_types`."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import plain_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder

MODEL_TYPES = ("mistral",)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = BuildContext(checkpoint, loader)
    depth = parts.count("num_hidden_layers")
    if getattr(parts.config, "layer_types", None):
        windows = parts.windows()
    else:
        windows = [0 if parts.config.sliding_window is None else parts.count("sliding_window")] * depth
    layers = [
        plain_layer(
            parts,
            name,
            Attention(parts, name, parts.rotations(), window=windows[index]),
            GatedMlp(parts, name),
        )
        for index, name in parts.layers()
    ]
    return Decoder(parts, layers)
