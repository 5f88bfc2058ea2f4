"""The size of each step's prefill, and the order of prompts, under the costs of an 8B model on an H100."""

import random
from types import SimpleNamespace

import pytest

from kvbaton.cluster.step_costs import StepCosts
from kvbaton.worker.batching.pacing import Pacing
from kvbaton.worker.engine.factory import make_schedule
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.scheduler_output import LogprobsParams
from kvbaton.worker.protocol.sequence import SequenceState
from tests.toy_model import kv_specs
from tests.worker.batching.scheduling import Bench

COSTS = StepCosts(((1, 0.0052), (128, 0.006), (256, 0.0075), (512, 0.012), (4096, 0.08192)), 1e-9, 5e-8)


class NoModel:
    """These tests look at the steps alone, and their prompts are too long for the toy model."""

    def run(self, step):
        self.logprobs = [[] for _ in step.logprobs]
        return [1] * len(step.rows)


def new_bench(streams=0, chunk=8192, spec=KVCacheSpec(256), **targets):  # noqa: B008
    bench = Bench(1 << 12, spec=spec, chunk=chunk, slots=400, pacing=Pacing.from_costs(COSTS, **targets))
    bench.model = NoModel()
    running = [bench.add(2, 2000) for _ in range(streams)]
    bench.run_until(lambda: all(each.num_output_tokens for each in running))
    return bench


def seconds(step):
    return sum(COSTS.prompt_seconds(start, size) for _, start, size, _ in step.rows)


def steps_until_first_token(bench, sequence):
    steps = []
    while not sequence.num_output_tokens:
        steps.append(bench.step())
    return steps


def test_chunks_of_a_long_prompt_shrink_so_that_steps_take_equally_long():
    bench = new_bench()
    *steps, _ = steps_until_first_token(bench, bench.add(60000, 1))
    assert len(steps[0].tokens) >= 3 * len(steps[-1].tokens)
    assert all(0.065 < seconds(step) <= 0.105 and len(step.tokens) % 512 == 0 for step in steps)


def test_a_usual_prompt_on_an_idle_worker_takes_one_step():
    bench = new_bench()
    assert len(steps_until_first_token(bench, bench.add(4096, 1))) == 1


@pytest.mark.parametrize(("length", "tokens"), [(1000, 256), (8000, 512)])
def test_beside_streams_a_step_is_small_and_fills_its_tiles(length, tokens):
    bench = new_bench(streams=30)
    *steps, _ = steps_until_first_token(bench, bench.add(length, 1))
    assert max(len(step.tokens) for step in steps) == tokens
    assert all(len(step.tokens) % 256 == 0 and len(step.rows) == 31 for step in steps)


@pytest.mark.parametrize("streams", [1, 250, 256, 380])
def test_a_costly_prompt_advances_beside_any_number_of_streams(streams):
    bench = new_bench(streams)
    *steps, _ = steps_until_first_token(bench, bench.add(100_000, 1))
    assert min(step.rows[-1].size for step in steps) >= 64


@pytest.mark.parametrize("chunk", [8192, 1000])
def test_steps_grow_for_a_crowd_of_prompts_up_to_the_chunk_size(chunk):
    bench = new_bench(streams=30, chunk=chunk)
    prompts = [bench.add(1000, 1) for _ in range(250)]
    *steps, _ = steps_until_first_token(bench, prompts[-1])
    assert len(steps[0].tokens) == chunk
    assert min(len(step.tokens) for step in steps) > 0.7 * chunk  # the last prompts have waited the longest


def test_a_short_prompt_overtakes_long_ones_in_a_short_step():
    bench = new_bench()
    long = [bench.add(32000, 1) for _ in range(4)]
    bench.step()
    (step,) = steps_until_first_token(bench, bench.add(128, 1))
    assert seconds(step) < 0.01
    steps_until_first_token(bench, long[0])
    assert long[2].num_computed_tokens == 0  # equals keep their order


def test_a_short_prompt_does_not_overtake_a_higher_priority():
    bench = new_bench()
    urgent, short = bench.add(100_000, 1, priority=1), bench.add(2000, 1)
    steps_until_first_token(bench, short)
    assert urgent.num_output_tokens


def test_a_flood_of_short_prompts_delays_a_long_one_by_a_bounded_multiple_of_its_cost():
    bench = new_bench()
    long, own, spent = bench.add(10000, 1), COSTS.prompt_seconds(0, 10000), 0
    while not long.num_output_tokens:
        while sum(each.state is SequenceState.WAITING for each in bench.scheduler.admitted) < 12:
            bench.add(500, 1)
        spent += seconds(bench.step())
        assert spent < 13 * own
    assert spent > 4 * own


def test_a_short_prompt_waits_one_step_at_most_however_old_the_long_ones_are():
    bench = new_bench()
    long = [bench.add(32000, 1) for _ in range(12)]
    while not all(each.num_output_tokens for each in long):
        assert len(steps_until_first_token(bench, bench.add(128, 1))) <= 2
        for _ in range(5):
            if not bench.scheduler.idle:
                bench.step()


def test_a_short_prompt_gets_short_steps_when_a_snapshot_cuts_it():
    bench = new_bench(spec=kv_specs(64)["mixed"])
    for _ in range(4):
        bench.add(32000, 1)
    bench.step()
    steps = steps_until_first_token(bench, bench.add(130, 1))
    assert len(steps) == 2 and sum(map(seconds, steps)) < 0.02


def test_a_stream_that_resumes_is_not_overtaken():
    bench = new_bench()
    resumed = bench.add(20000, 1, prompt_length=19000)
    short = [bench.add(500, 1) for _ in range(30)]
    bench.run_until(lambda: resumed.state is SequenceState.REMOVED)
    assert sum(each.num_output_tokens for each in short) < 12  # only those that fill its last step


def test_what_a_prompt_leaves_for_its_logprobs_sake_goes_to_the_next():
    bench = new_bench()
    bench.add(6000, 1, logprobs=LogprobsParams(states="each"), first_logprob=1)
    bench.add(8000, 1)
    first, second = bench.step().rows
    assert first.size < 256 and second.size > 4000


def test_a_dp_rank_keeps_its_steps_small_for_the_streams_of_another():
    ranks = new_bench(streams=3), new_bench()
    ranks[1].add(8000, 1)
    engine = SimpleNamespace(schedulers=[each.scheduler for each in ranks])
    steps = make_schedule(SimpleNamespace(beside_prefill=False), engine)()
    assert [len(step.tokens) for step in steps] == [3, 512]


def test_a_sequence_that_awaits_its_handoff_does_not_shrink_another_dp_ranks_steps():
    ranks = new_bench(), new_bench()
    steps_until_first_token(ranks[0], ranks[0].add(100, 50, sending=True))
    ranks[1].add(4096, 1)
    engine = SimpleNamespace(schedulers=[each.scheduler for each in ranks])
    nothing, step = make_schedule(SimpleNamespace(beside_prefill=False), engine)()
    assert nothing is None and len(step.tokens) == 4096


def test_affordable_is_the_inverse_of_cost():
    rng = random.Random(0)
    for _ in range(500):
        pacing = Pacing(growth=rng.choice([0, 1e-9, 5e-5, 0.01]))
        start, budget = rng.randrange(200_000), rng.uniform(0, 9000)
        size = pacing.affordable(start, budget)
        assert pacing.cost(start, size) <= budget < pacing.cost(start, size + 1)
