"""Finds the adapters and weights that admin calls name, within --load-roots. These functions block."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple

import grpc

from kvbaton.errors import RequestError, StartupError

from .hub import HubError, download
from .json_files import read_json
from .weight_files import download_weights

ORIGINAL = "original"  # as a source of weights: the checkpoint that the workers started from
ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]
CONFIG_FILES = ["config.json"]
_HUB = re.compile(r"hf://(\w[\w.-]*)/(\w[\w.-]*)(?:@([\w./-]+))?")


class Found(NamedTuple):
    """A source that --load-roots allows, and its files."""

    source: str  # a name that gives the same files later
    folder: Path


def find(source: str, roots: str | None, files: list[str], field: str) -> Found:
    """Of a hub model, only `files` are fetched."""
    allowed = [root.strip() for root in (roots or "").split(",") if root.strip()]
    outside = RequestError(
        grpc.StatusCode.PERMISSION_DENIED,
        f"{field} {source[:200]!r} is outside --load-roots ({', '.join(allowed) or 'none are set'})",
        field=field,
    )
    if hub := _HUB.fullmatch(source):
        owner, name, revision = hub.groups()
        if not {f"hf://{owner}".lower(), f"hf://{owner}/{name}".lower()} & {
            root.lower().rstrip("/") for root in allowed
        }:
            raise outside
        try:
            folder = download(f"{owner}/{name}", revision, files)
        except HubError as error:
            raise _failure(error, field) from None
        return Found(f"hf://{owner}/{name}@{folder.name}", folder)
    if "\0" in source or not os.path.isabs(source):
        message = f"{field} must be an absolute path or hf://owner/name, not {source[:200]!r}"
        raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message, field=field)
    folder = Path(os.path.realpath(source))
    folders = [os.path.realpath(os.path.expanduser(root)) for root in allowed if not root.startswith("hf://")]
    if not any(folder.is_relative_to(root) for root in folders):
        raise outside
    if not os.path.isdir(folder):
        raise RequestError(grpc.StatusCode.NOT_FOUND, f"{field} {source[:200]!r} is no folder", field=field)
    return Found(str(folder), folder)


def find_checkpoint(source: str, roots: str | None, field: str) -> Found:
    found = find(source, roots, ["*.json"], field)
    if hub := _HUB.fullmatch(found.source):
        try:
            download_weights(f"{hub[1]}/{hub[2]}", found.folder, read_json(found.folder / "config.json"))
        except HubError as error:
            raise _failure(error, field) from None
        except StartupError as error:
            raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, str(error), field=field) from None
    return found


def adapter_identity(name: str, folder: Path) -> str:
    total = hashlib.sha256(name.encode())
    for path in (folder / each for each in ADAPTER_FILES):
        try:
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            message = f"source is no PEFT adapter in safetensors: cannot read {path}: {error.strerror}"
            raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message, field="source") from None
    return total.hexdigest()


def _failure(error: HubError, field: str) -> RequestError:
    return RequestError(error.code, f"{field} {error}", field=field)
