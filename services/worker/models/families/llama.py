"""Llama."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    bias, layers = ctx.config.attention_bias, []
    for _, name in ctx.layers():
        attention = Attention(ctx, name, ctx.rotations(), qkv_bias=bias, out_bias=bias)
        layers.append(pre_norm_layer(ctx, name, attention, GatedMlp(ctx, name, bias=ctx.config.mlp_bias)))
    return Decoder(ctx, layers)
