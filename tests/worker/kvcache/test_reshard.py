"""The plan of a handoff between any two layouts, on the real arrangement of pages."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.config.parallel import ParallelSizes
from kvbaton.worker.distributed.partition import Partition, scaled
from kvbaton.worker.kvcache.layout import KVLayout
from kvbaton.worker.kvcache.reshard import FULL, STATE, WINDOW, ReshardPlan

KINDS = st.sampled_from(["full", "window", "latent", "sparse", "state"])


def arranged(layers, kv_heads, partition, whole=None):
    storage = KVLayout(2, torch.float32)
    for index in partition.layers(len(layers)):
        kind, name, own = layers[index], str(index), partition.heads(kv_heads, "heads", shareable=True)
        if kind == "state":
            heads = partition.heads(24, "heads")
            storage.state(f"{name} matrices", 3 * len(heads), 4, {0: (scaled(heads, 12),)})
            line = -(-2 * (len(heads) + len(own)) // 4)
            taps = {
                tap * line * 4: (scaled(own, 2, 100 * tap), scaled(heads, 2, 100 * tap + 50))
                for tap in (0, 1)
            }
            storage.state(f"{name} past", 2 * line, 4, taps)
        elif kind == "latent":
            storage.kv(name, range(1), 6, planes=1)
        else:
            storage.kv(name, own, 2, window=5 * (kind == "window"))
        if kind == "sparse":
            storage.per_page(name, own, 4)
    storage.arrange(whole=whole)
    return storage


def labelled(storage, kind, pages, names):
    """A bundle in which each byte holds its address in the whole model, and unused ones -1."""
    bundle = np.full((pages, storage.format.nbytes), -1)
    for shard_slice in (each for each in storage.slices() if each.kind == kind):
        cells = bundle[shard_slice.page, shard_slice.offset : shard_slice.offset + shard_slice.length]
        assert (cells == -1).all() and len(cells) == shard_slice.length
        cells[:] = names.setdefault(shard_slice.name, len(names)) * 10**6 + np.arange(
            shard_slice.start, shard_slice.start + shard_slice.length
        )
    return bundle


@settings(max_examples=150)
@given(st.lists(KINDS, min_size=1, max_size=7), st.sampled_from([1, 2, 3, 4, 6, 8, 12]), st.data())
def test_every_byte_that_a_rank_keeps_is_read_exactly_once_from_where_it_lies(layers, kv_heads, data):
    whole = arranged(layers, kv_heads, Partition())
    widths = [tp for tp in (1, 2, 3, 4, 6, 8, 12, 24) if not (tp % kv_heads and kv_heads % tp)]
    sizes = st.builds(ParallelSizes, st.sampled_from(widths), st.integers(1, len(layers)))
    theirs, ours = (
        [arranged(layers, kv_heads, Partition(each, rank), whole.kv_spec) for rank in range(each.shards)]
        for each in (data.draw(sizes), data.draw(sizes))
    )
    plan, names = ReshardPlan(*([shard.slices() for shard in side] for side in (theirs, ours))), {}
    bundles = {FULL: 1, WINDOW: whole.kv_spec.window_groups, STATE: whole.kv_spec.state_pages}
    for kind, count in bundles.items():
        sources, wanted = ([labelled(shard, kind, count, names) for shard in side] for side in (theirs, ours))
        got, reads = [np.full_like(each, -1) for each in wanted], [np.zeros_like(each) for each in wanted]
        pages = list(range(count))
        for their, our, from_pages, to_pages, cuts in (
            plan.copies(kind, count, pages, pages, (0, 0)) if count else ()
        ):
            for at, to, length in cuts or [(0, 0, theirs[their].format.nbytes)]:
                got[our][to_pages, to : to + length] = sources[their][from_pages, at : at + length]
                reads[our][to_pages, to : to + length] += 1
        for have, want, times in zip(got, wanted, reads, strict=True):
            assert (have == want).all() and (times[want >= 0] == 1).all()
        together = np.unique(np.concatenate([each[each >= 0] for each in wanted]))
        everything = labelled(whole, kind, count, names)
        assert np.array_equal(together, np.sort(everything[everything >= 0]))


def test_a_column_of_whole_heads_is_one_piece_of_a_page():
    layers = ["full"] * 6
    whole = arranged(layers, 8, Partition())
    halves = [arranged(layers, 8, Partition(ParallelSizes(tp=2), rank), whole.kv_spec) for rank in range(2)]
    assert [each.format.nbytes for each in halves] == [whole.format.nbytes // 2] * 2
    assert [
        len(route.cuts)
        for route in ReshardPlan([each.slices() for each in halves], [whole.slices()]).routes[FULL]
    ] == [1, 1]
