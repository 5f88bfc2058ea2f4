"""The KV connector for host memory: a preempted sequence is swapped out, so that it need not be recomputed."""

from .. import metrics
from ..kvcache.allocator import PageAllocator
from ..kvcache.connector import ExternalKV
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence


class HostConnector:
    """Keeps one DP rank's swapped sequences. The runner does the copies, in order with the steps."""

    def __init__(self, num_pages: int) -> None:
        self._allocator = PageAllocator(num_pages, first=0)
        self._swapped: dict[
            Sequence, tuple[int, list[int]]
        ] = {}  # the number of tokens, and their host pages

    def lookup(self, sequence: Sequence) -> ExternalKV | None:
        swapped = self._swapped.get(sequence)
        return ExternalKV(swapped[0], in_background=False) if swapped else None

    def start_load(self, sequence: Sequence, pages: list[int], step: SchedulerOutput) -> None:
        step.swap_in += zip(pages, self._swapped[sequence][1][-len(pages) :], strict=True)

    def on_preempt(self, sequence: Sequence, pages: list[int], step: SchedulerOutput) -> bool:
        if not 0 < len(pages) <= self._allocator.free:
            return False
        host_pages = self._allocator.take(len(pages))
        self._swapped[sequence] = sequence.num_computed_tokens, host_pages
        step.swap_out += zip(pages, host_pages, strict=True)
        metrics.HOST_PAGES.inc(len(pages))
        return True

    def release(self, sequence: Sequence) -> None:
        if swapped := self._swapped.pop(sequence, None):
            self._allocator.give_back(swapped[1])
            metrics.HOST_PAGES.dec(len(swapped[1]))

    def leaks(self) -> dict[str, int]:
        return {"host pages": self._allocator.total - self._allocator.free}
