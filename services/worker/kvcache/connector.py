"""The seam between the KV cache manager and whatever holds KV outside the pool."""

from typing import NamedTuple, Protocol

from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence


class ExternalKV(NamedTuple):
    """What a connector can supply: a prefix's pages, with the window and state pages at its end."""

    num_tokens: int
    # True: the sequence waits in TRANSFER, and cannot be preempted, until `Scheduler.finish_load` is called.
    # False: the pages are copied at the start of the next step, in which the sequence may already run.
    in_background: bool


class KVConnector(Protocol):
    """Loads KV into a sequence's pages, and may save it from them. No method may block.

    A list of pages has those of full attention first, and then the window and state pages.
    """

    def lookup(self, sequence: Sequence) -> ExternalKV | None:
        """It may be asked many times before a sequence is admitted. The first connector to answer is used."""

    def start_load(self, sequence: Sequence, pages: list[int], step: SchedulerOutput) -> None:
        """The sequence is admitted. `pages` are those of the looked-up prefix that the radix cache lacked."""

    def on_preempt(self, sequence: Sequence, pages: list[int], step: SchedulerOutput) -> bool:
        """The sequence is about to lose its pages, of which `pages` are worth saving.

        Returns whether it has added copies to `step`. If so, the pages are kept until that step ends.
        """

    def release(self, sequence: Sequence) -> None:
        """The sequence has been loaded or removed, so drop whatever is kept for it."""

    def leaks(self) -> dict[str, int]:
        """Counts of what it still keeps for sequences, by name. It is asked when there is no sequence."""
