"""Which page of host memory holds which key. Plain policy: no I/O and no torch."""

from collections import OrderedDict
from collections.abc import Iterable

from ..kvcache.allocator import PageAllocator
from ..kvcache.keys import Changed


class HostCache:
    """A page is free, taken by someone who fills it, or cached. A cached one is evicted unless it has users."""

    def __init__(self) -> None:
        self.allocator = PageAllocator(0)
        self.on_change: Changed = lambda stored, removed: None
        self.page_of: dict[bytes, int] = {}
        self._key: dict[int, bytes] = {}
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to be evicted first

    @property
    def total(self) -> int:
        return self.allocator.total

    @property
    def available(self) -> int:
        return self.allocator.free + len(self._idle)

    def grow(self, total: int) -> None:
        self.allocator.give_back(range(self.total, total))
        self.allocator.total = total

    def take(self, count: int) -> list[int]:
        """At most `available` pages. Each comes back through `put`, or to the allocator."""
        if evicted := [self._idle.popitem(last=False)[0] for _ in range(count - self.allocator.free)]:
            keys = [self._key.pop(page) for page in evicted]
            for key in keys:
                del self.page_of[key]
            self.allocator.give_back(evicted)
            self.on_change([], keys)
        return self.allocator.take(count)

    def put(self, filled: Iterable[tuple[bytes | None, int]]) -> None:
        """Cache taken pages under their keys; the last is evicted last. One without a key is freed."""
        stored, spare = [], []
        for key, page in filled:
            if key is None or key in self.page_of:
                spare.append(page)
            else:
                self.page_of[key], self._key[page], self._idle[page] = page, key, None
                stored.append(key)
        self.allocator.give_back(spare)
        self.on_change(stored, [])

    def touch(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (page := self.page_of.get(key, -1)) in self._idle:
                self._idle.move_to_end(page)

    def acquire(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of cached keys, which keep their bytes until `release`."""
        pages = [self.page_of[key] for key in keys]
        for page in pages:
            self._users[page] = self._users.get(page, 0) + 1
            self._idle.pop(page, None)
        return pages

    def release(self, pages: list[int], *, expendable: bool = False) -> None:
        """The later pages are evicted sooner. Expendable ones, which the pool has too, go before all others."""
        flushed = []
        for page in pages if expendable else reversed(pages):
            if others := self._users.pop(page) - 1:
                self._users[page] = others
            elif page in self._key:
                self._idle[page] = None
                self._idle.move_to_end(page, last=not expendable)
            else:
                flushed.append(page)
        self.allocator.give_back(flushed)

    def flush(self) -> None:
        """Pages in use are freed after their users."""
        keys = list(self.page_of)
        self.allocator.give_back(self._idle)
        for each in (self._idle, self._key, self.page_of):
            each.clear()
        self.on_change([], keys)
