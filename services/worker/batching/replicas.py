"""Places a sequence on one of a worker's data-parallel replicas.

The scheduler has to guess what a worker has cached. Here the caches themselves can be asked.
"""

from kvbaton.blocks import REQUEST_COST, UNCACHED_COST

from .admission import wanted_pages
from .planner import Planner
from .sequence import Sequence
from .tails import find_hit


def choose_replica(sequence: Sequence, planners: list[Planner], placed: list[Sequence]) -> int:
    """`placed` are the worker's other sequences. Some of them have not reached their planner yet."""

    def cost(replica: int) -> tuple[bool, int]:
        cache, limits = planners[replica].cache, planners[replica].limits
        others = [each for each in placed if each.replica == replica]
        pages = sum(
            wanted_pages(each, limits.reserve_tokens, cache.footprint) for each in (*others, sequence)
        )
        queued = sum(len(each.tokens) - each.computed for each in others if not each.receives)
        uncached = len(sequence.tokens) - find_hit(sequence, cache).tokens
        full = len(others) >= limits.max_running or pages > cache.total - planners[replica].quarantined
        return full, UNCACHED_COST * uncached + queued + REQUEST_COST * len(others)

    return min(range(len(planners)), key=cost)
