"""The connector seam, as a cache tier that is keyed by content would use it."""

import pytest

from kvbaton.worker.kvcache.connector import ExternalKV
from kvbaton.worker.protocol.sequence import SequenceState
from tests.toy_model import kv_of, reference
from tests.worker.batching.scheduling import Bench

PREFIX = list(range(16))


class OnePrefix:
    """Has the KV of PREFIX in host pages 0 to 3."""

    def __init__(self, in_background):
        self.in_background, self.loads = in_background, {}

    def lookup(self, sequence):
        return ExternalKV(16, self.in_background) if sequence.tokens[:-1][:16] == PREFIX else None

    def start_load(self, sequence, pages, step):
        self.loads[sequence] = pages
        if not self.in_background:
            step.swap_in += zip(pages, range(4)[-len(pages) :], strict=True)

    def on_preempt(self, sequence, pages, step):
        return False

    def release(self, sequence):
        self.loads.pop(sequence, None)

    def leaks(self):
        return {"loads": len(self.loads)}


def bench_with(tier):
    bench = Bench(20, more_connectors=[tier])
    bench.model.host = {page: kv_of(PREFIX)[4 * page :][:4] for page in range(4)}
    return bench


@pytest.mark.parametrize("cached_pages", [0, 2, 4])
def test_a_new_request_loads_what_the_radix_cache_lacks_and_computes_only_the_rest(cached_pages):
    bench = bench_with(OnePrefix(in_background=False))
    bench.add(PREFIX[: 4 * cached_pages] or [99], 1)
    bench.step()
    sequence = bench.add([*PREFIX, 50, 51, 52], 5)
    step = bench.step()
    assert (len(step.swap_in), step.tokens, sequence.num_cached_tokens) == (
        4 - cached_pages,
        [50, 51, 52],
        16,
    )
    bench.run_until(lambda: bench.scheduler.idle)
    assert sequence.tokens[19:] == reference(sequence.tokens[:19], 5)
    assert bench.kv.leaks() == {}


@pytest.mark.parametrize("in_background", [False, True])
def test_a_request_that_is_aborted_during_its_load_leaks_nothing(in_background):
    bench = bench_with(tier := OnePrefix(in_background))
    sequence = bench.add([*PREFIX, 50], 5)
    assert len(tier.loads[sequence]) == 4
    assert sequence.state is (SequenceState.TRANSFER if in_background else SequenceState.WAITING)
    bench.scheduler.remove(sequence)
    bench.run_until(lambda: bench.scheduler.idle)
    assert bench.kv.leaks() == {}
