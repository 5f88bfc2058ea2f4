"""Reads config.json, and gives each setting one spelling. Needs no torch."""

from pathlib import Path
from typing import Any, NamedTuple

from kvbaton.errors import StartupError

from .json_files import parse_json, read_json
from .quant_config import with_side_files


class DecoderType(NamedTuple):
    """A model type that has a family here."""

    stem: str  # of its architectures, as in LlamaForCausalLM; empty if it comes only within a larger model
    family: str  # its file in the worker's models/families/


DECODERS = {
    "llama": DecoderType("Llama", "llama"),
    "qwen2": DecoderType("Qwen2", "qwen"),
    "qwen3": DecoderType("Qwen3", "qwen"),
    "mistral": DecoderType("Mistral", "mistral"),
    "ministral3": DecoderType("Ministral3", "mistral"),
    "mixtral": DecoderType("Mixtral", "mistral"),
    "phi3": DecoderType("Phi3", "phi3"),
    "gemma3_text": DecoderType("Gemma3", "gemma3"),
    "gemma4_text": DecoderType("Gemma4", "gemma4"),
    "gpt_oss": DecoderType("GptOss", "gpt_oss"),
    "qwen3_moe": DecoderType("Qwen3Moe", "qwen3_moe"),
    "deepseek_v3": DecoderType("DeepseekV3", "deepseek_v3"),
    "deepseek_v32": DecoderType("DeepseekV32", "deepseek_v32"),
    "glm4_moe": DecoderType("Glm4Moe", "glm4_moe"),
    "glm4_moe_lite": DecoderType("Glm4MoeLite", "deepseek_v3"),
    "glm_moe_dsa": DecoderType("GlmMoeDsa", "deepseek_v32"),
    "minimax_m2": DecoderType("MiniMaxM2", "minimax_m2"),
    "qwen3_next": DecoderType("Qwen3Next", "qwen3_next"),
    "qwen3_5_text": DecoderType("Qwen3_5", "qwen3_next"),
    "qwen3_5_moe_text": DecoderType("Qwen3_5Moe", "qwen3_next"),
    "qwen2_5_vl_text": DecoderType("", "qwen"),
    "qwen3_vl_text": DecoderType("", "qwen"),
    "qwen3_vl_moe_text": DecoderType("", "qwen3_moe"),
    "granitemoehybrid": DecoderType("GraniteMoeHybrid", "granite_hybrid"),
    "nemotron_h": DecoderType("NemotronH", "nemotron_h"),
    "minicpm": DecoderType("MiniCPM", "minicpm"),
}
ENCODERS = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}
# Models with a language model inside: their stem, and that model's type where the config gives none.
NESTED = {
    "idefics3": ("Idefics3", "llama"),
    "gemma3": ("Gemma3", "gemma3_text"),
    "gemma4": ("Gemma4", "gemma4_text"),
    "mistral3": ("Mistral3", "mistral"),
    "kimi_k25": ("KimiK25", "deepseek_v3"),
    "qwen2_5_vl": ("Qwen2_5_VL", "qwen2_5_vl_text"),
    "qwen3_vl": ("Qwen3VL", "qwen3_vl_text"),
    "qwen3_vl_moe": ("Qwen3VLMoe", "qwen3_vl_moe_text"),
    "qwen3_asr": ("Qwen3ASR", "qwen3"),
    "qwen3_5": ("Qwen3_5", "qwen3_5_text"),
    "qwen3_5_moe": ("Qwen3_5Moe", "qwen3_5_moe_text"),
}
ARCHITECTURES = {
    **{kind: (f"{stem}ForCausalLM", f"{stem}Model") for kind, (stem, _) in DECODERS.items() if stem},
    **{kind: (f"{stem}ForConditionalGeneration",) for kind, (stem, _) in NESTED.items()},
    **{
        kind: (f"{stem}Model", f"{stem}ForSequenceClassification", f"{stem}ForMaskedLM")
        for kind, stem in ENCODERS.items()
    },
}
# Published Gemma 3 configs leave out what equals the defaults of their class.
_DEFAULTS = {"gemma3_text": {"vocab_size": 262208, "hidden_size": 2304, "max_position_embeddings": 131072}}
# Their classes fill in rope settings of their own.
_SCALED_BY_DEFAULT = "gemma4_text", "gpt_oss", "ministral3"
_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model", "n_embed"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length"),
}
_ROPE_FIELDS = {"rope_scaling", "rope_parameters", "rope_theta"}
# What is not the language model's in a flat config of Qwen2.5-VL, which is how that was published.
_OUTER_FIELDS = {"model_type", "architectures", "vision_config", "quantization_config", "text_config"}


def read_model_config(folder: Path, override: str | None) -> dict[str, Any]:
    config = with_side_files(read_json(folder / "config.json"), folder)
    changes = parse_json(override, "--config-override") if override else {}
    if config.get("architectures") == ["MiniCPMForCausalLM"]:
        config.setdefault("model_type", "minicpm")
    for part in (config, config.get("text_config")):
        if isinstance(part, dict) and part.get("model_type") == "kimi_k2":  # DeepSeek-V3 by another name
            part["model_type"] = "deepseek_v3"
    if (kind := str(config.get("model_type"))) not in NESTED:
        return _override(config, changes)
    if kind == "qwen3_asr" and isinstance(config.get("thinker_config"), dict):
        config = _from_thinker(config)
    if kind == "qwen2_5_vl" and config.get("text_config") is None:
        (config, inner), (changes, inner_changes) = _nest(config), _nest(changes)
        config["text_config"] = inner
        changes.setdefault("text_config", inner_changes)
    text, text_changes = config.get("text_config"), changes.get("text_config", {})
    if not isinstance(text, dict) or not isinstance(text_changes, dict):
        raise StartupError("the config's text_config must be a JSON object")
    text = _override({"model_type": NESTED[kind][1]} | text, text_changes)
    if misplaced := sorted(changes.keys() & (text.keys() | _ROPE_FIELDS) - config.keys()):
        raise StartupError(f"--config-override must give this model's {misplaced[0]} inside text_config")
    return config | changes | {"text_config": text}


def _from_thinker(config: dict[str, Any]) -> dict[str, Any]:
    """Qwen3-ASR as it was first published. Its M-RoPE is plain RoPE, since all of a token's positions are equal."""
    lifted = config.pop("thinker_config") | config
    lifted["audio_config"] = (lifted.get("audio_config") or {}) | {"model_type": "qwen3_asr_encoder"}
    if isinstance(text := lifted.get("text_config"), dict) and isinstance(
        rope := text.get("rope_scaling"), dict
    ):
        text["rope_scaling"] = {
            name: rope[name] for name in rope if not name.startswith(("mrope", "interleaved"))
        }
    return lifted


def _nest(flat: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields of the whole model, and those of its language model. Some belong to both."""
    inner = {name: value for name, value in flat.items() if name not in _OUTER_FIELDS}
    return {name: value for name, value in flat.items() if name not in _ROPE_FIELDS}, inner


def is_nested(config: dict[str, Any]) -> bool:
    return isinstance(config.get("text_config"), dict)


def text_part(config: dict[str, Any]) -> dict[str, Any]:
    """What describes the language model, with its sizes under their usual names."""
    text = config["text_config"] if is_nested(config) else config
    usual = {name: text[other] for name, others in _SPELLINGS.items() for other in others if other in text}
    if text.get("eos_token_id") is None and "eos_token_id" in config:
        text = text | {"eos_token_id": config["eos_token_id"]}
    return usual | text


def full_rope(config: dict[str, Any]) -> dict[str, Any]:
    """The rope settings of the full-attention layers."""
    rope = config.get("rope_parameters") or {}
    return rope.get("full_attention") or rope


def _override(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Apply the override, and gather the rope settings, which have several spellings, in `rope_parameters`."""
    merged = config | changes
    kind = str(merged.get("model_type"))
    if kind not in DECODERS and not changes.keys() & _ROPE_FIELDS:
        return merged
    if kind in _SCALED_BY_DEFAULT and not merged.keys() & _ROPE_FIELDS:
        return merged
    rope: dict[str, Any] = {}
    by_type: dict[str, Any] = {}
    for source in (config, changes):
        if source.keys() & {"rope_scaling", "rope_parameters"}:
            scaling = source.get("rope_scaling") or source.get("rope_parameters") or {}
            if not isinstance(scaling, dict):
                raise StartupError(f"the rope scaling must be a JSON object, not {scaling!r}")
            if scaling and all(isinstance(each, dict) for each in scaling.values()):
                by_type |= scaling
                scaling = scaling.get("full_attention", rope)
            rope = {key: rope[key] for key in rope.keys() & {"rope_theta", "partial_rotary_factor"}} | scaling
        if "rope_theta" in source:
            rope["rope_theta"] = source["rope_theta"]
        if kind == "gemma3_text":
            sliding = by_type.setdefault("sliding_attention", {})
            if "rope_local_base_freq" in source:
                by_type["sliding_attention"] = sliding | {"rope_theta": source["rope_local_base_freq"]}
    ropes = {name: _typed(each) for name, each in (by_type | {"full_attention": rope}).items()}
    if kind == "phi3" and ropes["full_attention"]["rope_type"] in ("su", "yarn"):  # its first names
        ropes["full_attention"]["rope_type"] = "longrope"
    kept = {name: value for name, value in merged.items() if name not in _ROPE_FIELDS}
    return _DEFAULTS.get(kind, {}) | kept | {"rope_parameters": ropes if by_type else ropes["full_attention"]}


def _typed(rope: dict[str, Any]) -> dict[str, Any]:
    typed = {"rope_type": rope.get("type", "default")} | {name: rope[name] for name in rope if name != "type"}
    # M-RoPE scales nothing.
    return typed | {"rope_type": "default"} if typed["rope_type"] == "mrope" else typed
