"""The slow imports of a process that holds tensors."""

import gc
import os
from functools import cache
from importlib import import_module

# On a CPU, torch and oneDNN each keep the kernels of the last 1,024 shapes, at half a MiB for each.
_KERNEL_CACHES = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY")


@cache
def import_tensor_code() -> None:
    """Torch and `transformers` make millions of objects that all stay, so collecting would only waste a second."""
    for name in _KERNEL_CACHES:
        os.environ.setdefault(name, "128")
    gc.disable()
    import_module(".load", __package__)
    gc.freeze()
    gc.enable()
