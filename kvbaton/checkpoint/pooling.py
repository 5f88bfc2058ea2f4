"""Reads what a checkpoint's sentence-transformers files say about its embeddings or scores."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from kvbaton.errors import StartupError

from .json_files import read_json, read_optional

Mode = Literal["last", "mean", "cls", "score"]
_MODES: dict[str, Mode] = {"lasttoken": "last", "mean": "mean", "cls": "cls"}
_FLAGGED_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_UNSUPPORTED_OPTIONS = ("truncate_dim", "processing_kwargs", "query_length", "document_length")


@dataclass(frozen=True)
class Pooling:
    """How a sequence's states become one vector, as the checkpoint's sentence-transformers files say."""

    mode: Mode  # "score" is a cross-encoder's head
    normalise: bool = True
    sigmoid: bool = False  # of a score
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # a key of `prompts`
    matryoshka: bool = False
    dimensions: tuple[int, ...] = ()  # the Matryoshka sizes that it was trained for, if it lists them


def has_modules(folder: Path) -> bool:
    return (folder / "modules.json").is_file()


def read_pooling(folder: Path, config: dict[str, Any], asked: Mode | None, *, scores: bool) -> Pooling:
    """`asked` is --pooling. `scores` says that the model has a classification head."""
    options = read_optional(folder / "sentence_bert_config.json")
    options |= read_optional(folder / "config_sentence_transformers.json")
    for name in _UNSUPPORTED_OPTIONS:
        if options.get(name):
            raise StartupError(f"the sentence-transformers option {name} is not supported")
    prompts, default = options.get("prompts") or {}, options.get("default_prompt_name")
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise StartupError("the prompts in config_sentence_transformers.json must map names to texts")
    if default is not None and str(default) not in prompts:
        raise StartupError(f"the default_prompt_name {default!r} is not among the model's prompts")
    prompts = {name: text or "" for name, text in prompts.items()}
    modules = _modules(folder, [[]] if scores else [["Pooling"], ["Pooling", "Normalize"]])
    if scores:
        pooling = Pooling("score", normalise=False, sigmoid=_has_sigmoid(config, options))
    elif modules:
        mode = _mode(read_json(modules["Pooling"] / "config.json"), any(prompts.values()))
        pooling = Pooling(mode, normalise="Normalize" in modules)
    else:  # sentence-transformers takes the plain mean of a model that has none of its files
        pooling = Pooling(asked or "mean", normalise=bool(asked))
    if asked not in (None, pooling.mode):
        raise StartupError(f"--pooling {asked} contradicts the model's own pooling, which is {pooling.mode}")
    sizes = config.get("matryoshka_dimensions") or []
    if not isinstance(sizes, list) or not all(isinstance(size, int) and size > 0 for size in sizes):
        raise StartupError(f"the config's matryoshka_dimensions must be a list of sizes, not {sizes!r}")
    return replace(
        pooling,
        lower_case=bool(options.get("do_lower_case")),
        prompts=prompts,
        default_prompt=default,
        matryoshka=bool(sizes or config.get("is_matryoshka")),
        dimensions=tuple(sizes),
    )


def longest_input(folder: Path) -> int | None:
    """The length to which sentence-transformers cuts a text. Newer versions keep it with the tokenizer."""
    length = read_optional(folder / "sentence_bert_config.json").get("max_seq_length")
    if length is None:
        length = read_optional(folder / "tokenizer_config.json").get("model_max_length")
    if length is not None and (not isinstance(length, int | float) or not length >= 2):
        raise StartupError(f"the model's max_seq_length must be a number of tokens, not {length!r}")
    return None if length is None else int(min(length, 2**31))


def _modules(folder: Path, supported: list[list[str]]) -> dict[str, Path]:
    """The folder of each module after the transformer."""
    if not has_modules(folder):
        return {}
    listed = read_json(folder / "modules.json", list)
    if not all(isinstance(module, dict) for module in listed):
        raise StartupError(f"{folder / 'modules.json'} must list JSON objects")
    types = [str(module.get("type")) for module in listed]
    kinds = [each.rpartition(".")[2] if each.startswith("sentence_transformers.") else each for each in types]
    if kinds[:1] != ["Transformer"] or kinds[1:] not in supported:
        raise StartupError(
            f"the sentence-transformers modules {', '.join(kinds)} are not supported; "
            f"supported: {', '.join(['Transformer', *supported[-1]])}"
        )
    if listed[0].get("path"):
        raise StartupError(f"a Transformer module in the subfolder {listed[0]['path']} is not supported")
    return {
        kind: folder / str(each.get("path", "")) for kind, each in zip(kinds[1:], listed[1:], strict=True)
    }


def _mode(config: dict[str, Any], has_prompts: bool) -> Mode:
    flags = [name.removeprefix("pooling_mode_") for name in config if name.startswith("pooling_mode_")]
    flagged = [_FLAGGED_MODES.get(flag, flag) for flag in flags if config[f"pooling_mode_{flag}"]]
    named = config.get("pooling_mode") or flagged or "mean"
    name = " + ".join(map(str, named)) if isinstance(named, list) else str(named)
    if name not in _MODES:
        raise StartupError(f"pooling mode {name} is not supported; supported: {', '.join(_MODES)}")
    if has_prompts and name != "lasttoken" and not config.get("include_prompt", True):
        raise StartupError("pooling with include_prompt set to false is not supported")
    return _MODES[name]


def _has_sigmoid(config: dict[str, Any], options: dict[str, Any]) -> bool:
    labels = len(config["id2label"]) if config.get("id2label") else config.get("num_labels", 2)
    if labels != 1:
        raise StartupError(f"a cross-encoder must have one label, and this model has {labels}")
    path = (
        options.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (name := str(path).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise StartupError(f"the activation {path} is not supported; supported: Sigmoid, Identity")
    return name == "Sigmoid"
