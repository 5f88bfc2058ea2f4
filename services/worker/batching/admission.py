"""The two decisions about memory: who gets pages, and who gives them up."""

from collections.abc import Collection
from enum import Enum

from ..cache.pages import pages_for
from ..cache.prefix import PageCache
from .sequence import Sequence, State


def wanted_pages(sequence: Sequence, reserve_tokens: int, page_size: int) -> int:
    """Pages for its tokens so far and its reserve."""
    return pages_for(min(sequence.known + reserve_tokens, sequence.end - 1), page_size)


def may_admit(
    new: Sequence,
    path: list[int],
    admitted: Collection[Sequence],
    cache: PageCache,
    reserve_tokens: int,
    quarantined: int,
) -> bool:
    """Whether `new`, which would share `path` from the prefix cache, can join those that hold pages."""
    size = cache.page_size
    live = [each for each in admitted if each.resident or each.state is State.TRANSFER]
    promised = sum(max(0, wanted_pages(each, reserve_tokens, size) - len(each.pages)) for each in live)
    needed = wanted_pages(new, reserve_tokens, size) - len(path) + cache.idle_in(path)
    if needed + promised > cache.available:
        return False

    # Each sequence that runs must be able to finish with all the others retracted. Only pinned pages are in its way.
    ends = [each.end for each in live if not each.pinned]
    pinned = [each.pages for each in admitted if each.pinned]
    private = 0
    if new.receives or new.lent:
        pinned.append(path)
        private = pages_for(len(new.tokens), size) - len(path)
    else:
        ends.append(new.end)
    if not ends:
        return True
    room = cache.total - quarantined - private - pages_for(max(ends) - 1, size)
    return sum(map(len, pinned)) <= room or len(set().union(*pinned)) <= room


class Obstacle(Enum):
    """What can hold a sequence up for an unbounded time, so that it should not wait here."""

    QUARANTINE = "has too many pages in quarantine"
    LONG_NEIGHBOUR = "runs a sequence that may need the whole pool"


def find_obstacle(
    sequence: Sequence, admitted: Collection[Sequence], cache: PageCache, quarantined: int
) -> Obstacle | None:
    size = cache.page_size
    # One that runs goes on for as long as it can.
    tokens = min(sequence.known, sequence.end - 1) if sequence.resident else sequence.end - 1
    if pages_for(tokens, size) > cache.total - quarantined:
        return Obstacle.QUARANTINE
    if sequence.receives and sequence.state is State.PREALLOC:
        longest = max((each.end for each in admitted if each.resident and not each.pinned), default=1)
        if pages_for(longest - 1, size) + pages_for(len(sequence.tokens), size) > cache.total:
            return Obstacle.LONG_NEIGHBOUR
    return None


def rank(sequence: Sequence) -> tuple[int, int]:
    """The lowest is retracted first and resumed last: low priority, then late arrival."""
    return sequence.priority, -sequence.arrival


def choose_victim(admitted: Collection[Sequence], cache: PageCache) -> Sequence | None:
    """Whom to retract so that the next step gets its pages; None if it has them, or if retracting cannot help."""
    if cache.available >= len(admitted):  # a step needs at most one new page for each sequence
        return None
    resident = [each for each in admitted if each.resident]
    growing = sum(each.end > each.known > len(each.pages) * cache.page_size for each in resident)
    candidates = [each for each in resident if not each.pinned]
    # A lone candidate would only make room for itself. It waits: pinned pages come loose in bounded time.
    return min(candidates, key=rank) if growing > cache.available and len(candidates) > 1 else None
