"""Reads the JSON files of a checkpoint."""

import json
from pathlib import Path
from typing import Any

from kvbaton.errors import StartupError


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        return parse_json(path.read_bytes(), str(path), kind)  # json detects a BOM and UTF-16 in bytes
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def parse_json(text: str | bytes, source: str, kind: type = dict) -> Any:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise StartupError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise StartupError(f"{source} must be a JSON {'object' if kind is dict else 'array'}")
    return value
