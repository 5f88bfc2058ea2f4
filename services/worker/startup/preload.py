"""The slow imports of a process that holds tensors."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module


@cache
def import_tensor_code() -> None:
    """Torch and `transformers` make millions of objects that all stay, so collecting would only waste a second."""
    gc.disable()
    with _hidden("sklearn"):
        import_module(".load", __package__)
    gc.freeze()
    gc.enable()


@contextmanager
def _hidden(package: str) -> Iterator[None]:
    """`transformers` would import scikit-learn, SciPy and pandas for its own generation, which no worker runs."""
    sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[package] is None:
            del sys.modules[package]
