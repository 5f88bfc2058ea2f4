"""Holds the simulated worker to the real batch scheduler, which runs on a virtual clock with the same costs."""

import statistics

import pytest
from msgspec.structs import replace

from kvbaton.cluster.step_costs import Streams
from kvbaton.loadgen import Lognormal, Workload
from kvbaton.loadgen.plan import plan
from kvbaton.planner.clock import Clock
from kvbaton.planner.mesh import FRONT_SECONDS, simulate
from kvbaton.worker.batching.batch_builder import Limits
from kvbaton.worker.batching.scheduler import ModelRunnerOutput, Scheduler
from kvbaton.worker.batching.side_by_side import SideBySideBuilder
from kvbaton.worker.kvcache.manager import KVCacheManager
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.protocol.sequence import SequenceState
from tests.planner.simulated import COSTS, DIVISIONS, deploy
from tests.worker.batching.scheduling import new_sequence


def seconds_of(step, costs, aside):
    """`aside` has the divisions of the steps that are aside now."""
    prompts, streams = [row for row in step.rows if row.size > 1], [row for row in step.rows if row.size == 1]
    pairs, context = (
        sum(row.size * (row.start + row.size / 2) for row in prompts),
        sum(row.start + 1 for row in streams),
    )
    if step.aside:
        tokens = len(step.tokens) + -len(step.tokens) % aside[-1].tile
        return (costs.token * tokens + costs.pair * pairs) / aside[-1].prefill_speed
    if aside and streams:
        return aside[0].decode_seconds(Streams(len(streams), context))
    return costs.step_seconds(len(step.tokens), pairs, context) if step.rows else 0


class RealWorker:
    """The engine's loop around the real scheduler. A step ends when its costs say."""

    def __init__(self, deployment):
        spec, self.clock, self.costs = deployment.worker, Clock(), deployment.worker.costs
        cache = RadixCache(spec.kv_tokens // 16, KVCacheSpec(16))
        kv = KVCacheManager(
            cache, [], num_slots=spec.max_running, reserve_tokens=spec.reserve_tokens, snapshot_spacing=64
        )
        self.scheduler = Scheduler(
            kv, SideBySideBuilder(kv, Limits(spec.chunk_tokens, pacing=deployment.pacing))
        )
        self.in_flight = self.ends = self.aside_ends = self.steps_aside = 0
        self.times = {}  # of each sequence: its arrival, and its tokens

    def run(self, requests):
        """The TTFT and TPOT of each."""
        for number, each in enumerate(requests):
            self.clock.at(each.at, self.add, new_sequence([number] * each.input_tokens, each.output_tokens))
        self.clock.run()
        return [(first - sent, (rest[-1] - first) / len(rest)) for sent, first, *rest in self.times.values()]

    def add(self, sequence):
        self.times[sequence] = [self.clock.now]
        self.scheduler.add(sequence)
        self.schedule()

    def schedule(self):
        scheduler, divisions = self.scheduler, {each.decode_sms: each for each in self.costs.divisions}
        while self.in_flight < 2 and (step := scheduler.schedule()):
            seconds = seconds_of(step, self.costs, [divisions[each.step.aside] for each in scheduler.aside])
            starts = max(self.clock.now, self.ends)
            if step.aside:
                self.aside_ends = max(starts, self.aside_ends) + seconds
                self.steps_aside += 1
                self.clock.at(self.aside_ends, self.end_aside, scheduler.aside[-1])
            else:
                self.ends, self.in_flight = starts + seconds, self.in_flight + bool(seconds)
                self.clock.at(self.ends, self.end_step, seconds)

    def end_aside(self, batch):
        batch.computed = True
        self.schedule()

    def end_step(self, seconds):
        self.in_flight -= bool(seconds)
        output = ModelRunnerOutput([0] * len(self.scheduler.in_flight[0].step.rows), [], [])
        for sequence in self.scheduler.update_from_output(output, seconds).new_tokens:
            self.times[sequence].append(self.clock.now)
            if sequence.state is SequenceState.FINISHED:
                self.scheduler.remove(sequence)
        self.schedule()


def both(deployment, rate):
    lengths = {"input_tokens": Lognormal(1000, 1.0), "output_tokens": Lognormal(100, 0.6)}
    requests = plan(Workload(rate=rate, requests=120, seed=1, **lengths), 16000).requests
    latencies = simulate(deployment, requests).latencies
    simulated = [(ttft - FRONT_SECONDS, tpot) for _, (ttft, tpot) in sorted(latencies.items())]
    real = (worker := RealWorker(deployment)).run(requests)
    assert bool(worker.steps_aside) == bool(deployment.worker.costs.divisions)
    return simulated, real


@pytest.mark.parametrize(
    ("rate", "tpot_ms", "divisions"),
    [
        (2, None, ()),
        (15, None, ()),
        (15, 25, ()),
        (40, 15, ()),
        (15, None, DIVISIONS),
        (15, 25, DIVISIONS),
        (40, 15, DIVISIONS),
    ],
)
def test_each_request_takes_as_long_as_with_the_real_batch_scheduler(rate, tpot_ms, divisions):
    simulated, real = both(deploy(tpot_ms=tpot_ms, costs=replace(COSTS, divisions=divisions)), rate)
    for ours, theirs in zip(simulated, real, strict=True):
        assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("limit", [{"kv_tokens": 20_000}, {"max_running": 8}])
def test_requests_wait_as_long_for_a_full_worker(limit):
    """They wait at the scheduler, and the real ones in the worker's own queue, so only the means agree."""
    simulated, real = both(deploy(**limit), 20)
    assert statistics.fmean(ttft for ttft, _ in real) > 0.5
    for ours, theirs in zip(zip(*simulated, strict=True), zip(*real, strict=True), strict=True):
        assert statistics.fmean(ours) == pytest.approx(statistics.fmean(theirs), rel=0.15)
