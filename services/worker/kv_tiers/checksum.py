"""The checksum of a stored page. It covers the page's name too, so a page in the wrong place fails it."""

import numpy as np
from xxhash import xxh3_64_intdigest


def checksum(name: bytes, page: np.ndarray) -> int:
    """xxhash releases the GIL over a large page."""
    return xxh3_64_intdigest(page.data, seed=xxh3_64_intdigest(name))
