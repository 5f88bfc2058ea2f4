"""Which page is in which slot of the disk cache, and which goes next. It has no I/O and no lock."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from ..kvcache.keys import KEY_BYTES

# One for each slot, as stored. The page that was used last has the highest stamp, and an empty slot has 0.
RECORD = np.dtype(
    {
        "names": ["key", "checksum", "stamp"],
        "formats": [f"V{KEY_BYTES}", "<u8", "<u8"],
        "offsets": [0, 48, 56],
    }
)
_BLOCK = 64  # records that are saved together
_DAMAGED_STAMP = 2**62


class Slots:
    def __init__(self, capacity: int = 0, saved: bytes = b"") -> None:
        """`saved` holds the records of the first slots."""
        self.capacity = capacity
        self.end = len(saved) // RECORD.itemsize  # the slots from here on take no room on the disk yet
        self._bytes = np.zeros((capacity, RECORD.itemsize), np.uint8)
        self._bytes[: self.end] = np.frombuffer(saved, np.uint8).reshape(-1, RECORD.itemsize)
        self._records = self._bytes.reshape(-1).view(RECORD)
        self._stamps = self._records["stamp"]
        self._unsaved: set[int] = set()  # blocks

        stamps = self._stamps[: self.end]
        order = np.argsort(stamps)
        order = order[(stamps[order] > 0) & (stamps[order] < _DAMAGED_STAMP)]
        self._clock = int(stamps[order].max(initial=0))
        # By key, with the least recently used first.
        self.held = OrderedDict(zip(self._records["key"][order].tolist(), order.tolist(), strict=True))
        empty = np.ones(self.end, bool)
        empty[np.fromiter(dict.values(self.held), np.int64)] = False
        self._free: list[int] = np.flatnonzero(empty).tolist()
        self._stamp([slot for slot in self._free if stamps[slot]], 0)

    def touch(self, keys: Sequence[bytes]) -> None:
        """Count those that it holds as just used, and the first as the latest."""
        found = [key for key in reversed(keys) if key in self.held]
        for key in found:
            self.held.move_to_end(key)
        self._stamp([self.held[key] for key in found], self._clock + 1 + np.arange(len(found)))
        self._clock += len(found)

    def checksum(self, slot: int) -> int:
        return int(self._records["checksum"][slot])

    def take(self, count: int, growth: int, spared: set[bytes]) -> tuple[list[int], list[bytes]]:
        """Up to `count` empty slots, of which at most `growth` are new, and the keys that were evicted for them."""
        new = max(0, min(count - len(self._free), growth, self.capacity - self.end))
        self._free.extend(range(self.end, self.end + new))
        self.end += new
        evicted: list[bytes] = []
        for key in self.held:
            if len(self._free) + len(evicted) >= count:
                break
            if key not in spared:
                evicted.append(key)
        self.remove(evicted)
        return sorted(self._free.pop() for _ in range(min(count, len(self._free)))), evicted

    def give_back(self, slots: Iterable[int], end: int) -> None:
        """Undo `take`, before which the slots ended at `end`. What it evicted stays lost."""
        self._free.extend(slot for slot in slots if slot < end)
        self.end = end

    def add(self, key: bytes, slot: int, checksum: int) -> None:
        """Its record counts as empty until the next `touch` of the key."""
        self._records[slot] = key, checksum, 0
        self.held[key] = slot

    def remove(self, keys: Iterable[bytes]) -> None:
        slots = [self.held.pop(key) for key in keys]
        self._stamp(slots, 0)
        self._free.extend(slots)

    def unsaved(self) -> dict[int, np.ndarray]:
        """Copies of the records that have changed since the last call, in blocks, by their offset in bytes."""
        starts = sorted(block * _BLOCK for block in self._unsaved)
        self._unsaved.clear()
        return {
            start * RECORD.itemsize: self._bytes[start : min(start + _BLOCK, self.end)].flatten()
            for start in starts
        }

    def _stamp(self, slots: list[int], stamps: int | np.ndarray) -> None:
        self._stamps[slots] = stamps
        self._unsaved.update(slot // _BLOCK for slot in slots)
