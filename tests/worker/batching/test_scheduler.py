from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.scheduler_output import (
    PENDING,
    LogprobsParams,
    Sampling,
)
from kvbaton.worker.protocol.sequence import Sequence, SequenceState
from tests.toy_model import reference
from tests.worker.batching.scheduling import Bench, new_sequence, take_back


def test_a_long_prompt_is_chunked_behind_running_streams():
    bench = Bench(30, chunk=8)
    bench.add(2, 20)
    bench.step()
    bench.add(20, 5)
    assert [[row.size for row in bench.step().rows] for _ in range(4)] == [[1, 7], [1, 7], [1, 6], [1, 1]]


def test_the_prompts_of_multi_sequence_requests_alternate_with_others():
    bench = Bench(100, chunk=8)
    batch, small = (
        [bench.add(24, 1, multi_sequence=True) for _ in range(4)],
        [bench.add(8, 1) for _ in range(3)],
    )
    for _ in range(6):
        bench.step()
    assert [each.num_output_tokens for each in (*batch, *small)] == [1, 0, 0, 0, 1, 1, 1]


def test_the_next_step_is_scheduled_before_the_last_token_is_known():
    bench = Bench(8)
    bench.add(3, 2)
    bench.scheduler.schedule()
    assert bench.scheduler.schedule().tokens == [PENDING]
    assert bench.scheduler.schedule() is None  # no step is spent past max_length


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
    assert bench.add(8, 32, receiving=True).state is SequenceState.TRANSFER


def test_admission_sees_the_reserve_of_a_sequence_that_was_taken_back_since_the_last_step():
    bench = Bench(10, reserve=28)
    take_back(bench.scheduler, bench.add(4, 29, sending=True))
    assert bench.add(12, 2, receiving=True).state is SequenceState.PREALLOC


def test_a_burst_of_arrivals_looks_at_each_sequence_a_fixed_number_of_times(monkeypatch):
    looks, resident = [], Sequence.resident.fget
    monkeypatch.setattr(Sequence, "resident", property(lambda each: looks.append(each) or resident(each)))
    bench = Bench(1000, slots=300)
    for _ in range(300):
        sequence = bench.add(4, 4, receiving=True)
        bench.scheduler.finish_handoff(sequence, [*sequence.tokens, 0])
    assert len(bench.scheduler.admitted) == 300
    assert len(looks) < 10 * 300


def test_the_lowest_priority_and_then_the_newest_is_preempted_first():
    bench = Bench(11)
    sequences = [bench.add(4, 40, priority=priority) for priority in (0, 1, 0, 1)]
    order = []
    while len(order) < 3:
        bench.step()
        order += [
            index for index, each in enumerate(sequences) if each.num_preemptions and index not in order
        ]
    assert order == [2, 0, 3]


def test_preempted_requests_resume_before_any_new_one():
    bench = Bench(8)
    bench.add(12, 18)
    victim = bench.add(12, 18)
    bench.run_until(lambda: victim.state is SequenceState.PREEMPTED)
    newcomer = bench.add(1, 1)  # would fit
    bench.run_until(lambda: newcomer.state is not SequenceState.PREALLOC)
    assert victim.state is not SequenceState.PREEMPTED


def test_a_swapped_request_computes_nothing_twice_and_one_without_host_pages_is_recomputed():
    computed = {}
    for host in (0, 8):
        bench = Bench(8, host=host)
        sequences = [bench.add(12, 18), bench.add(12, 18)]
        bench.run_until(lambda bench=bench: bench.scheduler.idle)
        assert [each.num_preemptions for each in sequences] == [0, 1]
        assert sequences[1].tokens[12:] == reference([2] * 12, 18)
        computed[host] = bench.model.computed_tokens
    assert computed[0] > computed[8] == 2 * 29


def test_the_only_running_request_waits_for_pinned_pages_and_is_not_preempted():
    bench = Bench(6)
    incoming = bench.add(16, 2, receiving=True)
    alone = bench.add(4, 16)
    bench.run_until(lambda: len(alone.tokens) == 9)
    assert bench.scheduler.schedule() is None
    newcomer = bench.add(20, 2, receiving=True)
    bench.scheduler.remove(incoming)
    bench.run_until(lambda: alone.state is SequenceState.REMOVED)
    assert newcomer.state is SequenceState.PREALLOC
    assert (len(alone.tokens), alone.num_preemptions) == (20, 0)


def test_a_lost_page_is_reported():
    bench = Bench(6)
    bench.kv.cache.allocate(2)
    assert bench.scheduler.idle
    assert bench.kv.leaks() == {"pages": 2}


def test_a_prompt_that_starts_early_blocks_not_even_the_longest_with_a_snapshot():
    kv_spec, started = KVCacheSpec(4, state_pages=10), 0

    def prefill(bench, tokens):
        sequence = bench.add(tokens, 2, sending=True)
        bench.run_until(lambda: sequence.paused)  # this fails if there is no step to run
        return sequence

    for total in range(40, 90):
        bench, early = Bench(total, spec=kv_spec, chunk=256), range(500, 508)
        bench.scheduler.remove(prefill(bench, range(90)))
        if bench.kv.reservations.fits_beside_any(
            new_sequence(early, 2, sending=True), kv_spec.longest(total, 100)
        ):
            started += 1
            assert prefill(bench, early).paused and prefill(bench, range(97)).paused, total
    assert started


def test_a_step_has_only_a_few_megabytes_of_prompt_logprobs_and_every_position_once():
    bench = Bench(600, chunk=8192)
    for _ in range(2):
        bench.add(1000, 1, logprobs=LogprobsParams(top=128, states="each"), first_logprob=500)
    plain, counts = bench.add(300, 1), []
    while not bench.scheduler.idle:
        counts.append(sum(len(each.known) + each.sampled for each in bench.step().logprobs))
        assert plain.state is SequenceState.REMOVED
    assert sum(counts) == 2 * 501
    assert max(counts) * (4 * 4096 + 8 * 128) < 4 << 20


def test_a_long_output_is_replayed_into_its_matcher_before_any_step_waits_for_it():
    bench = Bench(30)
    resumed = bench.add([1] * 40, 10, prompt_length=10, sampling=Sampling(grammar="grammar"))
    bench.add(3, 9)
    for _ in range(2):
        step = bench.step()
        assert (len(step.rows), step.mask_requests) == (1, [(resumed.kv.slot, "grammar", [1] * 30)])
    bench.scheduler.mask_wait.on_mask(resumed, 40, 0.0)
    assert [(len(step.rows), step.mask_requests) for step in (bench.step(), bench.step())] == [(2, [])] * 2
