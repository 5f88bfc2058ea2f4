"""Plans a handoff between workers that divide the model differently. Plain policy: no I/O and no torch.

Every layout takes the same number of pages for a sequence, and a rank keeps its share of them. The pages
come in *bundles* of three kinds: one for a block of full attention, one of each window group for a block of
the window, and all pages of the state. A rank describes a bundle as slices of the whole model's bytes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from .allocator import Spans
from .spec import KVCacheSpec

FULL, WINDOW, STATE = range(3)
T = TypeVar("T")


def bundle_size(spec: KVCacheSpec, kind: int) -> int:
    """The number of pages in a bundle of this kind."""
    return (1, spec.window_groups, spec.state_pages)[kind]


def by_kind(spec: KVCacheSpec, full: list[T], hybrid: list[T]) -> list[tuple[int, list[T]]]:
    """A sequence's pages or their keys, with the kind of their bundles. Kinds that it lacks are left out."""
    kinds = (FULL, full), (STATE, hybrid[: spec.state_pages]), (WINDOW, hybrid[spec.state_pages :])
    return [each for each in kinds if each[1]]


class ShardSlice(NamedTuple):
    """Bytes `start` to `start + length` of what a layer keeps in a bundle, and where a rank has them."""

    kind: int
    name: str
    start: int
    length: int
    page: int  # within the bundle
    offset: int  # within the page


class PageLayout(NamedTuple):
    """The pages of a worker that has one rank."""

    page_bytes: int
    slices: list[ShardSlice]


class Cut(NamedTuple):
    """Bytes of one page that go into another."""

    theirs: int
    ours: int
    length: int


Cuts = tuple[Cut, ...] | None  # None is the whole page


class Route(NamedTuple):
    """What one of our shards reads from one of theirs, between one page of each bundle."""

    their_shard: int
    our_shard: int
    their_page: int = 0
    our_page: int = 0
    cuts: Cuts = None


class Copy(NamedTuple):
    """One read between two ranks."""

    their_rank: int
    our_rank: int
    theirs: list[int]
    ours: list[int]
    cuts: Cuts

    @property
    def source(self) -> tuple[int, list[int], Spans]:
        """The rank, pages and spans that are read."""
        return self.their_rank, self.theirs, their_spans(self.cuts)

    @property
    def target(self) -> tuple[int, list[int], Spans]:
        """The rank, pages and spans that are written."""
        return self.our_rank, self.ours, our_spans(self.cuts)


Layout = Sequence[Sequence[ShardSlice]]  # by shard


class ReshardPlan:
    """Which bytes each of the receiver's shards reads from which of the sender's. "Ours" is the receiver's."""

    def __init__(self, theirs: Layout, ours: Layout) -> None:
        self.alike = list(map(list, theirs)) == list(map(list, ours))
        self.their_shards, self.our_shards = len(theirs), len(ours)
        whole = [Route(shard, shard) for shard in range(len(ours))]
        self.routes = dict.fromkeys((FULL, WINDOW, STATE), whole) if self.alike else _routes(theirs, ours)

    def pairs(self) -> list[tuple[int, int]]:
        """(their shard, our shard) of all routes."""
        return sorted({route[:2] for routes in self.routes.values() for route in routes})

    def copies(
        self, kind: int, bundle: int, theirs: list[int], ours: list[int], dp_ranks: tuple[int, int]
    ) -> list[Copy]:
        """For whole bundles of `bundle` pages each, between (their DP rank, our DP rank)."""
        step = 1 if self.alike else bundle
        return [
            Copy(
                dp_ranks[0] * self.their_shards + route.their_shard,
                dp_ranks[1] * self.our_shards + route.our_shard,
                theirs[route.their_page :: step],
                ours[route.our_page :: step],
                route.cuts,
            )
            for route in self.routes[kind]
        ]


def prefix_copies(
    plan: ReshardPlan,
    spec: KVCacheSpec,
    tokens: int,
    theirs: list[int],
    ours: list[int],
    dp_ranks: tuple[int, int],
) -> list[Copy]:
    """For the last pages of full attention of a prefix of this length, followed by its state and window."""
    full = len(ours) - spec.hybrid_pages_at(tokens)
    sides = (by_kind(spec, pages[:full], pages[full:]) for pages in (theirs, ours))
    return [
        copy
        for (kind, left), (_, right) in zip(*sides, strict=True)
        for copy in plan.copies(kind, bundle_size(spec, kind), left, right, dp_ranks)
    ]


def their_spans(cuts: Cuts) -> Spans:
    return None if cuts is None else [(cut.theirs, cut.length) for cut in cuts]


def our_spans(cuts: Cuts) -> Spans:
    return None if cuts is None else [(cut.ours, cut.length) for cut in cuts]


def _routes(theirs: Layout, ours: Layout) -> dict[int, list[Route]]:
    holders: dict[tuple[int, str], list[tuple[int, ShardSlice]]] = defaultdict(list)
    for shard, slices in enumerate(theirs):
        for each in slices:
            holders[each.kind, each.name].append((shard, each))
    cuts: dict[tuple[int, int, int, int, int], list[Cut]] = defaultdict(list)
    for our_shard, slices in enumerate(ours):
        for wanted in slices:
            for their_shard, page, cut in _cover(wanted, holders[wanted.kind, wanted.name], our_shard):
                cuts[wanted.kind, their_shard, our_shard, page, wanted.page].append(cut)
    routes: dict[int, list[Route]] = {FULL: [], WINDOW: [], STATE: []}
    for key in sorted(cuts):
        routes[key[0]].append(Route(*key[1:], _merged(cuts[key])))
    return routes


def _cover(
    wanted: ShardSlice, holders: list[tuple[int, ShardSlice]], receiver: int
) -> Iterator[tuple[int, int, Cut]]:
    """Where several shards hold the same bytes, the receiving shards are spread over them."""
    at, stop = wanted.start, wanted.start + wanted.length
    while at < stop:
        if not (able := [each for each in holders if 0 <= at - each[1].start < each[1].length]):
            raise ValueError(f"no shard holds byte {at} of {wanted.name}")
        shard, held = able[receiver % len(able)]
        length = min(stop, held.start + held.length) - at
        yield shard, held.page, Cut(held.offset + at - held.start, wanted.offset + at - wanted.start, length)
        at += length


def _merged(cuts: list[Cut]) -> tuple[Cut, ...]:
    """Join adjacent cuts, since each contiguous piece adds to the cost of a transfer."""
    merged: list[Cut] = []
    for cut in sorted(cuts):
        last = merged[-1] if merged else None
        if last and (cut.theirs, cut.ours) == (last.theirs + last.length, last.ours + last.length):
            merged[-1] = last._replace(length=last.length + cut.length)
        else:
            merged.append(cut)
    return tuple(merged)
