import random

import pytest

from kvbaton.worker.batching.drift import Drift
from kvbaton.worker.protocol.scheduler_output import Row, SchedulerOutput
from tests.worker.batching.test_pacing import COSTS

STEP = SchedulerOutput(rows=[Row(0, 9000, 1, True), Row(1, 2000, 255, False)], tokens=[0] * 256)
SECONDS = COSTS.step_seconds(256, 255 * (2000 + 255 / 2), 9000)


@pytest.mark.parametrize("wrong", [0.2, 7, 30])
def test_costs_that_were_measured_wrong_are_right_within_seconds(wrong):
    drift = Drift(COSTS.times(wrong))
    for _ in range(int(10 / SECONDS)):
        drift.observe(STEP, SECONDS)
    assert 1 / 1.5 < drift.costs.token / COSTS.token < 1.5
    assert drift.costs.pair / drift.costs.token == pytest.approx(COSTS.pair / COSTS.token)


def test_noise_a_power_limit_and_a_stall_change_nothing():
    drift, rng = Drift(COSTS), random.Random(0)
    times = [SECONDS * rng.uniform(0.9, 1.3) for _ in range(3000)]
    times[2000] = 20
    assert not any(drift.observe(STEP, each) for each in times)
