"""Which files of a folder hold its weights. Needs no torch."""

from pathlib import Path, PurePosixPath
from typing import Any

from kvbaton.errors import StartupError

from .hub import download, is_snapshot, published_files
from .json_files import read_json, read_optional

_SINGLE, _INDEX, _ADAPTER = "model.safetensors", "model.safetensors.index.json", "adapter_config.json"


def weight_files(folder: Path, config: dict[str, Any]) -> list[Path]:
    """The files that `transformers` would load. A folder that mixes the files of two saves is refused."""
    names = _names(folder, config)
    for name in names:
        if not (folder / name).is_file():
            raise StartupError(f"{folder} has no {name}; weights must be safetensors")
    # A hub commit cannot be tidied, and its publisher has tested what `transformers` loads from it.
    if not is_snapshot(folder):
        _check_one_save(folder, config)
    return [folder / name for name in names]


def is_downloaded(folder: Path, config: dict[str, Any]) -> bool:
    return all((folder / name).is_file() for name in _names(folder, config))


def indexed_names(folder: Path) -> list[str]:
    """The weights that the folder's index names. Empty without one."""
    return list(read_optional(folder / _INDEX).get("weight_map") or ())


def check_published(name: str, folder: Path, config: dict[str, Any]) -> None:
    """Refuse a hub model whose commit has no weights that could be loaded."""
    if not is_downloaded(folder, config) and (files := published_files(name, folder.name)) is not None:
        missing = [each for each in _names(folder, config) if each not in files]
        if missing and _SINGLE not in files:
            raise StartupError(f"{name!r} has no {missing[0]}; weights must be safetensors")


def download_weights(name: str, folder: Path, config: dict[str, Any]) -> None:
    """Into `folder`, which `download` gave with the JSON files."""

    def fetch(names: list[str]) -> None:
        if not all((folder / each).is_file() for each in names):
            download(name, folder.name, names)

    if not config.get("transformers_weights") and (folder / _INDEX).is_file():
        fetch([_SINGLE])  # which goes before the index, if the commit has both
    fetch(_names(folder, config))


def _names(folder: Path, config: dict[str, Any]) -> list[str]:
    if named := config.get("transformers_weights"):
        if not _is_inside(named) or not named.endswith((".safetensors", ".safetensors.index.json")):
            raise StartupError(
                f"the config's transformers_weights must name safetensors in the folder, not {named!r}"
            )
        return _shards(folder / named) if named.endswith(".json") else [named]
    if not (folder / _INDEX).is_file():
        return [_SINGLE]
    shards = _shards(folder / _INDEX)
    return shards if _SINGLE in shards or not (folder / _SINGLE).is_file() else [_SINGLE]


def _check_one_save(folder: Path, config: dict[str, Any]) -> None:
    """`save_pretrained` removes an earlier save's shards, but not its single file, its index or its adapter."""
    if (folder / _ADAPTER).is_file():
        raise StartupError(
            f"{folder} holds both a whole model and an adapter; move {_ADAPTER} and the adapter's weights "
            "to a folder of their own"
        )
    if config.get("transformers_weights") or not all((folder / name).is_file() for name in (_SINGLE, _INDEX)):
        return
    shards = _shards(folder / _INDEX)
    if _SINGLE not in shards and any((folder / name).is_file() for name in shards):
        raise StartupError(
            f"{folder} holds the weights of two saves: {_SINGLE}, and the shards that {_INDEX} names; "
            "delete whichever of these two files is out of date"
        )


def _shards(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not files or not isinstance(files, dict) or not all(map(_is_inside, files.values())):
        raise StartupError(f"the weight_map of {index} must name a file in that folder for each weight")
    return sorted(set(files.values()))


def _is_inside(name: Any) -> bool:
    return isinstance(name, str) and not name.startswith("/") and ".." not in PurePosixPath(name).parts
