"""What the decoder needs to know about a model, and how each family's config says it."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from kvbaton.checkpoint import Checkpoint
from kvbaton.errors import StartupError


class Traits(NamedTuple):
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False


FAMILIES: dict[str, Callable[[Any], Traits]] = {
    "llama": lambda c: Traits(qkv_bias=c.attention_bias, out_bias=c.attention_bias, mlp_bias=c.mlp_bias),
    "qwen2": lambda c: Traits(qkv_bias=True),
    "qwen3": lambda c: Traits(qkv_bias=c.attention_bias, out_bias=c.attention_bias, qk_norm=True),
}
# Dynamic scaling changes nothing within the trained length, and no sequence goes beyond it.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "dynamic")


@dataclass(frozen=True, eq=False)
class ModelConfig:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocabulary: int
    eps: float
    tied: bool
    traits: Traits
    stored_dtype: torch.dtype | None
    context_length: int
    frequencies: Tensor  # [head_dim / 2], radians per position
    rope_scale: float

    def matrix_elements(self) -> int:
        layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp
        return self.hidden * (self.layers * layer + self.vocabulary * (1 if self.tied else 2))

    def rotations(self) -> Tensor:
        """[position, 2 (cos, sin), head_dim / 2], float32"""
        angles = torch.arange(self.context_length, dtype=torch.float32)[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    rope_type = checkpoint.config["rope_parameters"]["rope_type"]
    if rope_type not in _ROPE_TYPES:
        raise StartupError(f"rope type {rope_type!r} is not supported; supported: {', '.join(_ROPE_TYPES)}")
    try:
        return _convert(AutoConfig.for_model(**copy.deepcopy(checkpoint.config)), checkpoint.context_length)
    except StartupError:
        raise
    except Exception as error:  # transformers refuses a bad field with errors of many types
        raise StartupError(f"the model's config is not valid: {' '.join(str(error).split())}") from None


def _convert(config: Any, context_length: int) -> ModelConfig:
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"activation {config.hidden_act!r} is not supported; supported: silu")
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    if sliding and (config.sliding_window or 0) < context_length:
        raise StartupError(
            f"sliding-window attention is not supported: the context length of {context_length} "
            f"must be within the window of {config.sliding_window}"
        )
    heads, kv_heads = _count(config, "num_attention_heads"), _count(config, "num_key_value_heads")
    hidden = _count(config, "hidden_size")
    head_dim = hidden // heads if getattr(config, "head_dim", None) is None else _count(config, "head_dim")
    if heads % kv_heads:
        raise StartupError(f"the config's {heads} attention heads are no multiple of its {kv_heads} KV heads")
    if head_dim % 2 or not head_dim:
        raise StartupError(f"the config's head size must be even, not {head_dim}")
    frequencies, rope_scale = _rope(config, head_dim)
    return ModelConfig(
        layers=_count(config, "num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp=_count(config, "intermediate_size"),
        vocabulary=_count(config, "vocab_size"),
        eps=float(config.rms_norm_eps),
        tied=config.tie_word_embeddings,
        traits=FAMILIES[config.model_type](config),
        stored_dtype=config.dtype,
        context_length=context_length,
        frequencies=frequencies,
        rope_scale=rope_scale,
    )


def _count(config: Any, field: str) -> int:
    value = getattr(config, field)
    if not isinstance(value, int) or value < 1:
        raise StartupError(f"the config's {field} must be a positive whole number, not {value!r}")
    return value


def _rope(config: Any, head_dim: int) -> tuple[Tensor, float]:
    rope = config.rope_parameters
    if rope.get("partial_rotary_factor", 1) != 1:
        raise StartupError("a partial_rotary_factor is not supported")
    for field in rope.keys() & {"rope_theta", "factor"}:
        if not isinstance(value := rope[field], int | float | None) or (value is not None and value <= 0):
            raise StartupError(f"the config's rope setting {field} must be a positive number, not {value!r}")
    if rope["rope_type"] == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return frequencies, float(scale)
