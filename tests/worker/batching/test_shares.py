"""How a worker divides its steps among tenants, under the costs of an 8B model on an H100."""

from collections import Counter

import pytest

from kvbaton.cluster.fair_share import MEMORY_SECONDS
from kvbaton.worker.batching.scheduler import ModelRunnerOutput
from kvbaton.worker.protocol.sequence import SequenceState
from tests.worker.batching.scheduling import Bench
from tests.worker.batching.test_pacing import COSTS, new_bench, seconds


class Timed:
    def __init__(self, bench=None):
        self.bench, self.now, self.tokens = bench or new_bench(), 0.0, Counter()

    def step(self):
        scheduler = self.bench.scheduler
        step, batch = scheduler.schedule(), scheduler.in_flight[0]
        self.now += COSTS.step_seconds(1) + seconds(step)
        scheduler.shares.charge(batch.sequences, step.rows, self.now)
        for sequence, row in zip(batch.sequences, step.rows, strict=True):
            self.tokens[sequence.request.tenant] += row.size
        for sequence in scheduler.update_from_output(
            ModelRunnerOutput([1] * len(step.rows), [], [])
        ).new_tokens:
            if sequence.state is SequenceState.FINISHED:
                scheduler.remove(sequence)
        return step

    def run(self, duration):
        end = self.now + duration
        while self.now < end:
            self.step()

    def flood(self, tenant="flood", length=1000, count=300, answer=1, **fields):
        for _ in range(count):
            self.bench.add(length, answer, tenant=tenant, **fields)

    def ttft(self, length, **fields):
        sequence, began = self.bench.add(length, 1, **fields), self.now
        while not sequence.num_output_tokens:
            self.step()
        return self.now - began


@pytest.mark.parametrize("length", [100, 3000, 16_000])
def test_a_light_tenants_prompt_goes_before_shorter_older_and_more_urgent_ones(length):
    alone, timed = Timed().ttft(length, tenant="quiet"), Timed()
    timed.flood(length=50, count=30, answer=500)
    timed.flood(priority=5)
    timed.run(2)
    assert timed.ttft(length, tenant="quiet") < 1.25 * alone + 0.01
    assert timed.ttft(length + 1000, tenant="flood", priority=5) > 1


def test_steps_are_short_only_while_another_tenant_has_been_seen():
    timed = Timed()
    timed.flood()
    timed.run(1)
    longest = len(timed.step().tokens)
    timed.ttft(10, tenant="quiet")
    assert 512 < len(timed.step().tokens) < longest / 3
    timed.now += MEMORY_SECONDS
    timed.run(0.1)
    assert len(timed.step().tokens) == longest


def test_two_floods_share_the_prefill_by_weight_whatever_their_lengths():
    timed = Timed()
    timed.flood("short", 2000, 200)
    timed.flood("long", 100_000, 4, weight=3)
    timed.run(6)
    assert timed.tokens["long"] / timed.tokens["short"] == pytest.approx(3, rel=0.2)


def test_a_heavy_tenants_sequence_is_preempted_before_a_light_ones():
    timed = Timed(Bench(40))
    heavy = [timed.bench.add(30, 100, tenant="flood", priority=9) for _ in range(4)]
    light = timed.bench.add(4, 100, tenant="quiet")
    while not timed.bench.scheduler.num_preemptions:
        timed.step()
    assert heavy[-1].num_preemptions and not light.num_preemptions
