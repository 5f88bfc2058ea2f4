"""The prefix cache: a radix tree whose edges are full pages of tokens."""

from collections import OrderedDict
from collections.abc import Iterator
from hashlib import sha256
from itertools import count
from struct import Struct
from types import MappingProxyType

from ..protocol.sequence import MultimodalHashes
from .allocator import PageAllocator
from .snapshots import Snapshots
from .spec import KVCacheSpec

# A page's parent (another page, or at a root the cache salt), and its tokens. Lookups compare
# the tokens themselves, so no hash collision can return another prompt's KV.
Edge = tuple[int | str, bytes]
NO_MM_HASHES: MultimodalHashes = MappingProxyType({})


class RadixCache:
    """Hands out pages, and keeps the full ones that come back until their space is needed.

    A sequence's pages are a path from a root of the tree, which it shares and counts as a user of,
    followed by private pages. Paths are released from the leaf up, so the least recently used idle
    page is always a leaf. Snapshots of hybrid pages are kept and evicted beside the tree.
    """

    def __init__(self, pages: int, kv_spec: KVCacheSpec, *, keep: bool = True, lookahead: int = 0) -> None:
        """With a `lookahead` of 1, a page also depends on the token after it, as a draft model's KV does."""
        self.total = pages
        self.kv_spec = kv_spec
        self.page_size = kv_spec.page_size
        self.allocator = PageAllocator(pages)
        self._clock = count()
        self.snapshots = Snapshots(self.allocator, pages // 2 if kv_spec.full else pages, self._clock)
        self._keep, self.lookahead = keep, lookahead
        self._pack = Struct(f"{self.page_size + lookahead}i").pack
        self._child: dict[Edge, int] = {}
        self._edge: dict[int, Edge] = {}
        self._users: dict[int, int] = {}
        # Pages in the tree that have no user, with the time since when; the oldest first.
        self._idle: OrderedDict[int, int] = OrderedDict()

    @property
    def cached(self) -> int:
        return len(self._idle) + self.snapshots.idle_pages

    @property
    def available(self) -> int:
        return self.allocator.free + self.cached

    def match(self, salt: str, tokens: list[int], mm_hashes: MultimodalHashes = NO_MM_HASHES) -> list[int]:
        """The longest cached path. It leaves the last token out, which must be computed to get logits."""
        path: list[int] = []
        for key in self._keys(tokens, mm_hashes, 0, len(tokens) - 1):
            page = self._child.get((path[-1] if path else salt, key))
            if page is None:
                break
            path.append(page)
        return path

    def extend_block_hashes(
        self, hashes: list[bytes], salt: str, tokens: list[int], mm_hashes: MultimodalHashes
    ) -> None:
        """Extend `hashes` to one for each full block before the last token. Each also covers all earlier blocks."""
        for key in self._blocks(tokens, mm_hashes, len(hashes), len(tokens) - 1):
            hashes.append(sha256((hashes[-1] if hashes else sha256(salt.encode()).digest()) + key).digest())

    def idle_in(self, path: list[int]) -> int:
        """By how much sharing this path would lower `available`."""
        return sum(page in self._idle for page in path)

    def share(self, path: list[int]) -> None:
        for page in path:
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1

    def allocate(self, count: int) -> list[int]:
        """Private pages, at most `available` of them."""
        evicted: list[int] = []
        while self.allocator.free + len(evicted) < count:
            snapshot = next(iter(self.snapshots.idle), None)
            if snapshot and snapshot.idle_since < next(iter(self._idle.values()), snapshot.idle_since + 1):
                self.snapshots.evict()
            else:
                evicted.append(self._idle.popitem(last=False)[0])
                del self._child[self._edge.pop(evicted[-1])]
        self.allocator.give_back(evicted)
        return self.allocator.take(count)

    def publish(
        self,
        salt: str,
        tokens: list[int],
        valid: int,
        pages: list[int],
        shared: int,
        mm_hashes: MultimodalHashes = NO_MM_HASHES,
    ) -> int:
        """Move the private pages that `valid` tokens fill into the tree. Returns the path's new length.

        Stops at a page whose tokens the tree has in another page, since steps may still read this one.
        """
        for key in self._keys(tokens, mm_hashes, shared, valid):
            edge = self._next_edge(salt, pages, shared, key)
            if edge is None or edge in self._child:
                break
            self._insert(edge, pages[shared])
            shared += 1
        return shared

    def release(
        self,
        salt: str,
        tokens: list[int],
        valid: int,
        pages: list[int],
        shared: int,
        mm_hashes: MultimodalHashes = NO_MM_HASHES,
    ) -> None:
        """Take back all of a sequence's pages, and cache those that `valid` tokens fill."""
        path, spare = pages[:shared], []
        for key in self._keys(tokens, mm_hashes, shared, valid):
            edge = self._next_edge(salt, path, len(path), key)
            if edge is None:
                break
            page = pages[len(path)]
            if edge in self._child:
                spare.append(page)
                page = self._child[edge]
                self.share([page])
            else:
                self._insert(edge, page)
            path.append(page)
        spare += pages[len(path) :]
        for page in reversed(path):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._edge:
                    self._idle[page] = next(self._clock)
                else:
                    spare.append(page)
        self.allocator.give_back(spare)

    def flush(self) -> int:
        """Forget every prefix. Pages in use stay with their users, and are freed after them."""
        freed = self.cached
        self.snapshots.flush()
        self.allocator.give_back(self._idle)
        self._idle.clear()
        self._child.clear()
        self._edge.clear()
        return freed

    def _keys(
        self, tokens: list[int], mm_hashes: MultimodalHashes, first_page: int, valid: int
    ) -> Iterator[bytes]:
        return self._blocks(tokens, mm_hashes, first_page, valid if self.kv_spec.full else 0)

    def _blocks(
        self, tokens: list[int], mm_hashes: MultimodalHashes, first_page: int, valid: int
    ) -> Iterator[bytes]:
        size, valid = self.page_size, min(valid, len(tokens) - self.lookahead)
        for start in range(first_page * size, valid - size + 1 if self._keep else 0, size):
            key = self._pack(*tokens[start : start + size + self.lookahead])
            yield key + mm_hashes.get(start // size, b"")

    def _next_edge(self, salt: str, path: list[int], length: int, key: bytes) -> Edge | None:
        """The edge below `path[:length]`; None if a flush has taken that path out of the tree."""
        if not length:
            return salt, key
        return (path[length - 1], key) if path[length - 1] in self._edge else None

    def _insert(self, edge: Edge, page: int) -> None:
        self._child[edge] = page
        self._edge[page] = edge
        self._users[page] = 1
