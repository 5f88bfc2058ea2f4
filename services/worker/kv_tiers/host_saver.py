"""Chooses the pages of the pool to copy to host memory. Plain policy: it only lists the copies.

A page is saved shortly before the pool evicts it, so that the two hold different pages and their sizes add up.
A save does not hold its pages: if one is evicted meanwhile, its copy is thrown away.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ..kvcache.radix_cache import RadixCache
from .host_cache import HostCache

# Saves run ahead of eviction by a quarter of the pool or of host memory, whichever is smaller.
_AHEAD_SHARE = 4
_BLOCKS_AHEAD = 8  # that stretch is refilled in so many blocks


@dataclass(eq=False)
class Save:
    """A copy to host memory."""

    pairs: list[tuple[int, int]]  # (page, host page)
    keys: dict[bytes, int]  # with their host pages, in order of eviction
    done: bool = False


class Saver:
    """`start` is given each save, and `finish` must be called for them in the same order."""

    start: Callable[[Save], object]

    def __init__(self, cache: RadixCache, host: HostCache) -> None:
        self.saving: dict[bytes, Save] = {}
        self.latest = Save([], {}, done=True)
        self._cache, self._host = cache, host
        cache.on_change.append(self._on_pool_change)

    def can_evict(self, num_pages: int) -> bool:
        """Whether the pool can give so many pages without losing one that host memory is to get."""
        cache = self._cache
        return not self._host.total or num_pages <= max(cache.allocator.free, cache.cold - len(self.saving))

    def run_ahead(self) -> None:
        """Call this after each step."""
        cache = self._cache
        ahead = min(cache.total, self._host.total) // _AHEAD_SHARE
        crowded = cache.snapshots.warm_pages > cache.snapshots.budget - ahead
        if crowded or cache.cold < ahead - ahead // _BLOCKS_AHEAD:
            self.save(cache.cool(ahead))

    def save(self, keys: list[bytes]) -> None:
        """Copy those that only the pool has. If space is short, the later ones get it."""
        host = self._host
        host.touch(keys)
        missing = (key for key in keys if key not in host.page_of and key not in self.saving)
        wanted = {key: page for key in missing if (page := self._cache.page_of(key))}
        if not (count := min(len(wanted), host.available)):
            return
        order = list(wanted)[-count:]
        # Neighbours in the pool become neighbours in host memory, and are copied as one piece.
        targets = dict(zip(sorted(wanted[key] for key in order), host.take(count), strict=True))
        save = self.latest = Save(list(targets.items()), {key: targets[wanted[key]] for key in order})
        self.saving |= dict.fromkeys(order, save)
        self.start(save)

    def finish(self, save: Save) -> None:
        save.done, good = True, {key for key in save.keys if self.saving.get(key) is save}
        for key in good:
            del self.saving[key]
        self._host.put((key if key in good else None, page) for key, page in save.keys.items())

    def _on_pool_change(self, stored: list[bytes], removed: list[bytes]) -> None:
        for key in removed if self.saving else ():
            self.saving.pop(key, None)
