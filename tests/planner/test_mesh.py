"""The simulated mesh, in cases that can be worked out by hand."""

import pytest

from kvbaton.loadgen import Lognormal, Request, Targets, Workload
from kvbaton.loadgen.plan import plan
from kvbaton.planner.deployment import Deployment, Layout
from kvbaton.planner.goodput import find_goodput, run_trial
from kvbaton.planner.mesh import FRONT_SECONDS, ROOM_SECONDS, Mesh, simulate
from kvbaton.planner.profile import read_profile
from kvbaton.planner.traffic import overlay
from kvbaton.planner.workers import measured_worker
from tests.planner.simulated import COSTS, SPLIT, deploy

MIXED = {"input_tokens": Lognormal(1000, 1.0), "output_tokens": Lognormal(50, 0.6), "seed": 0}


def turn(at, blocks, output=2, session=None):
    return Request(at, 512 * len(blocks) + 10, output, list(blocks), 512, session)


def test_a_lone_request_takes_the_sum_of_its_steps():
    ((ttft, tpot),) = simulate(deploy(), [Request(0, 256, 1001)]).latencies.values()
    assert ttft == pytest.approx(0.008 + 1e-9 * 256**2 / 2 + FRONT_SECONDS)
    assert tpot == pytest.approx(0.005 + 5e-8 * (256 + 500.5))


def test_a_handoff_delays_the_second_token_and_transfers_share_the_link():
    one = 256 * 100_000 / 1e8
    ((ttft, gap),) = simulate(deploy(SPLIT, link=1e8), [Request(0, 256, 2)]).latencies.values()
    assert ttft < 0.02
    assert gap == pytest.approx(one + ROOM_SECONDS + COSTS.step_seconds(1, context=257))
    outcome = simulate(deploy(Layout(prefill=3, decode=1), link=1e8), [Request(0, 256, 2)] * 3)
    assert outcome.handoffs == 3
    assert sorted(gap for _, gap in outcome.latencies.values()) == pytest.approx(
        [one, 2 * one, 3 * one], abs=0.02
    )


@pytest.mark.parametrize(("host_tokens", "cached"), [(0, 0), (20_000, 4096)])
def test_an_evicted_prefix_comes_back_only_from_host_memory(host_tokens, cached):
    requests = [turn(0, range(8)), turn(1, range(100, 115)), turn(2, range(9))]
    assert simulate(deploy(kv_tokens=7700, host_tokens=host_tokens), requests).cached_tokens == cached


def test_a_turn_goes_to_the_worker_that_has_its_history():
    requests = [
        turn(at, range(100 * chat, 100 * chat + 8 + at)) for at in (0, 1) for chat in (3, 1, 2, 0)[at:]
    ]
    assert simulate(deploy(Layout(unified=5), link=1e8), requests).cached_tokens == 3 * 4096


def test_a_turn_waits_for_the_one_before_it():
    outcome = simulate(deploy(), [turn(0, [1], 201, "chat"), turn(0.1, [1, 2], 2, "chat")])
    assert outcome.last_sent == pytest.approx(1.0, abs=0.05)
    assert outcome.latencies[1][0] < 0.05


@pytest.mark.parametrize("layout", [Layout(unified=3), Layout(0, 1, 2), Layout(0, 1, 2, adaptive=True)])
def test_under_overload_every_request_ends_and_nothing_stays_held(layout):
    trace = [turn(at / 100, range(at % 7 * 50, at % 7 * 50 + at % 11), 1 + at % 90) for at in range(300)]
    deployment = deploy(layout, link=2e9, ttft_ms=300, tpot_ms=20, kv_tokens=12_000, host_tokens=4000)
    outcome = (mesh := Mesh(deployment, trace, 0)).run()
    assert len(outcome.latencies) + outcome.refused == 300
    assert outcome.cached_tokens
    for worker in mesh._workers.values():
        load = worker.heartbeat().load
        assert (load.kv_tokens, load.prefill_tokens, load.streams, load.stream_tokens) == (0, 0, 0, 0)


def test_long_prompts_with_short_answers_do_as_well_adaptive_as_in_their_best_split():
    """Their streams are promised for longer than they run, so they need more decode workers than their tokens say."""
    card = read_profile("h100")
    worker = measured_worker(card.measurements[0], card)
    lengths = {"input_tokens": Lognormal(10_000, 0.4), "output_tokens": Lognormal(50, 0.4)}
    load = Workload(rate=18, requests=800, seed=0, **lengths)
    fixed, adaptive = (
        run_trial(Deployment(worker, Layout(0, 5, 3, adaptive=each), Targets(2000, 10), 25e9), load)
        for each in (False, True)
    )
    assert 0.85 < fixed.attainment < adaptive.attainment + 0.02


def test_the_goodput_lies_between_a_rate_that_passes_and_one_that_misses():
    deployment = deploy(ttft_ms=500, tpot_ms=20)
    found = find_goodput(deployment, Workload(rate=8, **MIXED), seconds=10)
    rate = found.requests_per_second
    requests = plan(Workload(requests=round(10 * rate), **MIXED), None).requests
    ceiling = len(requests) / sum(COSTS.prompt_seconds(0, each.input_tokens) for each in requests)
    assert found.bracketed
    assert ceiling / 3 < rate < 1.2 * ceiling
    for factor, passes in ((0.7, True), (1.4, False)):
        load = Workload(rate=factor * rate, requests=round(10 * factor * rate), **MIXED)
        assert run_trial(deployment, load).passed == passes


def test_copies_of_a_trace_share_no_block_and_no_session():
    trace = [turn(at, range(at + 1), session="chat") for at in range(4)]
    copies = overlay(trace, 3, 4)
    assert len({block for each in copies for block in each.blocks}) == 3 * 4
    assert len({each.session for each in copies}) == 3
    assert len({each.at for each in copies}) == len(copies) == 12
