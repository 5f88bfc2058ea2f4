"""Importing torch and `transformers` is most of a small model's start-up. This shortens it."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def quick_imports() -> Iterator[None]:
    """The collector would walk millions of objects that all stay, and no config needs scikit-learn."""
    if "sklearn" in sys.modules or "torch" in sys.modules:
        yield
        return
    sys.modules["sklearn"] = None  # type: ignore[assignment]
    gc.disable()
    try:
        _skip_docstrings()
        yield
    finally:
        gc.freeze()
        gc.enable()
        del sys.modules["sklearn"]


def _skip_docstrings() -> None:
    """To write a config class's docstring, `transformers` imports its whole machinery for generating."""
    import transformers.utils

    def undocumented(target: Any = None, **_: Any) -> Any:
        return target or undocumented

    transformers.utils.auto_docstring = undocumented
