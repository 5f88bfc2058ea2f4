"""The two decisions about memory: who gets pages, and who gives them up."""

from collections.abc import Collection
from enum import Enum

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
    """What the admitted sequences ask of a pool, summed once so that one more is judged without looking at each."""

    def __init__(self, admitted: Collection[Sequence], cache: PageCache, reserve_tokens: int) -> None:
        self._admitted, self._cache, self._reserve_tokens = admitted, cache, reserve_tokens
        self._promised = 0  # pages that they want and do not hold yet
        self._longest = 0  # the furthest end of those that can be retracted
        self._pinned: list[int] = []  # the full pages of the others, some of them shared
        self._pinned_tails = 0
        for each in admitted:
            self.add(each)

    def add(self, sequence: Sequence) -> None:
        footprint = self._cache.footprint
        if sequence.pinned:
            self._pinned += sequence.pages
            self._pinned_tails += footprint.least_tail(sequence.known)
        elif sequence.resident:
            self._longest = max(self._longest, sequence.end)
        if sequence.resident or sequence.state is State.TRANSFER:
            self._promised += max(0, wanted_pages(sequence, self._reserve_tokens, footprint) - sequence.held)

    def allow(self, new: Sequence, hit: Hit, quarantined: int) -> bool:
        """Whether `new`, which would take `hit` from the prefix cache, can join those that hold pages."""
        cache, footprint = self._cache, self._cache.footprint
        needed = wanted_pages(new, self._reserve_tokens, footprint) - len(hit.path) + cache.idle_in(hit.path)
        if hit.snapshot and not hit.snapshot.users:
            needed += len(hit.snapshot.pages)
        if self._admitted and not new.receives:
            needed += footprint.headroom(cache.total)
        if needed + self._promised > cache.available:
            return False

        # Each that runs must be able to finish with all the others retracted. Only pinned pages are in its way.
        room, longest, pins = cache.total - quarantined - self._pinned_tails, self._longest, []
        if new.receives or new.lent:
            pins = hit.path
            room -= footprint.pages(len(new.tokens)) - len(pins)
        else:
            longest = max(longest, new.end)
        if not longest:
            return True
        room -= footprint.pages(longest - 1)
        return len(self._pinned) + len(pins) <= room or len({*self._pinned, *pins}) <= room


class Obstacle(Enum):
    """What can hold a sequence up for an unbounded time, so that it should not wait here."""

    QUARANTINE = "has too many pages in quarantine"
    LONG_NEIGHBOUR = "runs a sequence that may need the whole pool"


def find_obstacle(
    sequence: Sequence, admitted: Collection[Sequence], cache: PageCache, quarantined: int
) -> Obstacle | None:
    pages = cache.footprint.pages
    # One that runs goes on for as long as it can.
    tokens = min(sequence.known, sequence.end - 1) if sequence.resident else sequence.end - 1
    if pages(tokens) > cache.total - quarantined:
        return Obstacle.QUARANTINE
    if sequence.receives and sequence.state is State.PREALLOC:
        longest = max((each.end for each in admitted if each.resident and not each.pinned), default=1)
        if pages(longest - 1) + pages(len(sequence.tokens)) > cache.total:
            return Obstacle.LONG_NEIGHBOUR
    return None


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
