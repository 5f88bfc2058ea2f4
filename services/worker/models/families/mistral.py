"""Mistral, in which every layer has the sliding window, if there is one and no `layer_types`."""

from kvbaton.checkpoint import Checkpoint

from ..attention import Attention
from ..decoder import Decoder
from ..layer import plain_layer
from ..mlp import GatedMlp
from ..parts import Parts
from ..store import Loader

MODEL_TYPES = ("mistral",)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = Parts(checkpoint, loader)
    names = parts.layer_names()
    if getattr(parts.config, "layer_types", None):
        windows = parts.windows()
    else:
        windows = [0 if parts.config.sliding_window is None else parts.count("sliding_window")] * len(names)
    layers = [
        plain_layer(
            parts, name, Attention(parts, name, parts.rotations(), window=window), GatedMlp(parts, name)
        )
        for name, window in zip(names, windows, strict=True)
    ]
    return Decoder(parts, layers)
