"""The prefix cache: a radix tree of full pages, each found by the key of the prefix that it ends."""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import count, takewhile

from .allocator import PageAllocator
from .keys import Changed, PageKeys
from .snapshots import Snapshot, Snapshots
from .spec import KVCacheSpec


class RadixCache:
    """Hands out pages, and keeps the full ones that come back until their space is needed.

    A sequence's pages are a path from a root of the tree, which it shares and counts as a user of,
    followed by private pages. Paths are released from the leaf up, so the least recently used idle
    page is always a leaf. Snapshots of hybrid pages are kept and evicted beside the tree.
    """

    def __init__(self, pages: int, kv_spec: KVCacheSpec, *, keep: bool = True, lookahead: int = 0) -> None:
        self.total = pages
        self.kv_spec = kv_spec
        self.keys = PageKeys(kv_spec, lookahead, enabled=keep)
        self.allocator = PageAllocator(pages)
        self.on_change: list[Changed] = []
        self._clock = count()
        budget = pages // 2 if kv_spec.full else pages
        self.snapshots = Snapshots(self.allocator, budget, self._clock, self._changed)
        self._page: dict[bytes, int] = {}
        self._key: dict[int, bytes] = {}
        self._users: dict[int, int] = {}
        # Pages in the tree that have no user, with the time since when; the oldest first.
        self._idle: OrderedDict[int, int] = OrderedDict()
        self._warm: OrderedDict[int, int] = OrderedDict()  # those of them that `cool` has not returned

    @property
    def cached(self) -> int:
        return len(self._idle) + self.snapshots.idle_pages

    @property
    def available(self) -> int:
        return self.allocator.free + self.cached

    @property
    def cold(self) -> int:
        """Pages that are free, or that `cool` has returned. They are the first to be allocated."""
        return self.available - len(self._warm) - self.snapshots.warm_pages

    def match(self, keys: Iterable[bytes]) -> list[int]:
        """The longest cached path."""
        return list(takewhile(bool, map(self._page.get, keys)))  # type: ignore[arg-type]

    def page_of(self, key: bytes) -> int | None:
        """In the tree, or in a snapshot that is complete."""
        return self._page.get(key) or self.snapshots.written.get(key)

    def is_warm(self, key: bytes) -> bool:
        """Whether the tree has this page, and `cool` will return it before it is evicted."""
        return (page := self._page.get(key)) in self._warm or page in self._users

    def idle_in(self, path: list[int]) -> int:
        """By how much sharing this path would lower `available`."""
        return sum(page in self._idle for page in path)

    def share(self, path: list[int]) -> None:
        for page in path:
            if self._idle.pop(page, None) is not None:
                self._warm.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1

    def allocate(self, count: int) -> list[int]:
        """Private pages, at most `available` of them."""
        evicted: list[int] = []
        while self.allocator.free + len(evicted) < count:
            if self.snapshots.idle and _snapshot_is_older(self.snapshots.idle, self._idle):
                self.snapshots.evict()
            else:
                evicted.append(self._idle.popitem(last=False)[0])
                self._warm.pop(evicted[-1], None)
        if evicted:
            keys = [self._key.pop(page) for page in evicted]
            for key in keys:
                del self._page[key]
            self.allocator.give_back(evicted)
            self._changed([], keys)
        return self.allocator.take(count)

    def cool(self, count: int) -> list[bytes]:
        """Make `count` pages cold if there are so many, and return the keys of the new ones in order of eviction."""
        keys: list[bytes] = []
        snapshots, missing = self.snapshots, min(count, self.available) - self.cold
        while len(keys) < missing:
            if snapshots.warm and _snapshot_is_older(snapshots.warm, self._warm):
                keys += snapshots.cool()
            else:
                keys.append(self._key[self._warm.popitem(last=False)[0]])
        # Their own limit may evict snapshots before the pool is full.
        while snapshots.warm_pages > max(0, snapshots.budget - count):
            keys += snapshots.cool()
        return keys

    def publish(self, keys: list[bytes], pages: list[int], shared: int) -> int:
        """Move private pages into the tree, as far as there are keys. Returns the path's new length.

        Stops at a page whose key the tree has in another page, since steps may still read this one.
        """
        if not self._in_tree(pages, shared):
            return shared
        new = list(takewhile(lambda key: key not in self._page, keys[shared:]))
        for key, page in zip(new, pages[shared:], strict=False):
            self._insert(key, page)
        self._changed(new, [])
        return shared + len(new)

    def release(self, keys: list[bytes], pages: list[int], shared: int) -> None:
        """Take back all of a sequence's pages, and cache them as far as there are keys."""
        path, spare, new = pages[:shared], [], []
        for key in keys[shared:] if self._in_tree(pages, shared) else ():
            page = pages[len(path)]
            if key in self._page:
                spare.append(page)
                page = self._page[key]
                self.share([page])
            else:
                self._insert(key, page)
                new.append(key)
            path.append(page)
        spare += pages[len(path) :]
        for page in reversed(path):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._key:
                    self._idle[page] = self._warm[page] = next(self._clock)
                else:
                    spare.append(page)
        self.allocator.give_back(spare)
        self._changed(new, [])

    def flush(self) -> int:
        """Forget every prefix. Pages in use stay with their users, and are freed after them."""
        freed, keys = self.cached, list(self._page)
        self.snapshots.flush()
        self.allocator.give_back(self._idle)
        for each in (self._idle, self._warm, self._page, self._key):
            each.clear()
        self._changed([], keys)
        return freed

    def _in_tree(self, path: list[int], length: int) -> bool:
        """False if a flush has taken `path[:length]` out of it."""
        return not length or path[length - 1] in self._key

    def _insert(self, key: bytes, page: int) -> None:
        self._page[key] = page
        self._key[page] = key
        self._users[page] = 1

    def _changed(self, stored: list[bytes], removed: list[bytes]) -> None:
        for callback in self.on_change if stored or removed else ():
            callback(stored, removed)


def _snapshot_is_older(snapshots: dict[Snapshot, None], pages: OrderedDict[int, int]) -> bool:
    return not pages or next(iter(snapshots)).idle_since < next(iter(pages.values()))
