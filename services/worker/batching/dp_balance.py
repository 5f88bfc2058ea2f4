"""Places a sequence on one of a worker's data-parallel replicas.

The scheduler has to guess what a worker has cached. Here the caches themselves can be asked.
"""

from kvbaton.cluster.prefix_hash import REQUEST_COST, UNCACHED_COST

from ..kvcache.hybrid import find_hit
from ..protocol.sequence import Sequence
from .admission import wanted_pages
from .scheduler import Scheduler


def choose_replica(sequence: Sequence, schedulers: list[Scheduler], placed: list[Sequence]) -> int:
    """`placed` are the worker's other sequences. Some of them have not reached their planner yet."""

    def cost(replica: int) -> tuple[bool, int]:
        cache, limits = schedulers[replica].cache, schedulers[replica].limits
        others = [each for each in placed if each.replica == replica]
        pages = sum(wanted_pages(each, limits.reserve_tokens, cache.kv_spec) for each in (*others, sequence))
        queued = sum(len(each.tokens) - each.computed for each in others if not each.receives)
        uncached = len(sequence.tokens) - find_hit(sequence, cache).tokens
        full = len(others) >= limits.max_running or pages > cache.total - schedulers[replica].quarantined
        return full, UNCACHED_COST * uncached + queued + REQUEST_COST * len(others)

    return min(range(len(schedulers)), key=cost)
