"""The KV connector for host memory. Plain policy: it lists the copies, and a `Copier` or a step makes them.

A page is saved shortly before the pool evicts it, so that the two hold different pages and their sizes add up.
A save does not hold its pages: if one is evicted meanwhile, its copy is thrown away.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Protocol

from .. import metrics
from ..kvcache.connector import ExternalKV, KVConnector, PoolHit
from ..kvcache.keys import snapshot_key, snapshot_keys
from ..kvcache.radix_cache import RadixCache
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence
from .host_cache import HostCache

_AHEAD_SHARE = (
    4  # saves run ahead of eviction by a quarter of the pool or of host memory, whichever is smaller
)
_BLOCKS_AHEAD = 8  # that stretch is refilled in so many blocks


@dataclass(eq=False)
class Save:
    """A copy to host memory."""

    pairs: list[tuple[int, int]]  # (page, host page)
    keys: dict[bytes, int]  # with their host pages, in order of eviction
    done: bool = False


@dataclass(eq=False)
class Load:
    """A copy from host memory."""

    sequence: Sequence
    pairs: list[tuple[int, int]]
    prefix: ExternalKV | None  # None if a peer supplies the rest of it


class Copier(Protocol):
    """Makes copies beside the steps. Saves end in the order in which they began."""

    def save(self, save: Save) -> None:
        """Call `finish_save` afterwards."""

    def load(self, load: Load) -> None:
        """Call `finish_load` afterwards, and tell the scheduler. One that a step makes is only to be timed."""

    def step_loaded(self, load: Load) -> None: ...


@dataclass(slots=True)
class _Kept:
    """What host memory holds for one sequence."""

    swapped: list[int] = field(default_factory=list)  # private pages, since it was preempted
    swapped_tokens: int = 0
    step_load: Load | None = None
    awaited: Save | None = None  # it is admitted once this is done
    protected: list[int] = field(default_factory=list)  # its hit, which that save must not evict


class HostConnector(KVConnector):
    """One DP rank's host cache, which holds cached prefixes and the KV of preempted sequences."""

    copier: Copier

    def __init__(self, cache: RadixCache, *, swap_pages: int | None = None, in_steps: bool = True) -> None:
        """`swap_pages` bounds what preempted sequences take. With `in_steps`, a lone sequence loads as it computes."""
        self.cache, self.host = cache, HostCache()
        self.write_through: list[Callable[[list[bytes]], None]] = []  # each hears of every cached prefix
        self.saving: dict[bytes, Save] = {}
        self._spec, self._swap_pages, self._in_steps = cache.kv_spec, swap_pages, in_steps
        self._kept: dict[Sequence, _Kept] = {}
        self._latest_save = Save([], {}, done=True)
        cache.on_change.append(self._on_pool_change)

    # Finding and loading

    def run_length(self, keys: list[bytes], first: int, stop: int) -> int:
        """The block at which its pages of full attention end, if they follow those before `first`."""
        if not self._spec.full:
            return stop
        return first + len(list(takewhile(self.host.page_of.__contains__, keys[first:stop])))

    def has_anywhere(self, key: bytes) -> bool:
        return key in self.host.page_of or bool(self.cache.page_of(key))

    def has_snapshot(self, keys: list[bytes], blocks: int) -> bool:
        cached = self.host.page_of
        return snapshot_key(keys[blocks - 1]) in cached and all(
            key in cached for key in self.hybrid_keys(keys, blocks)
        )

    def hybrid_keys(self, keys: list[bytes], blocks: int) -> list[bytes]:
        count = self._spec.hybrid_pages_at(blocks * self._spec.page_size)
        return snapshot_keys(keys[blocks - 1], count) if count else []

    def lookup(self, sequence: Sequence, pool: PoolHit) -> ExternalKV | None:
        if (kept := self._kept.get(sequence)) and kept.swapped:
            return ExternalKV(kept.swapped_tokens, in_background=False)
        blocks = self.longest_prefix(sequence, pool)
        return (
            ExternalKV(blocks * self._spec.page_size, not (pool.alone and self._in_steps)) if blocks else None
        )

    def longest_prefix(self, sequence: Sequence, pool: PoolHit) -> int:
        """In blocks; 0 if it is no longer than the pool's."""
        keys, known = sequence.keys.pages, pool.num_tokens // self._spec.page_size
        if not self.host.page_of:
            return 0
        ends = range(self.run_length(keys, pool.num_pages, pool.most_blocks), known, -1)
        return next((end for end in ends if not self._spec.is_hybrid or self.has_snapshot(keys, end)), 0)

    def _keys_to_load(self, sequence: Sequence, first: int, blocks: int) -> list[bytes]:
        keys = sequence.keys.pages
        return (keys[first:blocks] if self._spec.full else []) + self.hybrid_keys(keys, blocks)

    def start_load(
        self, sequence: Sequence, external: ExternalKV, pages: list[int], step: SchedulerOutput
    ) -> None:
        if (kept := self._kept.get(sequence)) and kept.swapped:
            step.swap_in += zip(pages, kept.swapped[-len(pages) :], strict=True)
            return
        self.release(sequence)
        keys = self._keys_to_load(
            sequence, sequence.kv.num_shared, external.num_tokens // self._spec.page_size
        )
        load = Load(sequence, list(zip(pages, self.host.acquire(keys), strict=True)), external)
        if not external.in_background:
            step.swap_in += load.pairs
            self._kept[sequence] = _Kept(step_load=load)
        self.copier.load(load)

    def load_ahead(self, sequence: Sequence, most_blocks: int) -> int:
        """For a sequence that waits for a peer's pages: load those that are here. Returns the first that is not."""
        first, keys = sequence.kv.num_shared, sequence.keys.pages
        if not self._spec.full or (stop := self.run_length(keys, first, most_blocks)) == first:
            return first
        pairs = zip(sequence.kv.pages[first:stop], self.host.acquire(keys[first:stop]), strict=True)
        self.copier.load(Load(sequence, list(pairs), None))
        return stop

    def finish_load(self, load: Load) -> None:
        """The pool caches the pages of full attention now, but not the snapshot."""
        pages = [host_page for _, host_page in load.pairs]
        full = len(pages) - (self._spec.hybrid_pages_at(load.prefix.num_tokens) if load.prefix else 0)
        self.host.release(pages[:full], expendable=True)
        self.host.release(pages[full:])

    # Saving

    def save_ahead(self) -> None:
        """Call this after each step."""
        ahead = min(self.cache.total, self.host.total) // _AHEAD_SHARE
        if self.cache.cold < ahead - ahead // _BLOCKS_AHEAD or self.cache.snapshots.warm_pages:
            self.save(self.cache.cool(ahead))

    def before_eviction(self, sequence: Sequence, pool: PoolHit, num_pages: int) -> bool:
        """It waits at most once, and for a tenth of the time that computing so many pages would take."""
        kept, cache = self._kept.get(sequence), self.cache
        if not (kept and kept.awaited):
            if not self.host.total or num_pages <= max(cache.allocator.free, cache.cold - len(self.saving)):
                return True
            kept, blocks = self._kept.setdefault(sequence, _Kept()), self.longest_prefix(sequence, pool)
            kept.protected = self.host.acquire(
                self._keys_to_load(sequence, pool.num_pages, blocks) if blocks else ()
            )
            self.save(cache.cool(num_pages))
            kept.awaited = self._latest_save
        if not kept.awaited.done:
            return False
        self.host.release(kept.protected)
        kept.awaited, kept.protected = None, []
        return True

    def save(self, keys: Iterable[bytes]) -> None:
        """Copy those that only the pool has. If space is short, the later ones get it."""
        host, page_of = self.host, self.cache.page_of
        host.touch(keys := list(keys))
        wanted = {
            key: page
            for key in keys
            if key not in host.page_of and key not in self.saving and (page := page_of(key))
        }
        if not (count := min(len(wanted), host.available)):
            return
        order = list(wanted)[-count:]
        # Neighbours in the pool become neighbours in host memory, and are copied as one piece.
        targets = dict(zip(sorted(wanted[key] for key in order), host.take(count), strict=True))
        save = self._latest_save = Save(list(targets.items()), {key: targets[wanted[key]] for key in order})
        self.saving |= dict.fromkeys(order, save)
        self.copier.save(save)

    def finish_save(self, save: Save) -> None:
        save.done, good = True, {key for key in save.keys if self.saving.get(key) is save}
        for key in good:
            del self.saving[key]
        self.host.put((key if key in good else None, page) for key, page in save.keys.items())

    def on_cached(self, keys: list[bytes]) -> None:
        for callback in self.write_through:
            callback(keys)

    def _on_pool_change(self, stored: list[bytes], removed: list[bytes]) -> None:
        for key in removed if self.saving else ():
            self.saving.pop(key, None)

    # Preemption

    def on_preempt(self, sequence: Sequence, pages: list[int], step: SchedulerOutput) -> bool:
        room = self.host.available
        if self._swap_pages is not None:
            room = min(room, self._swap_pages - sum(len(each.swapped) for each in self._kept.values()))
        if not 0 < len(pages) <= room:
            return False
        kept = self._kept.setdefault(sequence, _Kept())
        kept.swapped, kept.swapped_tokens = self.host.take(len(pages)), sequence.num_computed_tokens
        step.swap_out += zip(pages, kept.swapped, strict=True)
        metrics.HOST_PAGES.inc(len(pages))
        return True

    def release(self, sequence: Sequence) -> None:
        if not (kept := self._kept.pop(sequence, None)):
            return
        self.host.release(kept.protected)
        self.host.allocator.give_back(kept.swapped)
        metrics.HOST_PAGES.dec(len(kept.swapped))
        if kept.step_load:
            self.finish_load(kept.step_load)
            self.copier.step_loaded(kept.step_load)

    def leaks(self) -> dict[str, int]:
        return {"sequences in host memory": len(self._kept)}
