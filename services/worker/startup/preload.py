"""The slow imports of a process that holds tensors."""

import gc
from functools import cache
from importlib import import_module


@cache
def import_tensor_code() -> None:
    """Torch and `transformers` make millions of objects that all stay, so collecting would only waste a second."""
    gc.disable()
    import_module(".load", __package__)
    gc.freeze()
    gc.enable()
