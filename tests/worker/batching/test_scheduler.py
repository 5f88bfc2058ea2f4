from kvbaton.worker.batching.scheduler import Limits, Scheduler
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.scheduler_output import (
    PENDING,
    Extras,
    LogprobsParams,
    MultimodalInput,
    Sampling,
)
from kvbaton.worker.protocol.sequence import Sequence, SequenceState
from tests.toy_model import ToyModel, reference


class Bench:
    def __init__(self, pages, *, chunk=64, reserve=0, host=0):
        self.scheduler = Scheduler(RadixCache(pages, KVCacheSpec(4)), Limits(8, chunk, reserve, host))
        self.model = ToyModel(pages, KVCacheSpec(4))
        self.count = 0

    def add(self, length, new_tokens, **fields):
        self.count += 1
        sequence = Sequence(str(self.count), [self.count] * length, length, length + new_tokens, **fields)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        step = self.scheduler.plan()
        assert step is not None
        for sequence in self.scheduler.commit(self.model.run(step)):
            if sequence.state is SequenceState.FINISHED:
                self.scheduler.remove(sequence)
        return step

    def run_until(self, condition):
        while not condition():
            self.step()


def test_a_long_prompt_is_chunked_behind_running_streams():
    bench = Bench(30, chunk=8)
    bench.add(2, 20)
    bench.step()
    bench.add(20, 5)
    assert [[row.size for row in bench.step().rows] for _ in range(4)] == [[1, 7], [1, 7], [1, 6], [1, 1]]


def test_the_prompts_of_wide_calls_take_turns_with_others():
    bench = Bench(100, chunk=8)
    wide, small = [bench.add(24, 1, wide=True) for _ in range(4)], [bench.add(8, 1) for _ in range(3)]
    for _ in range(6):
        bench.step()
    assert [len(each.tokens) - each.prompt_length for each in (*wide, *small)] == [1, 0, 0, 0, 1, 1, 1]


def test_the_next_step_is_planned_before_the_last_token_is_known():
    bench = Bench(8)
    bench.add(3, 2)
    bench.scheduler.plan()
    assert bench.scheduler.plan().tokens == [PENDING]
    assert bench.scheduler.plan() is None  # no step is spent past max_length


def test_admission_keeps_a_reserve_or_what_may_still_be_generated():
    bench = Bench(10, reserve=16)
    first, second = bench.add(4, 30), bench.add(4, 30)  # five pages each, with the reserve
    assert (first.state, second.state, bench.add(1, 30).state) == (
        SequenceState.WAITING,
        SequenceState.WAITING,
        SequenceState.PREALLOC,
    )
    bench = Bench(10, reserve=16)
    assert [bench.add(4, 5).state for _ in range(6)] == [SequenceState.WAITING] * 5 + [SequenceState.PREALLOC]


def test_a_transfer_is_admitted_beside_a_request_that_may_fill_the_pool():
    bench = Bench(10)
    bench.add(4, 36)
    bench.step()
    assert bench.add(8, 32, receives=True).state is SequenceState.TRANSFER


def test_admission_sees_the_reserve_of_a_sequence_that_was_taken_back_since_the_last_step():
    bench = Bench(10, reserve=28)
    bench.scheduler.take_back(bench.add(4, 29, lent=True, pause_at=5))
    assert bench.add(12, 2, receives=True).state is SequenceState.PREALLOC


def test_a_burst_of_arrivals_looks_at_each_sequence_a_fixed_number_of_times(monkeypatch):
    looks, resident = [], Sequence.resident.fget
    monkeypatch.setattr(Sequence, "resident", property(lambda each: looks.append(each) or resident(each)))
    scheduler = Scheduler(RadixCache(1000, KVCacheSpec(4)), Limits(300, 64, 0, 0))
    for index in range(300):
        scheduler.add(sequence := Sequence("", [index] * 4, 4, 8, receives=True))
        scheduler.take_over(sequence, [index] * 5)
    assert len(scheduler.admitted) == 300
    assert len(looks) < 10 * 300


def test_the_lowest_priority_and_then_the_newest_is_retracted_first():
    bench = Bench(11)
    sequences = [bench.add(4, 40, priority=priority) for priority in (0, 1, 0, 1)]
    order = []
    while len(order) < 3:
        bench.step()
        order += [index for index, each in enumerate(sequences) if each.retractions and index not in order]
    assert order == [2, 0, 3]


def test_retracted_requests_resume_before_any_new_one():
    bench = Bench(8)
    bench.add(12, 18)
    victim = bench.add(12, 18)
    bench.run_until(lambda: victim.state is SequenceState.RETRACTED)
    newcomer = bench.add(1, 1)  # would fit
    bench.run_until(lambda: newcomer.state is not SequenceState.PREALLOC)
    assert victim.state is not SequenceState.RETRACTED


def test_a_swapped_request_computes_nothing_twice_and_one_without_host_room_is_recomputed():
    computed = {}
    for host in (0, 8):
        bench = Bench(8, host=host)
        sequences = [bench.add(12, 18), bench.add(12, 18)]
        bench.run_until(lambda bench=bench: bench.scheduler.idle)
        assert [each.retractions for each in sequences] == [0, 1]
        assert sequences[1].tokens[12:] == reference([2] * 12, 18)
        computed[host] = bench.model.computed_tokens
    assert computed[0] > computed[8] == 2 * 29


def test_the_only_running_request_waits_for_pinned_pages_and_is_not_retracted():
    bench = Bench(6)
    incoming = bench.add(16, 2, receives=True)
    alone = bench.add(4, 16)
    bench.run_until(lambda: len(alone.tokens) == 9)
    assert bench.scheduler.plan() is None
    newcomer = bench.add(20, 2, receives=True)
    bench.scheduler.remove(incoming)
    bench.run_until(lambda: alone.state is SequenceState.REMOVED)
    assert newcomer.state is SequenceState.PREALLOC
    assert (len(alone.tokens), alone.retractions) == (20, 0)


def test_a_lost_page_is_reported():
    bench = Bench(6)
    bench.scheduler.cache.allocate(2)
    assert bench.scheduler.idle
    assert bench.scheduler.leaks() == {"pages": 2}


def test_a_prompt_that_starts_early_blocks_not_even_the_longest_with_a_snapshot():
    kv_spec, spared = KVCacheSpec(4, state_pages=10), 0

    def lent(tokens):
        return Sequence("", list(tokens), len(tokens), len(tokens) + 2, lent=True, pause_at=len(tokens) + 1)

    def compute(scheduler, sequence):
        scheduler.add(sequence)
        while step := scheduler.plan():
            scheduler.commit([1] * len(step.rows))
        return sequence

    for total in range(40, 90):
        scheduler = Scheduler(RadixCache(total, kv_spec), Limits(8, 256, 0, 0))
        scheduler.remove(compute(scheduler, lent(range(90))))
        if scheduler.can_spare(early := lent(range(500, 508)), kv_spec.longest(total, 100)):
            spared += 1
            assert compute(scheduler, early).paused and compute(scheduler, lent(range(97))).paused, total
    assert spared


def test_a_step_scores_only_a_few_megabytes_of_prompts_and_every_position_once():
    bench = Bench(600, chunk=8192)
    for _ in range(2):
        bench.add(1000, 1, logprobs=LogprobsParams(top=128, states="each"), unscored=500)
    plain, counts = bench.add(300, 1), []
    while not bench.scheduler.idle:
        counts.append(sum(len(each.known) + each.sampled for each in bench.step().scorings))
        assert plain.state is SequenceState.REMOVED
    assert sum(counts) == 2 * 501
    assert max(counts) * (4 * 4096 + 8 * 128) < 4 << 20


def test_a_step_looks_at_few_tiles_however_few_of_their_tokens_it_computes():
    bench = Bench(600, chunk=128)
    tile = Extras(mm_inputs=(MultimodalInput(0, 65, "pixels", b""),))
    bench.add(66, 1, extras=tile)
    bench.step()
    for _ in range(3):  # a prefix hit leaves each of them one token of the tile
        bench.scheduler.add(Sequence("", [1] * 66, 66, 67, extras=tile))
    assert [[row.size for row in bench.step().rows] for _ in range(3)] == [[2]] * 3


def test_a_long_output_is_replayed_into_its_matcher_before_any_step_waits_for_it():
    bench = Bench(30)
    bench.scheduler.add(resumed := Sequence("", [1] * 40, 10, 50, Sampling(grammar="grammar")))
    bench.add(3, 9)
    for _ in range(2):
        step = bench.step()
        assert (len(step.rows), step.mask_asks) == (1, [(resumed.slot, "grammar", [1] * 30)])
    bench.scheduler.probation.note_mask(resumed, 40, 0.0)
    assert [(len(step.rows), step.mask_asks) for step in (bench.step(), bench.step())] == [(2, [])] * 2
