"""Latency targets steer the size of steps and the division of the GPU. The steps here take their costs' time."""

import msgspec
import pytest

from kvbaton.cluster.step_costs import Division, Streams
from kvbaton.worker.batching.pacing import Pacing
from kvbaton.worker.batching.scheduler import ModelRunnerOutput
from tests.worker.batching.scheduling import new_sequence
from tests.worker.batching.test_pacing import COSTS, new_bench

SMALL = Division(32, ((32, 0.009), (128, 0.013)), 1e-7, 0.7)
LARGE = Division(48, ((32, 0.008), (128, 0.011)), 7e-8, 0.6)
DIVIDED = msgspec.structs.replace(COSTS, divisions=(SMALL, LARGE))


def times_until_first_token(bench, prompt, slowness=1):
    scheduler, times = bench.scheduler, []
    while not prompt.num_output_tokens:
        step = scheduler.schedule()
        pairs = sum(size * (start + size / 2) for _, start, size, _ in step.rows if size > 1)
        context = sum(start for _, start, size, _ in step.rows if size == 1)
        times.append(slowness * COSTS.step_seconds(len(step.tokens), pairs, context))
        scheduler.update_from_output(ModelRunnerOutput([1] * len(step.rows), [], []), times[-1])
    return times


@pytest.mark.parametrize("slowness", [0.8, 1, 1.25])
@pytest.mark.parametrize("tpot", [0.02, 0.05])
def test_steps_fill_the_tpot_target_and_no_more_even_if_the_costs_are_wrong(tpot, slowness):
    bench = new_bench(streams=60, tpot=tpot)
    times = times_until_first_token(bench, bench.add(24000, 1), slowness)[:-1]
    assert 0.8 * tpot < sum(times) / len(times) <= tpot
    assert max(times) < 1.6 * tpot


def test_a_tight_target_gets_steps_of_less_than_a_tile():
    bench = new_bench(streams=8, tpot=0.007)
    times = times_until_first_token(bench, bench.add(4000, 1))
    assert sum(times) / len(times) <= 0.007 < COSTS.step_seconds(256)


def test_a_prompt_advances_although_its_streams_alone_miss_the_target():
    bench = new_bench(streams=60, tpot=0.001)
    assert len(times_until_first_token(bench, bench.add(2000, 1))) <= 2000 // 64


def test_a_ttft_target_alone_makes_steps_as_large_as_it_needs():
    def first_token(**targets):
        bench = new_bench(streams=60, **targets)
        return sum(times_until_first_token(bench, bench.add(12000, 1)))

    assert first_token(ttft=0.45) < 0.45 < first_token() == first_token(ttft=10)


def test_a_tight_ttft_target_shortens_the_steps_that_a_new_prompt_waits_for():
    def longest(**targets):
        bench = new_bench(**targets)
        return max(times_until_first_token(bench, bench.add(12000, 1)))

    assert longest(ttft=0.3) < 0.04 < 0.08 < longest()


@pytest.mark.parametrize(
    ("streams", "division"),
    [
        (Streams(), None),
        (Streams(8, 10_000), None),  # which cost a step next to nothing
        (Streams(70, 125_000), SMALL),
        (Streams(100, 180_000), LARGE),
        (Streams(200, 360_000), None),  # which need the whole GPU
    ],
)
def test_the_division_moves_with_the_streams(streams, division):
    pacing = Pacing.from_costs(DIVIDED, tpot=0.025)
    assert pacing.pace([new_sequence([1] * 5000, 1)], streams).division == division


def test_the_gpu_is_not_divided_for_a_prompt_that_one_step_can_take_along():
    pacing, prompts, streams = (
        Pacing.from_costs(DIVIDED, 0.025),
        [new_sequence([1] * 200, 1)],
        Streams(70, 125_000),
    )
    assert pacing.pace(prompts, streams).division is None
    assert pacing.pace(prompts, streams, divided=True).division == SMALL
