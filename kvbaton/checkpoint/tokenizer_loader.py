"""Loads a checkpoint's tokenizer, the same way for the API server and the workers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from kvbaton.errors import StartupError

from . import tiktoken_file
from .checkpoint import Checkpoint
from .json_files import read_json, read_optional

_ADDED_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


class _Saved(msgspec.Struct):
    """Of a tokenizer.json. Decoding skips the rest, which is megabytes."""

    pre_tokenizer: dict[str, Any] | None = None


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw]


def load_tokenizer(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    """The `transformers` tokenizer, which knows each family's special tokens and chat template."""
    from transformers import AutoTokenizer, TokenizersBackend

    folder = checkpoint.folder
    with _refusals(folder):
        if tiktoken_file.is_only_vocabulary(folder):
            return tiktoken_file.load_tiktoken(folder)
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=_bare_config(folder), trust_remote_code=trust_remote_code
        )
        if _contradicts_its_file(tokenizer, folder / "tokenizer.json"):
            tokenizer = TokenizersBackend.from_pretrained(folder)
    # Without its files, a tokenizer loads with special tokens only.
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise StartupError(f"{folder} has no usable tokenizer; it needs a tokenizer.json")
    return tokenizer


class SavedVocabulary(NamedTuple):
    """A tokenizer's tokens, without the code that encodes a prompt."""

    json: str  # as in a tokenizer.json
    size: int
    end_token_id: int | None


def load_vocabulary(checkpoint: Checkpoint, *, trust_remote_code: bool) -> SavedVocabulary:
    """The tokens of `load_tokenizer`, for a process that has torch and encodes no prompt.

    With torch installed, `AutoTokenizer` takes seconds to import, and its choice of class changes no token's id.
    """
    folder = checkpoint.folder
    if trust_remote_code or not (folder / "tokenizer.json").is_file():
        text = load_tokenizer(checkpoint, trust_remote_code=trust_remote_code).backend_tokenizer.to_str()
    else:
        text = (folder / "tokenizer.json").read_text("utf-8-sig")
    config = read_optional(folder / "tokenizer_config.json")
    with _refusals(folder):
        parts = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        added = {each["id"]: each for each in msgspec.json.decode(parts.get("added_tokens", b"[]"))}
        for token, fields in config.get("added_tokens_decoder", {}).items():
            added[int(token)] = _ADDED_TOKEN | fields | {"id": int(token)}
        changes = {
            "added_tokens": [added[token] for token in sorted(added)],
            "padding": None,
            "truncation": None,
        }
        size = max(len(msgspec.json.decode(parts["model"], type=_Model).vocab), max(added, default=-1) + 1)
        end = config.get("eos_token")
        end = end["content"] if isinstance(end, dict) else end
        end_id = next((token for token, fields in added.items() if fields["content"] == end), None)
    return SavedVocabulary(msgspec.json.encode(parts | changes).decode(), size, end_id)


def end_token_ids(checkpoint: Checkpoint, of_tokenizer: int | None, vocab_size: int) -> frozenset[int]:
    """Checkpoints often name the end of a turn in only one of three places."""
    generation = read_optional(checkpoint.folder / "generation_config.json")
    named = generation.get("eos_token_id"), checkpoint.text_config.get("eos_token_id"), of_tokenizer
    ends = [token for each in named for token in (each if isinstance(each, list) else [each])]
    return frozenset(end for end in ends if isinstance(end, int) and 0 <= end < vocab_size)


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
