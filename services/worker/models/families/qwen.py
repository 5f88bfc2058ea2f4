"""Qwen2 and Qwen3, whose later layers may have a sliding window, and the language models of their VL kinds."""

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import pre_norm_layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader)
    third = ctx.config.model_type.startswith("qwen3")
    bias, layers = third and ctx.config.attention_bias, []
    windows = None if ctx.config.model_type == "qwen3_vl_text" else ctx.windows()
    for index, name in ctx.layers():
        attention = Attention(
            ctx,
            name,
            ctx.rotations(),
            qkv_bias=bias or not third,
            out_bias=bias,
            qk_norm=third,
            window=windows[index] if windows else 0,
        )
        layers.append(pre_norm_layer(ctx, name, attention, GatedMlp(ctx, name)))
    return Decoder(ctx, layers)
