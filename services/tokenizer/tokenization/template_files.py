"""Finds a model's chat templates: its own, or the one that --chat-template gives."""

import json
import os
from pathlib import Path
from typing import Any

from kvbaton.errors import StartupError, brief


def find_templates(tokenizer: Any, override: str | None) -> dict[str, str]:
    """By name, with "default" for a chat and perhaps "tool_use" for one with tools. Empty if there is none."""
    own = tokenizer and tokenizer.chat_template
    named = own if isinstance(own, dict) else {"default": own} if own else {}
    if override is not None:
        return {"default": named[override] if override in named else _read(override)}
    if len(named) == 1:
        return {"default": next(iter(named.values()))}
    return {name: named[name] for name in ("tool_use", "default") if name in named}


def _read(argument: str) -> str:
    """The template in a Jinja file, in a JSON file with `chat_template`, or in the argument itself."""
    path = os.path.expanduser(argument)
    if not os.path.exists(path):
        if not _is_jinja(argument):
            raise StartupError(f"--chat-template {brief(argument)} is neither a file nor a Jinja template")
        return argument
    try:
        data = Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))  # editors on Windows add a BOM, or save UTF-16
    except OSError as error:
        raise StartupError(f"cannot read --chat-template {path}: {error.strerror}") from None
    except UnicodeError:
        raise StartupError(f"--chat-template {path} must be saved as UTF-8") from None
    if path.lower().endswith(".json"):
        try:
            text = json.loads(text)["chat_template"]
        except (ValueError, LookupError, TypeError):
            text = ""
    if not isinstance(text, str) or not _is_jinja(text):
        raise StartupError(f"--chat-template {path} must hold a Jinja template, or JSON with `chat_template`")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text
