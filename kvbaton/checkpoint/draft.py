"""Finds the draft model that `--speculate` names. Needs no torch."""

import json
from pathlib import Path
from typing import Any, Literal

from kvbaton.config.settings import EngineSettings
from kvbaton.errors import StartupError

from .checkpoint import Checkpoint, download_model
from .hf_config import DECODERS, read_model_config
from .weight_files import download_weights

_CHOICES = "--speculate takes mtp, ngram or an EAGLE-3 draft"
_MTP_COUNTS = "mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_modules"
_MTP_FAMILIES = "deepseek_v3", "deepseek_v32", "glm4_moe", "qwen3_next"  # those with an `mtp_layout`
_EAGLE_LAYERS = "llama", "qwen3"


def speculation_method(settings: EngineSettings) -> Literal["", "ngram", "mtp", "eagle3"]:
    name = (settings.speculate or "").strip().lower()
    return "ngram" if name == "ngram" else "mtp" if name == "mtp" else "eagle3" if settings.speculate else ""


def has_own_draft(checkpoint: Checkpoint) -> bool:
    """Whether its draft is the MTP head among its own weights."""
    return checkpoint.draft is not None and checkpoint.draft.folder == checkpoint.folder


def open_draft(settings: EngineSettings, target: Checkpoint) -> Checkpoint | None:
    """The checkpoint that has the draft's weights, which for MTP is the target."""
    if not (name := settings.speculate):
        for option in ("speculate_tokens", "speculate_backoff"):
            if getattr(settings, option) != getattr(EngineSettings, option):
                raise StartupError(f"--{option.replace('_', '-')} needs --speculate")
        return None
    if not target.generates:
        raise StartupError("--speculate needs a model that generates")
    if (method := speculation_method(settings)) == "ngram":
        return None
    if method == "mtp":
        if not has_mtp_head(target.text_config):
            raise StartupError(
                "--speculate mtp needs a multi-token prediction head, and the model's config has none; "
                "--speculate ngram would work"
            )
        if not can_use_mtp(target.text_config):
            raise StartupError(
                f"--speculate mtp is not supported for {target.config['model_type']}; --speculate ngram would work"
            )
        return target
    folder, commit = Path(name).expanduser(), None
    if not folder.is_dir():
        try:
            folder = download_model(name, None, ["*.json"])
        except StartupError as error:
            raise StartupError(f"{_CHOICES}, and {error}") from None
        commit = folder.name
    draft = Checkpoint(folder, commit, _eagle_config(name, folder), target.context_length)
    if not settings.random_weights:
        if commit:
            download_weights(name, folder, draft.config)
        draft.weight_files()
    return draft


def has_mtp_head(config: dict[str, Any]) -> bool:
    """Qwen3-Next has one, which its config does not mention."""
    return any(map(config.get, _MTP_COUNTS)) or config.get("model_type") == "qwen3_next"


def can_use_mtp(config: dict[str, Any]) -> bool:
    return (kind := DECODERS.get(config["model_type"])) is not None and kind.family in _MTP_FAMILIES


def _eagle_config(name: str, folder: Path) -> dict[str, Any]:
    """With the sizes of its layers at the top. The speculators layout has them in a config of their own."""
    config = read_model_config(folder, None)
    eagle3 = "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()
    if algorithm := config.get("speculators_model_type"):
        if algorithm != "eagle3":
            raise StartupError(f"{_CHOICES}, and {name!r} is a speculator of type {algorithm}")
        if not isinstance(layers := config.get("transformer_layer_config"), dict):
            raise StartupError(f"the config of the draft {name!r} has no transformer_layer_config")
        config = read_model_config(folder, json.dumps({"model_type": "qwen3"} | layers))
    if not eagle3:
        raise StartupError(f"{_CHOICES}, and {name!r} is none of these")
    if (kind := config.get("model_type")) not in _EAGLE_LAYERS:
        raise StartupError(
            f"the layers of the draft {name!r} are of type {kind}; supported: {', '.join(_EAGLE_LAYERS)}"
        )
    if config.get("quantization_config"):
        raise StartupError(f"the draft {name!r} is quantized, which is not supported")
    return config
