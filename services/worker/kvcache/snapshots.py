"""Copies of sequences' window and state pages. Those cannot be rewound, so a prefix hit must end at a copy."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from .allocator import PageAllocator

REMEMBERED_BLOCKS = 1 << 16


@dataclass(eq=False, slots=True)
class Snapshot:
    """The hybrid pages of a sequence at the end of one block."""

    block_hash: bytes  # of all tokens up to it, and of the cache salt
    pages: list[int]
    users: int = 1  # steps that will copy to or from it
    idle_since: int = 0


class Snapshots:
    """The snapshots of one pool, by block hash, with LRU eviction."""

    def __init__(self, allocator: PageAllocator, budget: int, clock: Iterator[int]) -> None:
        """Idle ones keep at most `budget` pages."""
        self.idle: dict[Snapshot, None] = {}  # the oldest first
        self.idle_pages = 0
        self.budget = budget
        self._allocator = allocator
        self._clock = clock
        self._by_hash: dict[bytes, Snapshot] = {}
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    def get(self, block_hash: bytes) -> Snapshot | None:
        return self._by_hash.get(block_hash)

    def add(self, block_hash: bytes, pages: list[int]) -> Snapshot:
        """The caller is its first user."""
        snapshot = self._by_hash[block_hash] = Snapshot(block_hash, pages)
        return snapshot

    def acquire(self, snapshot: Snapshot) -> None:
        if not snapshot.users:
            del self.idle[snapshot]
            self.idle_pages -= len(snapshot.pages)
        snapshot.users += 1

    def release(self, snapshot: Snapshot) -> None:
        snapshot.users -= 1
        if snapshot.users:
            return
        if self._by_hash.get(snapshot.block_hash) is not snapshot:  # it was flushed meanwhile
            self._allocator.give_back(snapshot.pages)
            return
        self.idle[snapshot], snapshot.idle_since = None, next(self._clock)
        self.idle_pages += len(snapshot.pages)
        while self.idle_pages > self.budget:
            self.evict()

    def evict(self) -> None:
        snapshot = next(iter(self.idle))
        del self.idle[snapshot], self._by_hash[snapshot.block_hash]
        self.idle_pages -= len(snapshot.pages)
        self._allocator.give_back(snapshot.pages)

    def flush(self) -> None:
        while self.idle:
            self.evict()
        self._by_hash.clear()
        self._seen.clear()

    def record_prompt(self, block_hashes: list[bytes]) -> int:
        """Remember a prompt's blocks. Returns how many it shares with an earlier one, where a snapshot will pay."""
        shared = next(
            (at for at, block_hash in enumerate(block_hashes) if block_hash not in self._seen),
            len(block_hashes),
        )
        for block_hash in reversed(block_hashes):
            self._seen[block_hash] = None
            self._seen.move_to_end(block_hash)
        while len(self._seen) > REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)
        return shared
