"""The seam of the tiers that outlive a worker. They store pages by key, and know nothing else about them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Scope(NamedTuple):
    """Which pages a storage holds. Those of another scope must not be found."""

    namespace: str  # in hex: all that a page depends on, beside its request
    flush: str  # in hex: names the latest flush. Empty if none is known, which outdates nothing.


class StorageError(Exception):
    """The storage is out of order, which costs a miss. The message is logged."""


class Storage(Protocol):
    """Every call blocks, and may raise StorageError. Calls come from several threads at once.

    A key has `KEY_BYTES`, and a page is a contiguous array of uint8, always of the same size.
    """

    capacity: int  # in pages; 0 if it is not known
    used: int

    def open(self, scope: Scope) -> None:
        """Call this first, whenever the scope changes, and again if it has raised."""

    def find(self, keys: Sequence[bytes]) -> list[bool]:
        """Which it has. Those count as just used, and the first as the latest, so a prefix outlives its sequels."""

    def read(self, keys: Sequence[bytes], pages: Sequence[np.ndarray]) -> list[bool]:
        """Fill the pages, and return which are good. One that is damaged is also removed."""

    def write(self, keys: Sequence[bytes], pages: Sequence[np.ndarray]) -> None:
        """It evicts what it must. A write that an `open` overtakes is not found in the new scope."""

    def close(self) -> None: ...
