"""A model's `Shape`, from the dry runs of `kvbaton check`. They alone need torch, on its meta device."""

from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.checkpoint.preflight import WorkerReport
from kvbaton.config.settings import WorkerSettings

from .profile import Shape, Signature

GIB = 1 << 30
FP8_SPEEDUP = 1.5  # of large matrix products
_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"
_SIZES = (
    *("model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "vocab_size", "head_dim"),
    *(
        "num_attention_heads",
        "num_key_value_heads",
        "moe_intermediate_size",
        "num_experts_per_tok",
        *_EXPERTS,
    ),
)


def signature(settings: WorkerSettings, checkpoint: Checkpoint) -> Signature:
    """Models that agree in this have the same step costs."""
    config, formats = checkpoint.text_config, "+".join(each.method for each in checkpoint.quant_configs)
    return {name: config[name] for name in _SIZES if config.get(name)} | {
        "weight_dtype": formats or settings.weight_dtype,
        "kv_dtype": settings.kv_dtype,
        "tp": settings.tp,
    }


def dry_run(settings: WorkerSettings, checkpoint: Checkpoint) -> WorkerReport:
    """Raises StartupError if a worker would refuse the model, even on a GPU that is large enough."""
    inspect = entry_points(group="kvbaton.checks")["worker"].load()
    return inspect(settings, checkpoint, 1 << 50)


def shape_of(settings: WorkerSettings, checkpoint: Checkpoint) -> Shape:
    """Parameters are counted by the size of the 16-bit model, and experts by what twice as many would add."""
    from kvbaton.worker.model_loader.config import parse_config  # which imports torch

    parsed, tp = parse_config(checkpoint.config), settings.tp
    # The parsed config adds the defaults.
    config = vars(parsed.text_config if checkpoint.nested else parsed) | checkpoint.text_config
    own = dry_run(settings, checkpoint)
    plain = replace(settings, dtype="auto", weight_dtype="auto", kv_dtype="auto", language_model_only=True)
    unquantized = _changed(replace(checkpoint, vision=None, audio=None), quantization_config=None)
    wide, chosen, experts, wide_experts = dry_run(plain, unquantized), 0.0, 0, 0
    if name := next((each for each in _EXPERTS if checkpoint.text_config.get(each)), None):
        chosen = (config.get("num_experts_per_tok") or config["top_k_experts"]) / config[name]
        more = {name: 2 * config[name]}
        experts = dry_run(settings, _changed(checkpoint, **more)).weight_bytes - own.weight_bytes
        wide_experts = dry_run(plain, _changed(unquantized, **more)).weight_bytes - wide.weight_bytes
    # A step reads the head and not the embedding, and a prompt's tokens use neither.
    head = 2 * config["vocab_size"] * config["hidden_size"] / tp
    embedding = 0 if parsed.tie_word_embeddings else head
    flops = wide.weight_bytes - head - embedding - wide_experts * (1 - chosen)  # two for each parameter
    return Shape(
        tp=tp,
        layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        weight_bytes=own.weight_bytes,
        read_bytes=own.weight_bytes - experts - embedding,
        expert_bytes=experts,
        chosen_share=chosen,
        token_flops=flops / (FP8_SPEEDUP if own.held_as == "FP8" else 1),
        pair_flops=_pair_flops(config, wide.token_bytes, tp),
        token_bytes=own.token_bytes,
        request_bytes=own.request_bytes,
        window=config.get("sliding_window") or 0,
    )


def _pair_flops(config: dict[str, Any], token_bytes: float, tp: int) -> float:
    """Each head multiplies and adds every key and value that it sees."""
    heads = config["num_attention_heads"] / tp
    if config.get("kv_lora_rank"):
        width = config["qk_nope_head_dim"] + config["qk_rope_head_dim"] + config["v_head_dim"]
        return 2 * config["num_hidden_layers"] * heads * width
    kv_heads = config.get("num_global_key_value_heads") or config.get("num_key_value_heads") or heads * tp
    return token_bytes * heads / max(1, kv_heads / tp)


def _changed(checkpoint: Checkpoint, **fields: Any) -> Checkpoint:
    config = checkpoint.config | fields
    if checkpoint.nested:
        config["text_config"] = config["text_config"] | fields
    return replace(checkpoint, config=config)
