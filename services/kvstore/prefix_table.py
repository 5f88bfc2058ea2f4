"""Which tiers of which workers have each prefix hash: a hash table in one array, changed in batches.

A fleet's events come faster than Python could apply them one by one, and the garbage collector never walks an array.
An entry is eight bytes: the hash's top 44 bits, a slot that stands for the worker, and a bit for each tier. The hash
picks a row. What finds its row full, such as most holders of a common system prompt, goes to a dictionary.
"""

from collections.abc import Iterator, Sequence

import numpy as np

SLOTS = 1 << 17  # slot 0 is not to be used: its entries could pass for empty places
_TIER_BITS, _HASH_SHIFT = 3, 20
_TIERS, _HASH = (1 << _TIER_BITS) - 1, -1 << _HASH_SHIFT
_WAYS = 32  # entries in a row
_FULL = 0.6  # at this load, the rows double
_STEP_ROWS = 2048  # split or swept at once


def encode(slot: int, runs: Sequence[tuple[Sequence[int], int, bool]]) -> np.ndarray:
    """Changes for `apply`, from runs of hashes, each with its tier's number (0 to 2) and whether they were stored."""
    hashes = np.concatenate([np.asarray(run[0], np.uint64) for run in runs]).view(np.int64)
    codes = np.array([slot << _TIER_BITS | tier << 1 | stored for _, tier, stored in runs])
    return hashes & _HASH | codes.repeat([len(run[0]) for run in runs])


class PrefixTable:
    """A set of (hash, slot, tier). Storing what it has, or removing what it lacks, changes nothing."""

    def __init__(self, rows: int = 1024) -> None:
        """`rows` is a power of two."""
        self.entries = 0
        self._rows = np.zeros((rows, _WAYS), np.int64)
        # Linear hashing: the rows double a few at a time. Row r has been split if row r + _half exists.
        self._half = rows
        self._overflow: dict[int, dict[int, int]] = {}  # by the hash's top bits, then by slot: the tiers

    @property
    def array_bytes(self) -> int:
        """The array never shrinks."""
        return self._rows.nbytes

    def apply(self, changes: np.ndarray) -> None:
        """Of several changes to one tier's hash, the last counts."""
        if len(self._rows) > self._half or self.entries > _FULL * self._rows.size:
            self._split()
        keys, touched, stored = _net(changes)
        rows = self._row_of(keys)
        places = self._rows.take(rows, axis=0)
        places &= ~_TIERS
        found, ways = np.divmod(np.flatnonzero(places == keys[:, None]), _WAYS)
        tiers = self._rows[rows[found], ways] & _TIERS & ~touched[found] | stored[found]
        self._rows[rows[found], ways] = np.where(tiers, keys[found] | tiers, 0)
        self.entries -= len(tiers) - int(np.count_nonzero(tiers))

        missing = np.ones(len(keys), bool)
        missing[found] = False
        keys, touched, stored = keys[missing], touched[missing], stored[missing]
        crowded = np.fromiter(
            map(self._overflow.__contains__, (keys >> _HASH_SHIFT).tolist()), bool, len(keys)
        )
        self._change_overflow(keys[crowded], touched[crowded], stored[crowded])
        self._insert((keys | stored)[~crowded & (stored != 0)])

    def find(self, hashes: Sequence[int]) -> Iterator[tuple[int, dict[int, int]]]:
        """The position of each hash that anyone has, from last to first, with the tiers of each slot that has it."""
        keys = np.asarray(hashes, np.uint64).view(np.int64) & _HASH
        places = self._rows.take(self._row_of(keys), axis=0)
        matches = np.flatnonzero(places & _HASH == keys[:, None])
        positions, entries = (matches // _WAYS).tolist(), (places.take(matches) & ~_HASH).tolist()
        for position, top in reversed(list(enumerate((keys >> _HASH_SHIFT).tolist()))):
            holders = self._overflow[top].copy() if top in self._overflow else {}
            while positions and positions[-1] == position:
                positions.pop()
                entry = entries.pop()
                holders[entry >> _TIER_BITS] = entry & _TIERS
            if holders:
                yield position, holders

    def purge(self, slots: list[int]) -> Iterator[None]:
        """Remove these slots' entries, a few at each step. Other slots may change between the steps."""
        doomed, start = np.zeros(SLOTS, bool), 0
        doomed[slots] = True
        while start < len(self._rows):  # a split moves entries only to later rows
            self._purge_rows(slice(start, start + _STEP_ROWS), doomed)
            start += _STEP_ROWS
            yield
        gone, seen = set(slots), 0
        for top in list(self._overflow):
            holders = self._overflow.get(top, {})
            seen += len(holders) + 8
            for slot in gone.intersection(holders):
                self._set_overflow(top, slot, 0)
            if seen > 4 * _STEP_ROWS:
                seen = 0
                yield

    def _row_of(self, keys: np.ndarray) -> np.ndarray:
        rows = keys >> _HASH_SHIFT & 2 * self._half - 1
        return np.where(rows < len(self._rows), rows, rows - self._half)

    def _insert(self, entries: np.ndarray) -> None:
        while len(entries):
            rows = self._row_of(entries)
            ways = (self._rows.take(rows, axis=0) == 0).argmax(axis=1)
            full = self._rows[rows, ways] != 0
            self._change_overflow(entries[full] & ~_TIERS, entries[full] & _TIERS, entries[full] & _TIERS)
            entries, rows, ways = entries[~full], rows[~full], ways[~full]
            # Of those that want the same place, one gets it, and the others try again.
            self._rows[rows, ways] = entries
            entries = entries[self._rows[rows, ways] != entries]
            self.entries += len(rows) - len(entries)

    def _change_overflow(self, keys: np.ndarray, touched: np.ndarray, stored: np.ndarray) -> None:
        for key, cleared, added in zip(keys.tolist(), touched.tolist(), stored.tolist(), strict=True):
            top, slot = key >> _HASH_SHIFT, (key & ~_HASH) >> _TIER_BITS
            self._set_overflow(top, slot, self._overflow.get(top, {}).get(slot, 0) & ~cleared | added)

    def _set_overflow(self, top: int, slot: int, tiers: int) -> None:
        holders = self._overflow.setdefault(top, {})
        self.entries += bool(tiers) - bool(holders.pop(slot, 0))
        if tiers:
            holders[slot] = tiers
        elif not holders:
            del self._overflow[top]

    def _split(self) -> None:
        end = len(self._rows)
        start = end - self._half
        count = min(_STEP_ROWS, self._half - start)
        self._rows.resize((end + count, _WAYS), refcheck=False)  # no view of it outlives a call
        old = self._rows[start : start + count]
        np.multiply(old, old & self._half << _HASH_SHIFT != 0, out=self._rows[end:])
        old -= self._rows[end:]
        if len(self._rows) == 2 * self._half:
            self._half *= 2

    def _purge_rows(self, rows: slice, doomed: np.ndarray) -> None:
        places = self._rows[rows].reshape(-1)
        gone = np.flatnonzero(doomed.take(places >> _TIER_BITS & SLOTS - 1))
        places[gone] = 0
        self.entries -= len(gone)


def _net(changes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each hash and slot once, with the tiers that the changes touch, and those in which they leave it stored."""
    changes = changes[np.argsort(changes >> 1, kind="stable")]
    changes = changes[np.append(changes[:-1] >> 1 != changes[1:] >> 1, True)]
    keys, bits = changes & ~_TIERS, 1 << (changes >> 1 & 3)
    starts = np.flatnonzero(np.append(True, keys[:-1] != keys[1:]))
    return keys[starts], np.add.reduceat(bits, starts), np.add.reduceat(bits * (changes & 1), starts)
