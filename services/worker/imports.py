"""Importing torch and `transformers` is most of a small model's start-up. This shortens it."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """The collector would walk millions of objects that all stay, and no config needs scikit-learn."""
    if "sklearn" in sys.modules or "torch" in sys.modules:
        yield
        return
    sys.modules["sklearn"] = None  # type: ignore[assignment]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        del sys.modules["sklearn"]
