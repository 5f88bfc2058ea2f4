"""Mistral, in which every layer has the sliding window, if there is one and no `layer_types`."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    depth = ctx.count("num_hidden_layers")
    if getattr(ctx.config, "layer_types", None):
        windows = ctx.windows()
    else:
        windows = [0 if ctx.config.sliding_window is None else ctx.count("sliding_window")] * depth
    layers = [
        pre_norm_layer(
            ctx,
            name,
            Attention(ctx, name, ctx.rotations(), window=windows[index]),
            GatedMlp(ctx, name),
        )
        for index, name in ctx.layers()
    ]
    return Decoder(ctx, layers)
