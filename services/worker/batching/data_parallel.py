"""Places a sequence on one of a worker's DP ranks.

The scheduler service can only estimate what a worker has cached. Here the caches themselves can be asked.
"""

from kvbaton.cluster.prefix_hash import REQUEST_COST, UNCACHED_COST

from ..protocol.sequence import Sequence
from .scheduler import Scheduler


def choose_dp_rank(sequence: Sequence, schedulers: list[Scheduler], placed: list[Sequence]) -> int:
    """`placed` are the worker's other sequences. Some of them have not reached their scheduler yet."""

    def cost(dp_rank: int) -> tuple[bool, int]:
        kv, others = schedulers[dp_rank].kv, [each for each in placed if each.dp_rank == dp_rank]
        pages = sum(map(kv.reservations.pages_for, (*others, sequence)))
        queued = sum(
            len(each.tokens) - each.num_computed_tokens for each in others if not each.transfer.receiving
        )
        hit = kv.find_hit(sequence)
        uncached = len(sequence.tokens) - (hit.num_tokens if sequence.transfer.receiving else hit.reach)
        full = len(others) >= kv.num_slots or pages > kv.reservations.capacity
        return full, UNCACHED_COST * uncached + queued + REQUEST_COST * len(others)

    return min(range(len(schedulers)), key=cost)
