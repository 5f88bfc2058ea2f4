"""Phi-3 and Phi-4: Mistral with fused projections, and in some models LongRoPE on a part of each head."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    windows, layers = ctx.windows(), []
    for index, name in ctx.layers():
        attention = Attention(ctx, name, ctx.rotations(partial=True), window=windows[index], fused="qkv_proj")
        layers.append(pre_norm_layer(ctx, name, attention, GatedMlp(ctx, name, inputs=("mlp.gate_up_proj",))))
    return Decoder(ctx, layers)
