"""The arithmetic of admission: how many pages a sequence counts for, and whether one more sequence fits."""

from collections.abc import Collection
from typing import NamedTuple

from ..protocol.sequence import Sequence, SequenceState
from .connector import ExternalKV, KVConnector
from .radix_cache import RadixCache
from .snapshots import Snapshot


class CacheHit(NamedTuple):
    """What a sequence need not compute, and where that comes from."""

    pages: list[int]  # to share, from the radix cache
    num_tokens: int  # that the pool has; a connector may have more
    snapshot: Snapshot | None = None  # to copy the window and state pages from
    connector: KVConnector | None = None
    external: ExternalKV | None = None  # what that connector has

    @property
    def reach(self) -> int:
        """The tokens that need no computing, with the connector's."""
        return self.external.num_tokens if self.external else self.num_tokens

    @property
    def in_background(self) -> bool:
        return self.external is not None and self.external.in_background


class Reservations:
    """Counts the pages that admitted sequences will soon need: for their tokens and `reserve_tokens` more.

    Growth beyond that is not counted, and cannot deadlock: each sequence fits the pool alone, the others can be
    preempted, and a handoff frees its pages without needing more.
    """

    def __init__(self, cache: RadixCache, admitted: Collection[Sequence], reserve_tokens: int) -> None:
        self.reserve_tokens = reserve_tokens
        self.quarantined = 0  # pages of no sequence, which an abandoned load may still write to
        self._cache, self._spec, self._admitted = cache, cache.kv_spec, admitted
        # Reserved pages that are not allocated yet. The sum is kept for a step, so a burst takes linear time.
        self._promised: int | None = None

    @property
    def capacity(self) -> int:
        """The pages that sequences can have."""
        return self._cache.total - self.quarantined

    def pages_for(self, sequence: Sequence) -> int:
        return self._spec.pages(min(sequence.num_tokens + self.reserve_tokens, sequence.end - 1))

    def unallocated(self, sequence: Sequence) -> int:
        return max(0, self.pages_for(sequence) - sequence.num_pages)

    def taken_by(self, new: Sequence, hit: CacheHit) -> int:
        """By how much a sequence will lower the available pages."""
        snapshot = len(hit.snapshot.pages) if hit.snapshot and not hit.snapshot.users else 0
        return self.pages_for(new) - len(hit.pages) + self._cache.idle_in(hit.pages) + snapshot

    def fits(self, new: Sequence, hit: CacheHit) -> bool:
        cache = self._cache
        needed = self.taken_by(new, hit)
        if self._admitted and not new.transfer.receiving:
            needed += self._spec.headroom(cache.total)
        # A kept sum still counts sequences that have left since, so only a fresh one may refuse.
        if self._promised is None or needed + self._promised > cache.available:
            active = (
                each for each in self._admitted if each.resident or each.state is SequenceState.TRANSFER
            )
            self._promised = sum(map(self.unallocated, active))
        return needed + self._promised <= cache.available

    def add(self, sequence: Sequence) -> None:
        if self._promised is not None:
            self._promised += self.unallocated(sequence)

    def invalidate(self) -> None:
        """Call this when an admitted sequence may have come to need more."""
        self._promised = None

    def blocked_by_quarantine(self, sequence: Sequence) -> bool:
        """Whether it cannot continue until an abandoned load ends, which may be never."""
        if sequence.resident:  # it needs no reserve
            return self._spec.pages(min(sequence.num_tokens, sequence.end - 1)) > self.capacity
        return self.pages_for(sequence) > self.capacity

    def fits_beside_any(self, sequence: Sequence, longest: int) -> bool:
        """Whether the pool can hold it beside one sequence of `longest` tokens and that one's snapshot."""
        spec = self._spec
        other = spec.pages(longest) + spec.hybrid_pages_to_reach(longest)
        return spec.pages(sequence.end) + other + spec.headroom(self._cache.total) <= self.capacity
