"""The two decisions about memory: who gets pages, and who gives them up."""

from collections.abc import Collection

from ..cache.footprint import Footprint
from ..cache.pages import pages_for
from ..cache.prefix import PageCache
from .sequence import Sequence, State
from .tails import Hit


def wanted_pages(sequence: Sequence, reserve_tokens: int, footprint: Footprint) -> int:
    """Pages for its tokens so far and its reserve."""
    return footprint.pages(min(sequence.known + reserve_tokens, sequence.end - 1))


def missing_pages(sequence: Sequence, tokens: int, footprint: Footprint) -> tuple[int, int]:
    """What it lacks to compute up to this many tokens: full pages, and pages of its tail."""
    blocks = pages_for(tokens, footprint.page_size)
    tail = footprint.state_pages + footprint.window_lanes * (blocks - sequence.tail_from)
    return max(0, blocks * footprint.full - len(sequence.pages)), max(0, tail - len(sequence.tail))


class Claims:
    """What the admitted sequences ask of a pool, summed once so that one more is judged without looking at each.

    How far they may grow beyond their reserves does not count. Each fits the pool alone, the others can be
    retracted, and pinned pages come loose without any more being needed.
    """

    def __init__(self, admitted: Collection[Sequence], cache: PageCache, reserve_tokens: int) -> None:
        self._admitted, self._cache, self._reserve_tokens = admitted, cache, reserve_tokens
        self._promised = 0  # pages that they want and do not hold yet
        for each in admitted:
            self.add(each)

    def add(self, sequence: Sequence) -> None:
        if sequence.resident or sequence.state is State.TRANSFER:
            wanted = wanted_pages(sequence, self._reserve_tokens, self._cache.footprint)
            self._promised += max(0, wanted - sequence.held)

    def allow(self, new: Sequence, hit: Hit) -> bool:
        """Whether `new`, which would take `hit` from the prefix cache, can join those that hold pages."""
        cache, footprint = self._cache, self._cache.footprint
        needed = wanted_pages(new, self._reserve_tokens, footprint) - len(hit.path) + cache.idle_in(hit.path)
        if hit.snapshot and not hit.snapshot.users:
            needed += len(hit.snapshot.pages)
        if self._admitted and not new.receives:
            needed += footprint.headroom(cache.total)
        return needed + self._promised <= cache.available


def rank(sequence: Sequence) -> tuple[int, int]:
    """The lowest is retracted first and resumed last: low priority, then late arrival."""
    return sequence.priority, -sequence.arrival


def choose_victim(admitted: Collection[Sequence], cache: PageCache) -> Sequence | None:
    """Whom to retract so that the next step gets its pages; None if it has them, or if retracting cannot help."""
    footprint = cache.footprint
    if cache.available >= len(admitted) * (1 + footprint.window_lanes):  # one more block for each
        return None
    resident = [each for each in admitted if each.resident]
    growing = sum(
        sum(missing_pages(each, each.planned + 1, footprint))
        for each in resident
        if each.planned < each.known < each.end
    )
    candidates = [each for each in resident if not each.pinned]
    # A lone candidate would only make room for itself. It waits: pinned pages come loose in bounded time.
    return min(candidates, key=rank) if growing > cache.available and len(candidates) > 1 else None
