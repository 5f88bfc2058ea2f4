"""Loads a checkpoint's tokenizer, the same way for the API server and the workers."""

from typing import Any

from .checkpoint import Checkpoint
from .errors import StartupError


def load_tokenizer(checkpoint: Checkpoint, *, trust_remote_code: bool) -> Any:
    """The `transformers` tokenizer, which knows each family's special tokens and chat template."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # whatever its parsers raise
        reason = " ".join(str(error).split())[:300]
        raise StartupError(f"cannot load the tokenizer in {checkpoint.folder}: {reason}") from None
    # Without its files, a tokenizer loads with special tokens only.
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise StartupError(f"{checkpoint.folder} has no usable tokenizer; it needs a tokenizer.json")
    return tokenizer
