"""The planner's work for models with sliding or recurrent layers: hits by snapshot, and tails that move."""

from typing import NamedTuple

from ..cache.footprint import Footprint
from ..cache.pages import pages_for
from ..cache.prefix import PageCache
from ..cache.snapshots import Snapshot
from .sequence import Sequence
from .step import PageWrite, Step


class Hit(NamedTuple):
    path: list[int]  # pages to share
    tokens: int  # that need not be computed or read
    snapshot: Snapshot | None = None  # to copy the tail from


def find_hit(sequence: Sequence, cache: PageCache) -> Hit:
    size, reusable = cache.page_size, sequence.reusable
    path = cache.match(sequence.salt, reusable, sequence.marks)
    if not cache.footprint.has_tail or sequence.receives:  # a peer always sends the tail
        return Hit(path, len(path) * size)
    if sequence.swapped:
        del path[sequence.swapped // size :]
        return Hit(path, len(path) * size)
    cache.extend_digests(sequence.digests, sequence.salt, sequence.tokens, sequence.marks)
    most = len(path) if cache.footprint.full else min((len(reusable) - 1) // size, len(sequence.digests))
    for blocks in range(most, 0, -1):
        if snapshot := cache.snapshots.get(sequence.digests[blocks - 1]):
            return Hit(path[:blocks], blocks * size, snapshot)
    return Hit([], 0)


def choose_snapshots(sequence: Sequence, cache: PageCache, spacing: int) -> None:
    """At the prompt's last block, where it parts from an earlier prompt, and every `spacing` tokens.

    Those in between are further apart where they would take more than a quarter of what their tokens do.
    """
    size, digests = cache.page_size, sequence.digests
    footprint = cache.footprint
    stride = max(
        1,
        spacing // size,
        4 * footprint.least_tail(len(sequence.tokens)) // (footprint.full + footprint.window_lanes or 1),
    )
    blocks = {len(digests), cache.snapshots.note(digests), *range(stride, len(digests), stride)}
    sequence.snapshots_at = sorted(
        (each * size for each in blocks if each * size > sequence.planned), reverse=True
    )


def take_snapshot(sequence: Sequence, cache: PageCache, step: Step) -> Snapshot | None:
    """After the step, in which the sequence reaches the next of its `snapshots_at`. Only if there is room."""
    footprint, position = cache.footprint, sequence.snapshots_at.pop()
    digest, count = (
        sequence.digests[position // cache.page_size - 1],
        footprint.tail_pages(position, position),
    )
    if cache.snapshots.get(digest) or count > min(cache.available, cache.snapshots.budget):
        return None
    skipped = (footprint.first_block(position) - sequence.tail_from) * footprint.window_lanes
    sources = sequence.tail[: footprint.state_pages] + sequence.tail[footprint.state_pages + skipped :]
    snapshot = cache.snapshots.add(digest, cache.allocate(count))
    step.snapshots += zip(sources, snapshot.pages, strict=False)
    return snapshot


def slide(sequence: Sequence, cache: PageCache) -> None:
    """Take the pages that have left the window for the blocks ahead, and free those that a chunk needed besides.

    So a sequence can always compute the tokens that it has. One that is lent must: it cannot be retracted.
    """
    footprint, tail = cache.footprint, sequence.tail
    if (blocks := footprint.first_block(sequence.computed) - sequence.tail_from) > 0:
        behind = slice(footprint.state_pages, footprint.state_pages + blocks * footprint.window_lanes)
        loose = tail[behind]
        del tail[behind]
        kept = max(0, footprint.least_tail(sequence.known) - len(tail))
        tail += loose[:kept]
        cache.allocator.give_back(loose[kept:])
        sequence.tail_from += blocks
        sequence.tail_listed -= len(loose)


def list_tail(sequence: Sequence, footprint: Footprint, tokens: int) -> list[PageWrite]:
    """What the page table lacks of the tail, to compute up to this many tokens."""
    state, lanes, listed = footprint.state_pages, footprint.window_lanes, sequence.tail_listed
    sequence.tail_listed = state + lanes * (pages_for(tokens, footprint.page_size) - sequence.tail_from)
    writes = (
        [PageWrite(sequence.slot, 0, sequence.tail[:state], footprint.state_lane)] if listed < state else []
    )
    if fresh := sequence.tail[max(listed, state) : sequence.tail_listed]:
        block = sequence.tail_from + max(0, listed - state) // lanes
        writes += [PageWrite(sequence.slot, block, fresh[lane::lanes], 1 + lane) for lane in range(lanes)]
    return writes
