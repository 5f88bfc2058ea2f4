"""Which tier of which worker holds each prefix, from the workers' events. Plain policy: no I/O and no clock.

No call takes long. Events, and the removal of a worker's entries, wait for `work`.
"""

import random
from collections import deque
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from kvbaton.cluster.prefix_hash import DISK, HOST, POOL
from kvbaton.v1.kvstore_pb2 import CacheEvents

from .prefix_table import PrefixTable, encode

W = TypeVar("W", bound=Hashable)
HOLDERS = 16  # the most that a lookup returns
BATCH = 4096  # the hashes that `work` applies at once
_TIER_NUMBERS = {POOL: 0, HOST: 1, DISK: 2}
_IN_POOL, _IN_HOST = 1 << _TIER_NUMBERS[POOL], 1 << _TIER_NUMBERS[HOST]
# For `translate`: 1 where a tier's bit is set.
_ONLY = {bit: bytes(bool(tiers & bit) for tiers in range(256)) for bit in (_IN_POOL, _IN_HOST)}


class Depth(NamedTuple):
    """The leading hashes that a worker can serve: from its pool, with its host memory too, and with its disk too."""

    pool: int
    host: int
    disk: int


@dataclass(eq=False, slots=True)
class _Holder(Generic[W]):
    worker: W
    slot: int
    sparse: bool


class Index(Generic[W]):
    """`W` names one stream of events. Lookups see only those in `live`, but the others are kept up to date too."""

    def __init__(self, live: Container[W], rng: random.Random, table: PrefixTable | None = None) -> None:
        self.backlog = 0  # hashes in events that are not applied yet
        self._live = live
        self._rng = rng
        self._table = table or PrefixTable()
        self._holders: dict[W, _Holder[W]] = {}
        self._by_slot: list[_Holder[W] | None] = [None]
        self._changes: deque[tuple[_Holder[W], np.ndarray]] = deque()
        # A slot is used again only after a whole sweep has removed its entries.
        self._dropped: list[int] = []
        self._free: list[int] = []
        self._sweep: Iterator[None] | None = None

    def __contains__(self, worker: W) -> bool:
        return worker in self._holders

    @property
    def entries(self) -> int:
        return self._table.entries

    @property
    def array_bytes(self) -> int:
        return self._table.array_bytes

    @property
    def has_work(self) -> bool:
        return bool(self.backlog or self._dropped or self._sweep)

    def add(self, worker: W, *, sparse: bool) -> None:
        """A `sparse` worker reports its snapshots, and not the blocks that lead up to them."""
        if not self._free:
            self._free.append(len(self._by_slot))
            self._by_slot.append(None)
        holder = self._holders[worker] = _Holder(worker, self._free.pop(), sparse)
        self._by_slot[holder.slot] = holder

    def update(self, worker: W, events: Iterable[CacheEvents]) -> None:
        runs = [
            (hashes, _TIER_NUMBERS[each.tier], stored)
            for each in events
            for hashes, stored in ((each.removed, False), (each.stored, True))
            if hashes and each.tier in _TIER_NUMBERS
        ]
        if runs:
            holder = self._holders[worker]
            changes = encode(holder.slot, runs)
            self._changes.append((holder, changes))
            self.backlog += len(changes)

    def drop(self, worker: W) -> None:
        slot = self._holders.pop(worker).slot
        self._by_slot[slot] = None
        self._dropped.append(slot)

    def work(self) -> None:
        """Do a millisecond or two of what is left to do."""
        if batch := list(self._next_batch()):
            self._table.apply(np.concatenate(batch))
        if self._dropped and not self._sweep:
            self._sweep, self._dropped = self._sweep_out(self._dropped), []
        if self._sweep:
            next(self._sweep, None)

    def lookup(self, hashes: Sequence[int]) -> tuple[list[tuple[W, Depth]], int]:
        """The workers whose blocks reach deepest into a sequence, and a depth that no other worker exceeds.

        It goes from the last hash to the first. It follows each worker until it finds a hash in its pool, since a
        pool has a block only while it can serve the whole prefix.
        """
        found: dict[int, bytearray] = {}  # by slot: the tiers that have each hash
        followed: list[int] = []
        others = 0
        for position, holders in self._table.find(hashes):
            for slot in followed[:]:
                tiers = found[slot][position] = holders.get(slot, 0)
                if tiers & _IN_POOL:
                    followed.remove(slot)
            for slot in () if others else self._rotated(holders):
                if slot in found or (new := self._by_slot[slot]) is None or new.worker not in self._live:
                    continue
                if len(found) == HOLDERS:
                    others = position + 1
                    break
                found[slot] = bytearray(position + 1)
                found[slot][position] = holders[slot]
                if not holders[slot] & _IN_POOL:
                    followed.append(slot)
            if others and not followed:
                break
        listed = filter(None, map(self._by_slot.__getitem__, found))
        depths = [(each.worker, _depth(found[each.slot], each.sparse)) for each in listed]
        return sorted(depths, key=lambda pair: -pair[1].disk), others

    def _rotated(self, holders: dict[int, int]) -> Iterable[int]:
        """Start anywhere among many holders, so that a common prefix does not always lead to the same few."""
        if len(holders) <= HOLDERS:
            return holders
        slots, start = list(holders), self._rng.randrange(len(holders))
        return chain(slots[start:], slots[:start])

    def _next_batch(self) -> Iterator[np.ndarray]:
        room = BATCH
        while self._changes and room:
            holder, changes = self._changes.popleft()
            if self._by_slot[holder.slot] is holder:
                if len(changes) > room:
                    self._changes.appendleft((holder, changes[room:]))
                    changes = changes[:room]
                room -= len(changes)
                yield changes
            self.backlog -= len(changes)

    def _sweep_out(self, slots: list[int]) -> Iterator[None]:
        yield from self._table.purge(slots)
        self._free += slots
        self._sweep = None


def _depth(tiers: bytearray, sparse: bool) -> Depth:
    """`tiers` ends at the worker's deepest hash. A gap ends what the slower tiers add, unless it is `sparse`."""
    if tiers[-1] & _IN_POOL:
        return Depth(len(tiers), len(tiers), len(tiers))
    pool = tiers.translate(_ONLY[_IN_POOL]).rfind(1) + 1
    in_host = tiers.translate(_ONLY[_IN_HOST])
    if sparse:
        return Depth(pool, max(pool, in_host.rfind(1) + 1), len(tiers))
    return Depth(pool, (in_host + b"\0").find(0, pool), (tiers + b"\0").find(0, pool))
