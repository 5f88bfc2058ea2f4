"""Keys and pages for the tests of storages. A page follows from its key and a version, so a wrong one shows."""

from hashlib import shake_128

import numpy as np

from kvbaton.worker.kv_tiers.storage import Scope
from kvbaton.worker.kvcache.keys import KEY_BYTES

PAGE_BYTES = 128
SCOPE = Scope("aa", "")


def keys_of(numbers):
    """Each ends in zero bytes, as most real keys do."""
    return [shake_128(b"%d" % each).digest(32).ljust(KEY_BYTES, b"\0") for each in numbers]


def page_of(key, size=PAGE_BYTES, version=""):
    return np.resize(np.frombuffer(shake_128(key + version.encode()).digest(1021), np.uint8), size)


def write(storage, numbers, size=PAGE_BYTES, version=""):
    keys = keys_of(numbers)
    storage.write(keys, [page_of(key, size, version) for key in keys])


def read(storage, numbers, size=PAGE_BYTES, version=""):
    """Those that it returns. Each must be the right page."""
    keys = keys_of(numbers)
    pages = list(np.zeros((len(keys), size), np.uint8))
    good = storage.read(keys, pages)
    for key, page, is_good in zip(keys, pages, good, strict=True):
        assert not is_good or np.array_equal(page, page_of(key, size, version))
    return [number for number, is_good in zip(numbers, good, strict=True) if is_good]


def find(storage, numbers):
    return [number for number, found in zip(numbers, storage.find(keys_of(numbers)), strict=True) if found]
