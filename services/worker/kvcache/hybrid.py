"""The planner's work for models with sliding or recurrent layers: hits by snapshot, and tails that move."""

from typing import NamedTuple

from ..protocol.scheduler_output import PageWrite, SchedulerOutput
from ..protocol.sequence import Sequence
from .allocator import pages_for
from .radix_cache import RadixCache
from .snapshots import Snapshot
from .spec import KVCacheSpec


class Hit(NamedTuple):
    path: list[int]  # pages to share
    tokens: int  # that need not be computed or read
    snapshot: Snapshot | None = None  # to copy the tail from


def find_hit(sequence: Sequence, cache: RadixCache) -> Hit:
    size, reusable = cache.page_size, sequence.reusable
    path = cache.match(sequence.salt, reusable, sequence.mm_hashes)
    if not cache.kv_spec.has_tail or sequence.receives:  # a peer always sends the tail
        return Hit(path, len(path) * size)
    if sequence.swapped:
        del path[sequence.swapped // size :]
        return Hit(path, len(path) * size)
    cache.extend_digests(sequence.digests, sequence.salt, sequence.tokens, sequence.mm_hashes)
    most = len(path) if cache.kv_spec.full else min((len(reusable) - 1) // size, len(sequence.digests))
    for blocks in range(most, 0, -1):
        if snapshot := cache.snapshots.get(sequence.digests[blocks - 1]):
            return Hit(path[:blocks], blocks * size, snapshot)
    return Hit([], 0)


def choose_snapshots(sequence: Sequence, cache: RadixCache, spacing: int) -> None:
    """At the prompt's last block, where it parts from an earlier prompt, and every `spacing` tokens.

    Those in between are further apart where they would take more than a quarter of what their tokens do.
    """
    size, digests = cache.page_size, sequence.digests
    kv_spec = cache.kv_spec
    stride = max(
        1,
        spacing // size,
        4 * kv_spec.least_tail(len(sequence.tokens)) // (kv_spec.full + kv_spec.window_groups or 1),
    )
    blocks = {len(digests), cache.snapshots.note(digests), *range(stride, len(digests), stride)}
    sequence.snapshots_at = sorted(
        (each * size for each in blocks if each * size > sequence.planned), reverse=True
    )


def take_snapshot(sequence: Sequence, cache: RadixCache, step: SchedulerOutput) -> Snapshot | None:
    """After the step, in which the sequence reaches the next of its `snapshots_at`. Only if there is room."""
    kv_spec, position = cache.kv_spec, sequence.snapshots_at.pop()
    digest, count = (
        sequence.digests[position // cache.page_size - 1],
        kv_spec.tail_pages(position, position),
    )
    if cache.snapshots.get(digest) or count > min(cache.available, cache.snapshots.budget):
        return None
    skipped = (kv_spec.first_block(position) - sequence.tail_from) * kv_spec.window_groups
    sources = sequence.tail[: kv_spec.state_pages] + sequence.tail[kv_spec.state_pages + skipped :]
    snapshot = cache.snapshots.add(digest, cache.allocate(count))
    step.snapshots += zip(sources, snapshot.pages, strict=False)
    return snapshot


def slide(sequence: Sequence, cache: RadixCache) -> None:
    """Take the pages that have left the window for the blocks ahead, and free those that a chunk needed besides.

    So a sequence can always compute the tokens that it has. One that is lent must: it cannot be retracted.
    """
    kv_spec, tail = cache.kv_spec, sequence.tail
    if (blocks := kv_spec.first_block(sequence.computed) - sequence.tail_from) > 0:
        behind = slice(kv_spec.state_pages, kv_spec.state_pages + blocks * kv_spec.window_groups)
        loose = tail[behind]
        del tail[behind]
        kept = max(0, kv_spec.least_tail(sequence.known) - len(tail))
        tail += loose[:kept]
        cache.allocator.give_back(loose[kept:])
        sequence.tail_from += blocks
        sequence.tail_listed -= len(loose)


def list_tail(sequence: Sequence, kv_spec: KVCacheSpec, tokens: int) -> list[PageWrite]:
    """What the page table lacks of the tail, to compute up to this many tokens."""
    state, groups, listed = kv_spec.state_pages, kv_spec.window_groups, sequence.tail_listed
    sequence.tail_listed = state + groups * (pages_for(tokens, kv_spec.page_size) - sequence.tail_from)
    writes = (
        [PageWrite(sequence.slot, 0, sequence.tail[:state], kv_spec.state_group)] if listed < state else []
    )
    if fresh := sequence.tail[max(listed, state) : sequence.tail_listed]:
        block = sequence.tail_from + max(0, listed - state) // groups
        writes += [
            PageWrite(sequence.slot, block, fresh[group::groups], 1 + group) for group in range(groups)
        ]
    return writes
