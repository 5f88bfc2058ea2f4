"""The two decisions about memory: who gets pages, and who gives them up."""

from collections.abc import Collection

from ..kvcache.allocator import pages_for
from ..kvcache.hybrid import Hit
from ..kvcache.radix_cache import RadixCache
from ..kvcache.spec import KVCacheSpec
from ..protocol.sequence import Sequence, SequenceState


def wanted_pages(sequence: Sequence, reserve_tokens: int, kv_spec: KVCacheSpec) -> int:
    """Pages for its tokens so far and its reserve."""
    return kv_spec.pages(min(sequence.known + reserve_tokens, sequence.end - 1))


def missing_pages(sequence: Sequence, tokens: int, kv_spec: KVCacheSpec) -> tuple[int, int]:
    """What it lacks to compute up to this many tokens: full pages, and pages of its tail."""
    blocks = pages_for(tokens, kv_spec.page_size)
    tail = kv_spec.state_pages + kv_spec.window_groups * (blocks - sequence.tail_from)
    return max(0, blocks * kv_spec.full - len(sequence.pages)), max(0, tail - len(sequence.tail))


class Claims:
    """What the admitted sequences ask of a pool, summed once so that one more is judged without looking at each.

    How far they may grow beyond their reserves does not count. Each fits the pool alone, the others can be
    retracted, and pinned pages come loose without any more being needed.
    """

    def __init__(self, admitted: Collection[Sequence], cache: RadixCache, reserve_tokens: int) -> None:
        self._admitted, self._cache, self._reserve_tokens = admitted, cache, reserve_tokens
        self._promised = 0  # pages that they want and do not hold yet
        for each in admitted:
            self.add(each)

    def add(self, sequence: Sequence) -> None:
        if sequence.resident or sequence.state is SequenceState.TRANSFER:
            wanted = wanted_pages(sequence, self._reserve_tokens, self._cache.kv_spec)
            self._promised += max(0, wanted - sequence.held)

    def allow(self, new: Sequence, hit: Hit) -> bool:
        """Whether `new`, which would take `hit` from the prefix cache, can join those that hold pages."""
        cache, kv_spec = self._cache, self._cache.kv_spec
        needed = wanted_pages(new, self._reserve_tokens, kv_spec) - len(hit.path) + cache.idle_in(hit.path)
        if hit.snapshot and not hit.snapshot.users:
            needed += len(hit.snapshot.pages)
        if self._admitted and not new.receives:
            needed += kv_spec.headroom(cache.total)
        return needed + self._promised <= cache.available


def rank(sequence: Sequence) -> tuple[int, int]:
    """The lowest is retracted first and resumed last: low priority, then late arrival."""
    return sequence.priority, -sequence.arrival


def choose_victim(admitted: Collection[Sequence], cache: RadixCache) -> Sequence | None:
    """Whom to retract so that the next step gets its pages; None if it has them, or if retracting cannot help."""
    kv_spec = cache.kv_spec
    if cache.available >= len(admitted) * (1 + kv_spec.window_groups):  # one more block for each
        return None
    resident = [each for each in admitted if each.resident]
    growing = sum(
        sum(missing_pages(each, each.planned + 1, kv_spec))
        for each in resident
        if each.planned < each.known < each.end
    )
    candidates = [each for each in resident if not each.pinned]
    # A lone candidate would only make room for itself. It waits: pinned pages come loose in bounded time.
    return min(candidates, key=rank) if growing > cache.available and len(candidates) > 1 else None
