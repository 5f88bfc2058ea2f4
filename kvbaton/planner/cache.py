"""The prefixes that simulated workers keep, in blocks of INDEX_TOKENS, and the KV store's index of them."""

from bisect import bisect_left
from collections import OrderedDict
from itertools import islice

from kvbaton.cluster.prefix_hash import INDEX_TOKENS
from kvbaton.kvstore.index import HOLDERS
from kvbaton.scheduler.routing.prefixes import IndexAnswer, Reach


class Index:
    """It hears of every change at once."""

    def __init__(self) -> None:
        self.caches: dict[str, Cache] = {}
        self.holders: dict[int, dict[str, None]] = {}

    def lookup(self, keys: list[int], now: float) -> IndexAnswer:
        found: dict[str, Reach] = {}
        known = bisect_left(keys, True, key=lambda key: key not in self.holders)
        for depth in range(known, 0, -1):
            for name in islice(reversed(self.holders.get(keys[depth - 1], {})), HOLDERS + 1):
                if name not in found:
                    if len(found) == HOLDERS:
                        return IndexAnswer(now, found, depth * INDEX_TOKENS, self.caches)
                    found[name] = self.caches[name].reach(keys[:depth])
        return IndexAnswer(now, found, 0, self.caches)


class Cache:
    """One worker's pool, and its host memory, which takes what the pool evicts. Both drop the least recently used."""

    def __init__(self, name: str, host_tokens: int, index: Index) -> None:
        self._name, self._host_blocks, self._holders = name, host_tokens // INDEX_TOKENS, index.holders
        self._users: dict[int, int] = {}  # the blocks that requests hold
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._host: OrderedDict[int, None] = OrderedDict()
        index.caches[name] = self

    @property
    def held_tokens(self) -> int:
        return len(self._users) * INDEX_TOKENS

    def reach(self, keys: list[int]) -> Reach:
        """A prefix outlives what follows it, so a binary search finds its end."""
        pool = bisect_left(keys, True, key=lambda key: key not in self._users and key not in self._idle)
        host = bisect_left(keys, True, pool, key=lambda key: key not in self._host)
        return Reach(pool * INDEX_TOKENS, host * INDEX_TOKENS, host * INDEX_TOKENS)

    def in_use(self, keys: list[int]) -> int:
        """The leading tokens that other requests hold already."""
        return bisect_left(keys, True, key=lambda key: key not in self._users) * INDEX_TOKENS

    def hold(self, keys: list[int]) -> None:
        for key in keys:
            self._users[key] = self._users.get(key, 0) + 1
            self._idle.pop(key, None)
            self._host.pop(key, None)
            self._holders.setdefault(key, {})[self._name] = None

    def release(self, keys: list[int]) -> None:
        for key in reversed(keys):
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                self._idle[key] = None

    def trim(self, free_tokens: int) -> None:
        """Evict until what no request holds fits in so many tokens."""
        for _ in range(len(self._idle) - max(0, free_tokens) // INDEX_TOKENS):
            self._host[self._idle.popitem(last=False)[0]] = None
        for _ in range(len(self._host) - self._host_blocks):
            holders = self._holders[key := self._host.popitem(last=False)[0]]
            del holders[self._name]
            if not holders:
                del self._holders[key]
