import pytest

from kvbaton.cluster.step_costs import StepCosts
from kvbaton.scaler.sizing import Sizing, Snapshot
from kvbaton.scaler.traffic import Traffic
from tests.scaler.closed_loop import COSTS, STEPS, attainment, member, settings, simulate


def traffic(requests, prompt=2000, answer=200, shed=0, cached=0):
    served = requests - shed
    offered = requests, requests * prompt, requests * prompt**2 / 2
    return Traffic(*offered, shed, served * prompt, served * cached, served * answer, served, served * answer)


def workers(new, members=None, queued=0, **changes):
    fleet = Snapshot(members or [member()], queued, 2000 * queued)
    return Sizing(settings(**changes), 10).workers(fleet, new, 1)


def test_the_fleet_grows_ahead_of_a_ramp_and_shrinks_when_it_ends():
    history = simulate(lambda now: 5 + now / 15 if now < 450 else 0, 570)
    assert attainment(history) > 0.99
    assert max(each["pods"] for each in history) in (4, 5)
    assert (history[-1]["pods"], history[-1]["signal"]) == (1, 0)


def test_overload_asks_for_about_the_fewest_workers_that_meet_the_targets():
    by_pods = {pods: simulate(lambda _: 50, 60, pods=pods, most=pods)[1:] for pods in (1, 3, 4)}
    assert attainment(by_pods[1]) < attainment(by_pods[3]) < 0.9 < attainment(by_pods[4])
    for history in by_pods.values():  # however much is refused; with the default headroom, 4 are 5
        assert history[-1]["signal"] == pytest.approx(5, rel=0.15)


@pytest.mark.parametrize("error", [2, None], ids=["costs that are half of the truth", "no costs"])
def test_refusals_bring_workers_where_the_costs_would_not(error):
    wrong = error and StepCosts(tuple((size, time / error) for size, time in STEPS), 0, COSTS.context / error)
    history = simulate(lambda _: 30, 135, reported=wrong)
    assert attainment(history[:3]) < 0.6 and attainment(history[-3:]) > 0.95


def test_the_need_follows_the_work_and_the_targets():
    usual = workers(traffic(50)).total
    assert workers(traffic(5000)).total == pytest.approx(100 * usual, rel=0.02)
    assert workers(traffic(50, shed=25)).total == pytest.approx(usual)
    assert workers(traffic(50), busy_percent=40).total == pytest.approx(2 * usual)
    assert workers(traffic(50, cached=1800)).total < usual / 2
    assert workers(traffic(50), tpot_ms=10).total > 1.2 * usual
    assert workers(traffic(50), ttft_ms=300).total > 1.2 * usual
    assert workers(traffic(50), tpot_ms=None).total < usual
    (twice := member()).dp = 2
    assert workers(traffic(50), [twice]).total == pytest.approx(usual / 2)


def test_a_target_that_no_fleet_could_meet_does_not_take_every_gpu():
    assert workers(traffic(1), ttft_ms=1, tpot_ms=1).total < 2


def test_full_pools_slow_streams_and_queues_are_demand_without_any_arrival():
    assert workers(Traffic(), [member(kv_tokens=23_000 * 16)]).total == 1.25
    assert workers(Traffic(), [member(None)], queued=512).total > 2.5
    assert workers(Traffic(), [member(streams=100, stream_tokens=300_000)], tpot_ms=10).total > 3


def test_where_roles_can_change_pods_follow_neither_the_roles_nor_the_mix():
    deployed = ["prefill", "decode", "decode", "decode"]
    before = (0, 0)
    for requests in range(0, 200, 3):
        needs = {
            workers(
                traffic(requests),
                [member(role=role or each, deployed=each) for each in deployed],
                prefill_share=0.25,
            )
            for role in (None, "prefill", "decode")
        }
        ((total, prefill, decode),) = needs
        assert prefill >= before[0] and decode >= before[1] and -0.1 <= prefill + decode - total < 1
        before = prefill, decode
    for mix in (traffic(400, prompt=8000, answer=1), traffic(400, prompt=10, answer=2000)):
        _, prefill, decode = workers(mix, prefill_share=0.25)
        assert decode / prefill == pytest.approx(3, rel=0.2)


def test_with_fixed_roles_each_follows_its_own_work():
    split = [member(role="prefill"), member(role="decode")]
    usual, prompts, answers = (
        workers(traffic(50, *each), split) for each in ((2000, 200), (4000, 50), (2000, 800))
    )
    assert prompts.prefill > 2 * usual.prefill and prompts.decode < usual.decode
    assert answers.prefill == usual.prefill and answers.decode > 4 * usual.decode
    blind = [member(None, "prefill"), member(None, "decode", running=200)]
    assert workers(traffic(30, shed=20), blind)[1:] == (0, 3 * 1.25)
