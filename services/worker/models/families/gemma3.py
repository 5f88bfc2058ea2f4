"""The language model of Gemma 3: sliding and full layers with a rope each, and a norm after every block."""

import torch

from kvbaton.checkpoint.checkpoint import Checkpoint

from ...layers.attention import Attention
from ...layers.block import Branch, Layer
from ...layers.build_context import BuildContext
from ...layers.mlp import GatedMlp
from ...model_loader.sharded_loader import Loader
from ..decoder import Decoder, Multipliers

MODEL_TYPES = ("gemma3_text",)


def load(checkpoint: Checkpoint, loader: Loader) -> Decoder:
    parts = BuildContext(checkpoint, loader, norm_offset=1.0)
    parts.require("attn_logit_softcapping", None)
    parts.require("final_logit_softcapping", None)
    parts.require("use_bidirectional_attention", False, None)
    config, windows, layers = parts.config, parts.windows(), []
    for index, name in parts.layers():
        attention = Attention(
            parts,
            name,
            parts.rotations(rope=config.rope_parameters[config.layer_types[index]]),
            qkv_bias=config.attention_bias,
            out_bias=config.attention_bias,
            qk_norm=True,
            scale=parts.count("query_pre_attn_scalar") ** -0.5,
            window=windows[index],
        )
        first, second = (
            Branch(parts.norm(f"{name}{before}_layernorm"), after=parts.norm(f"{name}{after}_layernorm"))
            for before, after in (("input", "post_attention"), ("pre_feedforward", "post_feedforward"))
        )
        layers.append(
            Layer(first, attention, second, GatedMlp(parts, name, activation_field="hidden_activation"))
        )
    # Gemma was trained with this multiplier rounded to the type of its weights.
    multiplier = torch.tensor(parts.hidden**0.5, dtype=loader.store.dtype).item()
    return Decoder(parts, layers, Multipliers(embedding=multiplier))
