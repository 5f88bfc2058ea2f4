"""The language model of Gemma 3: sliding and full layers with a rope each, and a norm after every block."""

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import Layer, Residual
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder, Multipliers


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    ctx = BuildContext(checkpoint, loader, norm_offset=1.0)
    ctx.require("attn_logit_softcapping", None)
    ctx.require("final_logit_softcapping", None)
    ctx.require("use_bidirectional_attention", False, None)
    config, windows, layers = ctx.config, ctx.windows(), []
    for index, name in ctx.layers():
        attention = Attention(
            ctx,
            name,
            ctx.rotations(rope=config.rope_parameters[config.layer_types[index]]),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=True,
            scale=ctx.count("query_pre_attn_scalar") ** -0.5,
            window=windows[index],
        )
        first, second = sandwich_norms(ctx, name)
        layers.append(
            Layer(first, attention, second, GatedMlp(ctx, name, activation_field="hidden_activation"))
        )
    return Decoder(ctx, layers, Multipliers(embedding_multiplier(ctx)))


def sandwich_norms(ctx: BuildContext, name: str) -> list[Residual]:
    """The norms before and after a layer's attention, and those of its MLP."""
    return [
        Residual(ctx.norm(f"{name}{before}_layernorm"), after=ctx.norm(f"{name}{after}_layernorm"))
        for before, after in (("input", "post_attention"), ("pre_feedforward", "post_feedforward"))
    ]


def embedding_multiplier(ctx: BuildContext) -> float:
    """Gemma was trained with it rounded to the type of its weights."""
    return torch.tensor(ctx.hidden**0.5, dtype=ctx.loader.params.dtype).item()
