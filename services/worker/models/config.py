"""What the decoder needs to know about a model, and how each family's config says it."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
# What the weights' shapes do not show, and still changes what they compute.
_NETWORK_FIELDS = (
    *(
        "model_type",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "hidden_act",
    ),
    *(
        "rms_norm_eps",
        "layer_norm_eps",
        "rope_parameters",
        "tie_word_embeddings",
        "attention_bias",
        "mlp_bias",
    ),
    *("layer_types", "position_embedding_type", "is_decoder", "scale_factor", "image_size"),
)


class Product(NamedTuple):
    """Projections of a layer that share an input, and are stacked."""

    outputs: dict[str, int]
    inputs: int
    bias: bool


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
    generates: bool
    traits: Traits
    stored_dtype: torch.dtype | None
    context_length: int
    frequencies: Tensor  # [head_dim / 2], radians per position
    rope_scale: float

    def matrix_elements(self) -> int:
        layer = 2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp
        return self.hidden * (
            self.layers * layer + self.vocabulary * (2 if self.generates and not self.tied else 1)
        )

    def products(self) -> list[Product]:
        queries, keys, traits = self.heads * self.head_dim, self.kv_heads * self.head_dim, self.traits
        qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        return [
            Product(qkv, self.hidden, traits.qkv_bias),
            Product({"self_attn.o_proj": self.hidden}, queries, traits.out_bias),
            Product({"mlp.gate_proj": self.mlp, "mlp.up_proj": self.mlp}, self.hidden, traits.mlp_bias),
            Product({"mlp.down_proj": self.hidden}, self.mlp, traits.mlp_bias),
        ]

    def rotations(self) -> Tensor:
        """[position, 2 (cos, sin), head_dim / 2], float32"""
        angles = torch.arange(self.context_length, dtype=torch.float32)[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1) * self.rope_scale


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    rope_type = checkpoint.text_config["rope_parameters"]["rope_type"]
    if rope_type not in _ROPE_TYPES:
        raise StartupError(f"rope type {rope_type!r} is not supported; supported: {', '.join(_ROPE_TYPES)}")
    with _refusals():
        return _convert(parse_config(checkpoint.config), checkpoint)


def parse_config(config: dict[str, Any]) -> Any:
    """The `transformers` config, which knows the defaults of each family."""
    with _refusals():
        return AutoConfig.for_model(**copy.deepcopy(config))


def network(config: dict[str, Any]) -> dict[str, Any]:
    """The settings in which two checkpoints must agree for one's weights to serve in the other's place."""
    whole = parse_config(config)
    parts = {"": whole} | {f"{name}.": getattr(whole, name) for name in whole.sub_configs}
    return {
        prefix + field: getattr(part, field, None)
        for prefix, part in parts.items()
        for field in _NETWORK_FIELDS
    } | {"position_embedding_type": getattr(whole, "position_embedding_type", None) or "absolute"}


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # transformers refuses a bad field with errors of many types
        raise StartupError(f"the model's config is not valid: {' '.join(str(error).split())}") from None


def _convert(whole: Any, checkpoint: Checkpoint) -> ModelConfig:
    config, context_length = whole.text_config if checkpoint.vision else whole, checkpoint.context_length
    if config.hidden_act not in ("silu", "swish"):
        raise StartupError(f"activation {config.hidden_act!r} is not supported; supported: silu")
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ())
    if sliding and (config.sliding_window or 0) < context_length:
        raise StartupError(
            f"sliding-window attention is not supported: the context length of {context_length} "
            f"must be within the window of {config.sliding_window}"
        )
    heads, kv_heads = count(config, "num_attention_heads"), count(config, "num_key_value_heads")
    hidden = count(config, "hidden_size")
    head_dim = hidden // heads if getattr(config, "head_dim", None) is None else count(config, "head_dim")
    if heads % kv_heads:
        raise StartupError(f"the config's {heads} attention heads are no multiple of its {kv_heads} KV heads")
    if head_dim % 2 or not head_dim:
        raise StartupError(f"the config's head size must be even, not {head_dim}")
    frequencies, rope_scale = _rope(config, head_dim)
    return ModelConfig(
        layers=count(config, "num_hidden_layers"),
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp=count(config, "intermediate_size"),
        vocabulary=count(config, "vocab_size"),
        eps=float(config.rms_norm_eps),
        tied=whole.tie_word_embeddings,
        generates=checkpoint.generates,
        traits=FAMILIES[config.model_type](config),
        stored_dtype=whole.dtype,
        context_length=context_length,
        frequencies=frequencies,
        rope_scale=rope_scale,
    )


def count(config: Any, field: str) -> int:
    value = getattr(config, field)
    if not isinstance(value, int) or value < 1:
        raise StartupError(f"the config's {field} must be a positive whole number, not {value!r}")
    return value


def head_count(config: Any) -> int:
    """Of a model whose heads divide its width."""
    heads, hidden = count(config, "num_attention_heads"), count(config, "hidden_size")
    if hidden % heads:
        raise StartupError(
            f"the config's hidden_size of {hidden} is no multiple of its {heads} attention heads"
        )
    return heads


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
