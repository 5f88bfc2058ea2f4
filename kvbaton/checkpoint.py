"""Finds a model's files and reads its config, the same way in every service. Needs no torch."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .errors import StartupError
from .settings import ModelSettings

ARCHITECTURES = {"llama": "LlamaForCausalLM", "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"]
_WEIGHTS, _WEIGHT_INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class Pooling:
    """How a sequence's states become one vector, as the checkpoint's sentence-transformers files say."""

    mode: Literal["last", "mean", "cls", "score"]  # "score" is a cross-encoder's head
    normalise: bool = True
    sigmoid: bool = False  # of a score
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # a key of `prompts`
    matryoshka: bool = False
    dimensions: tuple[int, ...] = ()  # the Matryoshka sizes that it was trained for, if it lists them


@dataclass(frozen=True)
class Vision:
    """How an Idefics3 model sees: square tiles, each of which fills a run of image tokens."""

    tile_side: int
    tile_tokens: int
    image_token: int


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    commit: str | None  # None for a local folder
    config: dict[str, Any]  # config.json after --config-override
    context_length: int
    generates: bool = True
    pooling: Pooling | None = None
    vision: Vision | None = None

    @property
    def text_config(self) -> dict[str, Any]:
        """The part of the config that describes the language model."""
        return self.config["text_config"] if self.vision else self.config

    @property
    def encoder(self) -> bool:
        """Every token attends to all others, so a sequence is computed in one step and leaves no KV."""
        return self.config.get("model_type") not in (*ARCHITECTURES, "idefics3")

    def identity(self) -> dict[str, str]:
        """The fingerprint fields that a tokenizer and its workers must share."""
        vocabulary = [path for name in _VOCABULARY_FILES if (path := self.folder / name).is_file()]
        return {
            "commit": self.commit or "none",
            "config": digest(json.dumps(self.config, sort_keys=True).encode()),
            "tokenizer": digest(vocabulary[0].read_bytes()) if vocabulary else "none",
        }

    def weight_files(self) -> list[Path]:
        if (self.folder / _WEIGHT_INDEX).is_file():
            names = sorted(set(read_json(self.folder / _WEIGHT_INDEX).get("weight_map", {}).values()))
        else:
            names = [_WEIGHTS]
        for name in names or [_WEIGHTS]:
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.folder} has no {name}; weights must be safetensors")
        return [self.folder / name for name in names]


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return _json_object(path.read_bytes(), str(path))  # json detects a BOM and UTF-16 in bytes
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def open_checkpoint(settings: ModelSettings, *, weights: bool) -> Checkpoint:
    """Locate the model, downloading what is missing. Weights come last, after every cheap check."""
    folder = Path(settings.model).expanduser()
    commit = None
    if not folder.is_dir():
        folder = _download(settings, settings.revision, _SMALL_FILES + ["*.py"] * settings.trust_remote_code)
        commit = folder.name
    elif settings.revision:
        raise StartupError(f"--revision applies to hub models, and {settings.model} is a folder")
    config = _override(read_json(folder / "config.json"), settings.config_override)
    _check_supported(settings.model, config)
    limit = _position_limit(config)
    if (settings.context_length or 0) > limit:
        raise StartupError(
            f"--context-length {settings.context_length} is above the model's limit of {limit}"
        )
    checkpoint = Checkpoint(folder, commit, config, settings.context_length or limit)
    if weights:
        if commit:
            _download(settings, commit, ["model*.safetensors"])
        checkpoint.weight_files()
    return checkpoint


def _download(settings: ModelSettings, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    name = settings.model
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise StartupError(f"model {name!r} is neither a folder nor a hub name")
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
    except errors.RevisionNotFoundError:
        raise StartupError(f"model {name!r} has no revision {revision!r}") from None
    except errors.GatedRepoError:
        raise StartupError(f"model {name!r} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise StartupError(
            f"model {name!r} is not a folder, and was not found on the hub: {reason}"
        ) from None


def _json_object(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise StartupError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise StartupError(f"{source} must be a JSON object")
    return value


def _override(config: dict[str, Any], override: str | None) -> dict[str, Any]:
    """Apply the override, and gather the rope settings, which have two spellings, in `rope_parameters`."""
    changes = _json_object(override, "--config-override") if override else {}
    merged = config | changes
    rope: dict[str, Any] = {}
    for source in (config, changes):
        if source.keys() & {"rope_scaling", "rope_parameters"}:
            scaling = source.get("rope_scaling") or source.get("rope_parameters") or {}
            if not isinstance(scaling, dict):
                raise StartupError(f"the rope scaling must be a JSON object, not {scaling!r}")
            rope = {key: rope[key] for key in rope.keys() & {"rope_theta"}} | scaling
        if "rope_theta" in source:
            rope["rope_theta"] = source["rope_theta"]
    rope.setdefault("rope_type", rope.pop("type", "default"))
    merged.pop("rope_scaling", None)
    merged.pop("rope_theta", None)
    return merged | {"rope_parameters": rope}


def _check_supported(name: str, config: dict[str, Any]) -> None:
    expected = ARCHITECTURES.get(str(config.get("model_type")))
    found = config.get("architectures") or [expected or config.get("model_type")]
    if expected is None or expected not in found:
        supported = ", ".join(ARCHITECTURES.values())
        raise StartupError(f"model {name!r} is a {found[0]}, which is not supported; supported: {supported}")
    if config.get("quantization_config"):
        raise StartupError(f"model {name!r} is quantised, which is not supported")


def _position_limit(config: dict[str, Any]) -> int:
    limit, rope = config.get("max_position_embeddings"), config["rope_parameters"]
    if not isinstance(limit, int) or limit < 2:
        raise StartupError(f"the config's max_position_embeddings must be a number of tokens, not {limit!r}")
    if rope["rope_type"] not in ("linear", "yarn"):
        return limit
    # These two stretch the trained length. Some configs count that in their limit, and some do not.
    factor, trained = rope.get("factor") or 1, rope.get("original_max_position_embeddings", limit)
    if not isinstance(factor, int | float) or not isinstance(trained, int):
        raise StartupError("the rope scaling's factor and original_max_position_embeddings must be numbers")
    return max(limit, int(trained * factor))
