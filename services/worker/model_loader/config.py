"""Reads a model's config as `transformers` does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from transformers import CONFIG_MAPPING, AutoConfig

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.errors import StartupError

# The fields that change what a model computes without changing the shapes of its weights.
_NETWORK_FIELDS = (
    *("model_type", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("hidden_act", "hidden_activation", "activation_function", "rms_norm_eps", "layer_norm_eps"),
    *("rope_parameters", "rope_interleave", "tie_word_embeddings", "attention_bias", "mlp_bias"),
    *("layer_types", "position_embedding_type", "is_decoder", "scale_factor", "image_size"),
    *("sliding_window", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"),
    *("num_experts_per_tok", "norm_topk_prob", "n_group", "topk_group", "routed_scaling_factor"),
    *("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"),
    *("scale_emb", "scale_depth", "dim_model_base", "sparse_config", "time_step_limit"),
    *("layer_norm_epsilon", "rotary_dim", "use_qk_norm", "index_topk", "indexer_types", "n_groups"),
    *(
        "window_size",
        "spatial_merge_size",
        "n_window",
        "n_window_infer",
        "swiglu_limit",
        "top_k_experts",
        "num_kv_shared_layers",
    ),
)
_LAYER_LISTS = ("fullatt_block_indexes", "deepstack_visual_indexes")  # likewise, of a vision tower


class ModelConfig(NamedTuple):
    """What the runner knows of any decoder."""

    vocabulary: int
    generates: bool
    stored_dtype: torch.dtype | None
    context_length: int


def read_config(checkpoint: Checkpoint) -> ModelConfig:
    whole = parse_config(checkpoint.config)
    with refusals():
        vocabulary = count(whole.text_config if checkpoint.nested else whole, "vocab_size")
    return ModelConfig(vocabulary, checkpoint.generates, whole.dtype, checkpoint.context_length)


def parse_config(config: dict[str, Any]) -> Any:
    """The `transformers` config, which knows the defaults of each family; without one, a plain namespace."""
    # A copy. JSON has no infinity, so `transformers` saves one as {"__float__": "Infinity"}.
    fields = json.loads(
        json.dumps(config), object_hook=lambda each: float(each["__float__"]) if "__float__" in each else each
    )
    with refusals():
        if config.get("model_type") in CONFIG_MAPPING:
            return AutoConfig.for_model(**fields)
        dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")
        return SimpleNamespace(**{"tie_word_embeddings": True} | fields | {"dtype": dtype, "sub_configs": ()})


def network(config: dict[str, Any]) -> dict[str, Any]:
    """The settings in which a weight update's checkpoint must agree with the served one."""
    whole = parse_config(config)
    configs = {"": whole} | {f"{name}.": getattr(whole, name) for name in whole.sub_configs}
    fields: dict[str, Any] = {}
    for prefix, each in list(configs.items()):
        if getattr(each, "is_heterogeneous", False):
            del configs[prefix]
            configs |= {
                f"{prefix}layers.{index}.": layer for index, layer in enumerate(each.per_layer_config)
            }
    for prefix, each in configs.items():
        fields |= {prefix + field: getattr(each, field, None) for field in _NETWORK_FIELDS}
        fields |= {prefix + field: list(getattr(each, field, None) or ()) for field in _LAYER_LISTS}
    return fields | {"position_embedding_type": getattr(whole, "position_embedding_type", None) or "absolute"}


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:  # transformers refuses a bad field with errors of many types
        raise StartupError(f"the model's config is not valid: {' '.join(str(error).split())}") from None


def count(config: Any, field: str) -> int:
    value = getattr(config, field, None)
    if not isinstance(value, int) or value < 1:
        raise StartupError(f"the config's {field} must be a positive whole number, not {value!r}")
    return value


def head_count(config: Any) -> int:
    """The attention heads of a model whose heads must divide its hidden size."""
    heads, hidden = count(config, "num_attention_heads"), count(config, "hidden_size")
    if hidden % heads:
        raise StartupError(
            f"the config's hidden_size of {hidden} is no multiple of its {heads} attention heads"
        )
    return heads
