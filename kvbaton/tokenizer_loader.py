"""Loads a checkpoint's tokenizer, the same way for the API server and the workers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from tokenizers import Tokenizer

from .checkpoint import Checkpoint
from .errors import StartupError
from .json_files import read_json


class _Saved(msgspec.Struct):
    """Of a tokenizer.json. Decoding skips the rest, which is megabytes."""

    pre_tokenizer: dict[str, Any] | None = None


def load_tokenizer(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    """The `transformers` tokenizer, which knows each family's special tokens and chat template."""
    from transformers import AutoTokenizer, TokenizersBackend

    folder = checkpoint.folder
    with _refusals(folder):
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=_bare_config(folder), trust_remote_code=trust_remote_code
        )
        if _contradicts_its_file(tokenizer, folder / "tokenizer.json"):
            tokenizer = TokenizersBackend.from_pretrained(folder)
    # Without its files, a tokenizer loads with special tokens only.
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise StartupError(f"{folder} has no usable tokenizer; it needs a tokenizer.json")
    return tokenizer


def load_vocabulary(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Tokenizer:
    """The tokens of `load_tokenizer`, for a process that has torch and encodes no prompt.

    There, importing `AutoTokenizer` takes seconds, and the class that it chooses changes no token's id.
    """
    from transformers import TokenizersBackend

    if trust_remote_code or not (checkpoint.folder / "tokenizer.json").is_file():
        return load_tokenizer(checkpoint, trust_remote_code=trust_remote_code).backend_tokenizer
    with _refusals(checkpoint.folder):
        return TokenizersBackend.from_pretrained(checkpoint.folder).backend_tokenizer


@contextmanager
def _refusals(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # whatever the parsers of `transformers` raise
        reason = " ".join(str(error).split())[:300]
        raise StartupError(f"cannot load the tokenizer in {folder}: {reason}") from None


def _bare_config(folder: Path) -> Any:
    """Only what chooses the tokenizer's class.

    Left to read config.json, `AutoTokenizer` checks the rope scaling, and fails on that of a model type
    that it does not know.
    """
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    saved = read_json(folder / "config.json")
    kind = saved.get("model_type", "")
    config = CONFIG_MAPPING[kind]() if kind in CONFIG_MAPPING else PreTrainedConfig()
    config.update(
        {name: saved[name] for name in saved.keys() & {"model_type", "model_name", "tokenizer_class"}}
    )
    return config


def _contradicts_its_file(tokenizer: Any, path: Path) -> bool:
    """A tokenizer class takes the vocabulary from tokenizer.json, and brings its own pre-tokenizer.

    Many checkpoints name a class whose pre-tokenizer is not theirs: DeepSeek-R1-Distill-Llama would lose its
    spaces, and Qwen3.5 would split words at combining marks. Each release of `transformers` corrects a
    different list of them. A class from the checkpoint's own code is taken at its word.
    """
    if not path.is_file() or not hasattr(tokenizer, "backend_tokenizer"):
        return False
    if not type(tokenizer).__module__.startswith("transformers.models."):
        return False
    built = tokenizer.backend_tokenizer.pre_tokenizer
    ours = _steps(json.loads(built.__getstate__()) if built else None)
    theirs = _steps(msgspec.json.decode(path.read_bytes(), type=_Saved).pre_tokenizer)
    if _is_byte_level(ours) != _is_byte_level(theirs):
        return True
    return _is_byte_level(theirs) and _patterns(ours) != _patterns(theirs)


def _steps(pre_tokenizer: dict[str, Any] | None) -> list[dict[str, Any]]:
    if pre_tokenizer and pre_tokenizer["type"] == "Sequence":
        return [step for each in pre_tokenizer["pretokenizers"] for step in _steps(each)]
    return [pre_tokenizer] if pre_tokenizer else []


def _is_byte_level(steps: list[dict[str, Any]]) -> bool:
    return any(step["type"] == "ByteLevel" for step in steps)


def _patterns(steps: list[dict[str, Any]]) -> list[Any]:
    return [step["pattern"] for step in steps if step["type"] == "Split"]
