"""Copies of sequences' tails at the ends of blocks. A tail cannot be rewound, so a prefix hit needs one."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from .allocator import PageAllocator

REMEMBERED_BLOCKS = 1 << 16


@dataclass(eq=False, slots=True)
class Snapshot:
    digest: bytes  # of all tokens up to it, and of the cache salt
    pages: list[int]
    users: int = 1  # steps that will copy to or from it
    idle_since: int = 0


class Snapshots:
    def __init__(self, allocator: PageAllocator, budget: int, clock: Iterator[int]) -> None:
        """Idle ones keep at most `budget` pages."""
        self.idle: dict[Snapshot, None] = {}  # the oldest first
        self.idle_pages = 0
        self.budget = budget
        self._allocator = allocator
        self._clock = clock
        self._by_digest: dict[bytes, Snapshot] = {}
        self._seen: OrderedDict[bytes, None] = OrderedDict()

    def get(self, digest: bytes) -> Snapshot | None:
        return self._by_digest.get(digest)

    def add(self, digest: bytes, pages: list[int]) -> Snapshot:
        """The caller is its first user."""
        snapshot = self._by_digest[digest] = Snapshot(digest, pages)
        return snapshot

    def use(self, snapshot: Snapshot) -> None:
        if not snapshot.users:
            del self.idle[snapshot]
            self.idle_pages -= len(snapshot.pages)
        snapshot.users += 1

    def let_go(self, snapshot: Snapshot) -> None:
        snapshot.users -= 1
        if snapshot.users:
            return
        if self._by_digest.get(snapshot.digest) is not snapshot:  # it was flushed meanwhile
            self._allocator.give_back(snapshot.pages)
            return
        self.idle[snapshot], snapshot.idle_since = None, next(self._clock)
        self.idle_pages += len(snapshot.pages)
        while self.idle_pages > self.budget:
            self.evict()

    def evict(self) -> None:
        snapshot = next(iter(self.idle))
        del self.idle[snapshot], self._by_digest[snapshot.digest]
        self.idle_pages -= len(snapshot.pages)
        self._allocator.give_back(snapshot.pages)

    def flush(self) -> None:
        while self.idle:
            self.evict()
        self._by_digest.clear()
        self._seen.clear()

    def note(self, digests: list[bytes]) -> int:
        """Remember a prompt's blocks. Returns how many an earlier prompt shared: where a snapshot will pay."""
        shared = next((at for at, digest in enumerate(digests) if digest not in self._seen), len(digests))
        for digest in reversed(digests):
            self._seen[digest] = None
            self._seen.move_to_end(digest)
        while len(self._seen) > REMEMBERED_BLOCKS:
            self._seen.popitem(last=False)
        return shared
