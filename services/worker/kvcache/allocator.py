"""Page numbers: those with a fixed use, and an allocator that hands out the others in runs."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator

SPARE_PAGE = 0  # padded rows of a CUDA graph write here
PROBE_PAGE = 1  # holds a fixed pattern that peers read to test the transport
LANDING_PAGE = 2  # where a peer's probe page is read to
FIRST_PAGE = 3  # the first that sequences can have
Spans = list[tuple[int, int]] | None  # the offsets and lengths of some bytes of a page; None is all


def pages_for(tokens: int, page_size: int) -> int:
    return -(-tokens // page_size)


def paired_runs(pairs: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int, int]]:
    """Merge pairs of pages that are neighbours on both sides into (first left, first right, count)."""
    left = right = count = 0
    for a, b in pairs:
        if count and (a, b) == (left + count, right + count):
            count += 1
            continue
        if count:
            yield left, right, count
        left, right, count = a, b, 1
    if count:
        yield left, right, count


class PageAllocator:
    """Free pages as sorted runs. Adjacent pages are transferred as one piece, which is cheaper."""

    def __init__(self, count: int, first: int = FIRST_PAGE) -> None:
        self.total = count
        self.free = count
        self._runs = [[first, first + count]] if count else []  # [start, stop), sorted, never touching

    def take(self, count: int) -> list[int]:
        """Take `count` pages in as few runs as possible."""
        if count > self.free:
            raise ValueError(f"{count} pages wanted, {self.free} free")
        self.free -= count
        pages: list[int] = []
        fitting = next((run for run in self._runs if run[1] - run[0] >= count), None)
        # The lowest run that holds them all, or else the longest ones.
        for run in [fitting] if fitting else sorted(self._runs, key=lambda run: run[0] - run[1]):
            stop = min(run[0] + count - len(pages), run[1])
            pages.extend(range(run[0], stop))
            run[0] = stop
            if len(pages) == count:
                break
        if not fitting:
            self._runs = [run for run in self._runs if run[0] < run[1]]
        elif fitting[0] == fitting[1]:
            del self._runs[bisect_left(self._runs, fitting)]
        return pages

    def give_back(self, pages: Iterable[int]) -> None:
        for start, _, count in paired_runs((page, page) for page in sorted(pages)):
            stop = start + count
            at = bisect_left(self._runs, [start, start])
            before = self._runs[at - 1] if at else None
            after = self._runs[at] if at < len(self._runs) else None
            if (before and before[1] > start) or (after and after[0] < stop):
                raise ValueError(f"a page from {start} to {stop - 1} is free already")
            if after and after[0] == stop:
                stop = self._runs.pop(at)[1]
            if before and before[1] == start:
                before[1] = stop
            else:
                self._runs.insert(at, [start, stop])
            self.free += count

    def free_pages(self) -> Iterator[int]:
        for start, stop in self._runs:
            yield from range(start, stop)
