"""Finds a model's files and reads its config, the same way in every service. Needs no torch."""

import hashlib
import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kvbaton.config.settings import ModelSettings
from kvbaton.errors import StartupError

from .audio import Audio, read_audio
from .hf_config import ARCHITECTURES, ENCODERS, full_rope, is_nested, read_model_config, text_part
from .hub import HubError, download
from .pooling import Pooling, has_modules, longest_input, read_pooling
from .quant_config import QuantConfig, read_quant_configs
from .vision import TiledVision, Vision, read_vision
from .weight_files import download_weights, weight_files

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "tiktoken.model"]


@dataclass(frozen=True)
class Checkpoint:
    """A model's folder and config, and what follows from them."""

    folder: Path
    commit: str | None  # None for a local folder
    config: dict[str, Any]  # config.json after --config-override
    context_length: int
    generates: bool = True
    pooling: Pooling | None = None
    vision: Vision | None = None
    native: bool = True  # False for a decoder that runs from its `transformers` class
    keeps_all: bool = False  # whether sliding layers keep the tokens that have left their window
    draft: "Checkpoint | None" = None
    audio: Audio | None = None

    @property
    def media(self) -> Vision | Audio | None:
        """What its tower takes, if one is served."""
        return self.vision or self.audio

    @property
    def nested(self) -> bool:
        """Whether the language model is one part of a larger one."""
        return is_nested(self.config)

    @property
    def text_config(self) -> dict[str, Any]:
        """The part of the config that describes the language model."""
        return text_part(self.config)

    @property
    def encoder(self) -> bool:
        """Every token attends to all others, so a sequence is computed in one step and leaves no KV."""
        return self.config.get("model_type") in ENCODERS

    @property
    def quant_configs(self) -> list[QuantConfig]:
        return read_quant_configs(self.config)

    def identity(self) -> dict[str, str]:
        """The fingerprint fields that an API server and its workers must share."""
        vocabulary = [path for name in _VOCABULARY_FILES if (path := self.folder / name).is_file()]
        # Only tiles must agree. A worker takes a grid of any size that it has room for.
        tiles = self.vision if isinstance(self.vision, TiledVision) else None
        parts = {"pooling": self.pooling, "vision": tiles}
        return {
            "commit": self.commit or "none",
            "config": digest(json.dumps(self.config, sort_keys=True).encode()),
            "tokenizer": digest(vocabulary[0].read_bytes()) if vocabulary else "none",
            **{
                name: digest(json.dumps(asdict(part), sort_keys=True).encode())
                for name, part in parts.items()
                if part
            },
        }

    def weight_files(self) -> list[Path]:
        return weight_files(self.folder, self.config)


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def first_position(config: dict[str, Any]) -> int:
    """The row of an encoder's position embeddings that its first token takes."""
    return 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1


def open_checkpoint(settings: ModelSettings, *, weights: bool) -> Checkpoint:
    """Locate the model, downloading what is missing. Weights come last, after every cheap check."""
    folder = Path(settings.model).expanduser()
    commit = None
    if not (folder / "config.json").is_file() and (
        folder.name.lower().endswith("gguf") or any(folder.glob("*.gguf"))
    ):
        raise StartupError(
            f"model {settings.model!r} is in GGUF, which is not supported; weights must be safetensors"
        )
    if not folder.is_dir():
        folder = download_model(
            settings.model, settings.revision, _SMALL_FILES + ["*.py"] * settings.trust_remote_code
        )
        commit = folder.name
    elif settings.revision:
        raise StartupError(f"--revision applies to hub models, and {settings.model} is a folder")
    config = read_model_config(folder, settings.config_override)
    architecture = _architecture(settings.model, config)
    vision, audio = read_vision(folder, config, settings), read_audio(folder, config, settings)
    generates = architecture.endswith(("CausalLM", "Generation", "LMHeadModel")) and not has_modules(folder)
    native, text = config["model_type"] in ARCHITECTURES, text_part(config)
    if not native and settings.context_length:  # some configs have no limit
        text = {"max_position_embeddings": settings.context_length} | text
    pooling, limit = None, _position_limit(text)
    if settings.pooling or not generates:
        pooling = read_pooling(
            folder, config, settings.pooling, scores=architecture.endswith("Classification")
        )
        if pooling.mode == "cls" and config["model_type"] not in ENCODERS:
            raise StartupError("pooling mode cls is not supported for a decoder; supported: lasttoken, mean")
    if not generates:
        limit = min(limit, longest_input(folder) or limit)
    if (settings.context_length or 0) > limit:
        raise StartupError(
            f"--context-length {settings.context_length} is above the model's limit of {limit}"
        )
    checkpoint = Checkpoint(
        folder,
        commit,
        config,
        settings.context_length or limit,
        generates,
        pooling,
        vision,
        native,
        audio=audio,
    )
    if weights:
        fetch_weights(settings.model, checkpoint)
    return checkpoint


def fetch_weights(name: str, checkpoint: Checkpoint) -> None:
    """Download a hub model's weights, and refuse a folder that lacks some."""
    if checkpoint.commit:
        download_weights(name, checkpoint.folder, checkpoint.config)
    checkpoint.weight_files()


def download_model(name: str, revision: str | None, patterns: list[str]) -> Path:
    """For a name that is no folder."""
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise StartupError(f"the model {name!r} is neither a folder nor a hub name")
    try:
        return download(name, revision, patterns)
    except HubError as error:
        raise StartupError(f"the model is not a folder, and {error}") from None


def _architecture(name: str, config: dict[str, Any]) -> str:
    if "draft_vocab_size" in config:
        raise StartupError(
            f"model {name!r} is an EAGLE-3 draft; give it to --speculate, beside its own model"
        )
    kind = str(config.get("model_type"))
    expected = ARCHITECTURES.get(kind, ())
    found = config.get("architectures") or expected[:1] or [config.get("model_type")]
    known = [each for each in expected if each in found]
    if not expected and isinstance(config.get("model_type"), str):
        known = [each for each in found if str(each).endswith(("ForCausalLM", "LMHeadModel"))]
    if not known:
        supported = ", ".join(expected or [names[0] for names in ARCHITECTURES.values()])
        raise StartupError(f"model {name!r} is a {found[0]}, which is not supported; supported: {supported}")
    read_quant_configs(config)
    if kind not in ENCODERS and text_part(config).get("is_causal") is False:
        raise StartupError(f"model {name!r} is a decoder with is_causal set to false, which is not supported")
    return known[0]


def _position_limit(config: dict[str, Any]) -> int:
    limit = config.get("max_position_embeddings")
    if not isinstance(limit, int) or limit < 2:
        raise StartupError(f"the config's max_position_embeddings must be a number of tokens, not {limit!r}")
    if config.get("model_type") in ENCODERS:
        return limit - first_position(config)
    rope = full_rope(config)
    if rope.get("rope_type") not in ("linear", "yarn") or config.get("model_type") == "gemma3_text":
        return limit
    # These two stretch the trained length. Some configs count that in their limit, as Gemma 3's do, and some do not.
    factor, trained = rope.get("factor") or 1, rope.get("original_max_position_embeddings", limit)
    if not isinstance(factor, int | float) or not isinstance(trained, int):
        raise StartupError("the rope scaling's factor and original_max_position_embeddings must be numbers")
    return max(limit, int(trained * factor))
