"""Finds the draft model that `--speculate` names. Needs no torch."""

from pathlib import Path

from kvbaton.config.settings import EngineSettings
from kvbaton.errors import StartupError

from .checkpoint import Checkpoint, download_model
from .hf_config import read_model_config
from .weight_files import download_weights


def uses_ngram(settings: EngineSettings) -> bool:
    """Whether draft tokens come from n-gram lookup in the sequence itself."""
    return (settings.speculate or "").strip().lower() == "ngram"


def open_draft(settings: EngineSettings, target: Checkpoint) -> Checkpoint | None:
    if not (name := settings.speculate):
        for option in ("speculate_tokens", "speculate_backoff"):
            if getattr(settings, option) != getattr(EngineSettings, option):
                raise StartupError(f"--{option.replace('_', '-')} needs --speculate")
        return None
    if not target.generates:
        raise StartupError("--speculate needs a model that generates")
    if uses_ngram(settings):
        return None
    folder, commit = Path(name).expanduser(), None
    if not folder.is_dir():
        try:
            folder = download_model(name, None, ["*.json"])
        except StartupError as error:
            raise StartupError(f"--speculate takes ngram or a draft, and {error}") from None
        commit = folder.name
    config = read_model_config(folder, None)
    eagle3 = "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()
    if not eagle3 or config.get("model_type") != "llama" or config.get("num_hidden_layers") != 1:
        raise StartupError(
            f"--speculate takes ngram or an EAGLE-3 draft, which is one layer of type llama; {name!r} is neither"
        )
    if config.get("quantization_config"):
        raise StartupError(f"the draft {name!r} is quantized, which is not supported")
    draft = Checkpoint(folder, commit, config, target.context_length)
    if not settings.random_weights:
        if commit:
            download_weights(name, folder, config)
        draft.weight_files()
    return draft
