"""The seam between the KV cache manager and whatever holds KV outside the pool."""

from typing import NamedTuple

from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence


class PoolHit(NamedTuple):
    """What the pool has of a sequence."""

    num_pages: int = 0  # of full attention
    num_tokens: int = 0  # that need no computing; for a hybrid model, up to a snapshot
    most_blocks: int = 0  # the longest prefix that it may take from a cache
    alone: bool = False  # no other sequence is admitted, so a load within a step delays nobody


class ExternalKV(NamedTuple):
    """What a connector can supply: a prefix's pages, with the window and state pages at its end."""

    num_tokens: int
    # True: the sequence waits in TRANSFER, and cannot be preempted, until the scheduler hears that the load is over.
    # False: the pages are copied by the next step, in which the sequence may already run.
    in_background: bool


class KVConnector:
    """Loads KV into a sequence's pages, and may save it from them. No method may block.

    A list of pages has those of full attention first, and then the state and window pages.
    """

    def lookup(self, sequence: Sequence, pool: PoolHit) -> ExternalKV | None:
        """It may be asked many times before a sequence is admitted. The first connector to answer is used."""
        raise NotImplementedError

    def prepare_admission(self, sequence: Sequence, pool: PoolHit, num_pages: int) -> bool:
        """Admitting the sequence will take this many free or idle pages. False holds it back until a copy ends."""
        return True

    def start_load(
        self, sequence: Sequence, external: ExternalKV, pages: list[int], step: SchedulerOutput
    ) -> None:
        """The sequence is admitted. `pages` are those of the looked-up prefix that the radix cache lacked."""

    def on_preempt(self, sequence: Sequence, pages: list[int], step: SchedulerOutput) -> bool:
        """The sequence is about to lose its pages, of which `pages` are worth saving.

        Returns whether it has added copies to `step`. If so, the pages are kept until that step ends.
        """
        return False

    def on_cached(self, keys: list[bytes]) -> None:
        """A sequence has left this prefix in the radix cache."""

    def release(self, sequence: Sequence) -> None:
        """The sequence has been loaded or removed, so drop whatever is kept for it."""

    def leaks(self) -> dict[str, int]:
        """Counts of what it still keeps for sequences, by name. It is asked when there is no sequence."""
        return {}
