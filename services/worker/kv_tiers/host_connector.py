"""The KV connector for host memory. Plain policy: it lists the copies, and a `Loader` or a step makes them."""

from collections.abc import Callable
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
from .host_saver import Save, Saver


@dataclass(eq=False)
class Load:
    """A copy from host memory."""

    sequence: Sequence
    pairs: list[tuple[int, int]]  # (page, host page)
    first_key: bytes
    num_tokens: int  # of the prefix that it completes
    in_step: bool = False
    partial: bool = False  # it has only pages of full attention, and a peer supplies the rest


class Loader(Protocol):
    """Makes loads beside the steps, and times all of them."""

    def load(self, load: Load) -> None:
        """Unless a step makes it, call `end_load` afterwards, and tell the scheduler."""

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

    loader: Loader

    def __init__(self, cache: RadixCache, *, swap_pages: int | None = None, in_steps: bool = True) -> None:
        """`swap_pages` bounds what preempted sequences take. With `in_steps`, a lone sequence loads as it computes."""
        self.cache, self.host = cache, HostCache()
        self.saver = Saver(cache, self.host)
        self.write_through: list[Callable[[list[bytes]], None]] = []  # each hears of every cached prefix
        self._spec, self._swap_pages, self._in_steps = cache.kv_spec, swap_pages, in_steps
        self._kept: dict[Sequence, _Kept] = {}
        self._loads: set[Load] = set()

    # What it has

    def run_length(self, keys: list[bytes], first: int, stop: int) -> int:
        """The block at which its pages of full attention end, if they follow those before `first`."""
        if not self._spec.full:
            return stop
        return first + len(list(takewhile(self.host.page_of.__contains__, keys[first:stop])))

    def has_anywhere(self, key: bytes) -> bool:
        return key in self.host.page_of or bool(self.cache.page_of(key))

    def has_snapshot(self, keys: list[bytes], blocks: int) -> bool:
        has = self.host.page_of.__contains__
        return has(snapshot_key(keys[blocks - 1])) and all(map(has, self.hybrid_keys(keys, blocks)))

    def hybrid_keys(self, keys: list[bytes], blocks: int) -> list[bytes]:
        count = self._spec.hybrid_pages_at(blocks * self._spec.page_size)
        return snapshot_keys(keys[blocks - 1], count) if count else []

    def longest_prefix(self, sequence: Sequence, pool: PoolHit) -> int:
        """In blocks; 0 if it is no longer than the pool's."""
        keys, known = sequence.keys.pages, pool.num_tokens // self._spec.page_size
        if not self.host.page_of:
            return 0
        ends = range(self.run_length(keys, pool.num_pages, pool.most_blocks), known, -1)
        return next((end for end in ends if not self._spec.is_hybrid or self.has_snapshot(keys, end)), 0)

    def _keys_between(self, sequence: Sequence, first: int, blocks: int) -> list[bytes]:
        keys = sequence.keys.pages
        return (keys[first:blocks] if self._spec.full else []) + self.hybrid_keys(keys, blocks)

    # Admission

    def lookup(self, sequence: Sequence, pool: PoolHit) -> ExternalKV | None:
        if (kept := self._kept.get(sequence)) and kept.swapped:
            return ExternalKV(kept.swapped_tokens, in_background=False)
        if not (blocks := self.longest_prefix(sequence, pool)):
            return None
        return ExternalKV(blocks * self._spec.page_size, in_background=not (pool.alone and self._in_steps))

    def prepare_admission(self, sequence: Sequence, pool: PoolHit, num_pages: int) -> bool:
        """It waits for another's load of its next page, which it can then share, and at most once for a save."""
        if pool.num_pages < pool.most_blocks:
            wanted = sequence.keys.pages[pool.num_pages]
            if any(load.first_key == wanted for load in self._loads):
                return False
        kept = self._kept.get(sequence)
        if not (kept and kept.awaited):
            if self.saver.can_evict(num_pages):
                return True
            kept = self._kept.setdefault(sequence, _Kept())
            if blocks := self.longest_prefix(sequence, pool):
                kept.protected = self.host.acquire(self._keys_between(sequence, pool.num_pages, blocks))
            self.saver.save(self.cache.cool(num_pages))
            kept.awaited = self.saver.latest
        if not kept.awaited.done:
            return False
        self.host.release(kept.protected)
        kept.awaited, kept.protected = None, []
        return True

    def start_load(
        self, sequence: Sequence, external: ExternalKV, pages: list[int], step: SchedulerOutput
    ) -> None:
        if (kept := self._kept.get(sequence)) and kept.swapped:
            step.swap_in += zip(pages, kept.swapped[-len(pages) :], strict=True)
            return
        keys = self._keys_between(
            sequence, sequence.kv.num_shared, external.num_tokens // self._spec.page_size
        )
        load = self._begin(sequence, pages, keys, external.num_tokens, in_step=not external.in_background)
        if load.in_step:
            step.swap_in += load.pairs
            self._kept[sequence] = _Kept(step_load=load)

    def load_ahead(self, sequence: Sequence, most_blocks: int) -> int:
        """For a sequence that waits for a peer's pages: load those that are here. Returns the first that is not."""
        first, keys = sequence.kv.num_shared, sequence.keys.pages
        if not self._spec.full or (stop := self.run_length(keys, first, most_blocks)) == first:
            return first
        pages = sequence.kv.pages[first:stop]
        self._begin(sequence, pages, keys[first:stop], stop * self._spec.page_size, partial=True)
        return stop

    def _begin(
        self,
        sequence: Sequence,
        pages: list[int],
        keys: list[bytes],
        num_tokens: int,
        *,
        in_step: bool = False,
        partial: bool = False,
    ) -> Load:
        pairs = list(zip(pages, self.host.acquire(keys), strict=True))
        load = Load(sequence, pairs, keys[0], num_tokens, in_step, partial)
        self._loads.add(load)
        self.loader.load(load)
        return load

    def end_load(self, load: Load) -> None:
        """The pool caches the pages of full attention now, but not the snapshot."""
        self._loads.remove(load)
        pages = [host_page for _, host_page in load.pairs]
        full = len(pages) - (0 if load.partial else self._spec.hybrid_pages_at(load.num_tokens))
        self.host.release(pages[:full], expendable=True)
        self.host.release(pages[full:])

    # When a sequence leaves the pool

    def on_cached(self, keys: list[bytes]) -> None:
        for callback in self.write_through:
            callback(keys)

    def on_preempt(self, sequence: Sequence, pages: list[int], step: SchedulerOutput) -> bool:
        kept = self._kept.get(sequence)
        if kept and kept.step_load:  # that step has run, and given it a late mask
            self.release(sequence)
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
            self.end_load(kept.step_load)
            self.loader.step_loaded(kept.step_load)

    def leaks(self) -> dict[str, int]:
        return {"sequences in host memory": len(self._kept), "loads": len(self._loads)}
