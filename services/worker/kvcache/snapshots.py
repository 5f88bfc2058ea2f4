"""Copies of sequences' window and state pages. Those cannot be rewound, so a prefix hit must end at a copy."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from .allocator import PageAllocator
from .keys import Changed, snapshot_keys

REMEMBERED_BLOCKS = 1 << 16


@dataclass(eq=False, slots=True)
class Snapshot:
    """The hybrid pages of a sequence at the end of one block."""

    after: bytes  # that block's key
    keys: list[bytes]
    pages: list[int]
    users: int = 1  # steps that will copy to or from it
    idle_since: int = 0


class Snapshots:
    """The snapshots of one pool, by the key of the block that they follow, with LRU eviction."""

    def __init__(self, allocator: PageAllocator, budget: int, clock: Iterator[int], changed: Changed) -> None:
        """Idle ones keep at most `budget` pages."""
        self.idle: dict[Snapshot, None] = {}  # the oldest first
        self.warm: dict[Snapshot, None] = {}  # those of them that `cool` has not returned
        self.idle_pages = self.warm_pages = 0
        self.written: dict[bytes, int] = {}  # by their own keys, the pages that a finished step has filled
        self.budget = budget
        self._allocator, self._clock, self._changed = allocator, clock, changed
        self._by_block: dict[bytes, Snapshot] = {}
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    def get(self, after: bytes) -> Snapshot | None:
        return self._by_block.get(after)

    def add(self, after: bytes, pages: list[int]) -> Snapshot:
        """The caller is its first user."""
        snapshot = self._by_block[after] = Snapshot(after, snapshot_keys(after, len(pages)), pages)
        return snapshot

    def acquire(self, snapshot: Snapshot) -> None:
        if not snapshot.users:
            self._leave_idle(snapshot)
        snapshot.users += 1

    def release(self, snapshot: Snapshot) -> None:
        snapshot.users -= 1
        if snapshot.users:
            return
        if self._by_block.get(snapshot.after) is not snapshot:  # it was flushed meanwhile
            self._allocator.give_back(snapshot.pages)
            return
        if snapshot.keys[-1] not in self.written:
            self.written.update(zip(snapshot.keys, snapshot.pages, strict=True))
            self._changed(snapshot.keys, [])
        self.idle[snapshot] = self.warm[snapshot] = None
        snapshot.idle_since = next(self._clock)
        self.idle_pages += len(snapshot.pages)
        self.warm_pages += len(snapshot.pages)
        while self.idle_pages > self.budget:
            self.evict()

    def cool(self) -> list[bytes]:
        """The keys of the oldest warm one, which is no longer warm."""
        del self.warm[snapshot := next(iter(self.warm))]
        self.warm_pages -= len(snapshot.pages)
        return snapshot.keys

    def evict(self) -> None:
        self._leave_idle(snapshot := next(iter(self.idle)))
        del self._by_block[snapshot.after]
        for key in snapshot.keys:
            del self.written[key]
        self._allocator.give_back(snapshot.pages)
        self._changed([], snapshot.keys)

    def flush(self) -> None:
        while self.idle:
            self.evict()
        keys, self.written = list(self.written), {}
        self._by_block.clear()
        self._seen.clear()
        self._changed([], keys)

    def record_prompt(self, keys: list[bytes]) -> int:
        """Remember a prompt's blocks. Returns how many it shares with an earlier one, where a snapshot will pay."""
        shared = next((at for at, key in enumerate(keys) if key not in self._seen), len(keys))
        for key in reversed(keys):
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)
        return shared

    def _leave_idle(self, snapshot: Snapshot) -> None:
        del self.idle[snapshot]
        self.idle_pages -= len(snapshot.pages)
        if snapshot in self.warm:
            del self.warm[snapshot]
            self.warm_pages -= len(snapshot.pages)
