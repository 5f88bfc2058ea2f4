"""Which requests are refused for the latency targets."""

import pytest

from kvbaton.cluster.step_costs import Streams
from kvbaton.scheduler.routing.placement import Choice, Miss
from tests.scheduler.test_placement import member
from tests.scheduler.timed import COSTS, Timed, worker

TARGETS = {"ttft_ms": 1000, "tpot_ms": 25}


def placed(result):
    return isinstance(result, Choice)


def overloaded(*members, **options):
    """Until it has begun to refuse."""
    bench = Timed(*members or ["u1"], **TARGETS | options)
    assert Miss.LATE in [bench.ask(4000) for _ in range(40)]
    return bench


def test_a_burst_is_refused_once_its_prompts_fill_the_target():
    bench = Timed("u1", **TARGETS)
    results = [bench.ask(1000) for _ in range(100)]
    admitted = sum(map(placed, results))
    assert results[admitted:] == [Miss.LATE] * (100 - admitted)
    assert 0.5 < admitted * COSTS.prompt_seconds(0, 1000) < 1


def test_a_short_prompt_gets_past_an_overload_of_long_ones():
    bench = overloaded()
    assert placed(bench.ask(500))
    assert bench.ask(8000) is Miss.LATE


@pytest.mark.parametrize(
    "bench",
    [Timed("u1"), Timed(member("u1", pages=23_000, max_running=256), **TARGETS)],
    ids=["no targets", "no costs"],
)
def test_nothing_is_refused_without_targets_or_step_costs(bench):
    assert all(placed(bench.ask(4000)) for _ in range(60))


def test_a_prompt_that_cannot_meet_the_target_is_served_while_there_is_room():
    bench = Timed("u1", **TARGETS)
    assert COSTS.prompt_seconds(0, 32_000) > 1
    assert placed(bench.ask(500)) and placed(bench.ask(32_000)) and placed(bench.ask(32_000))
    bench = overloaded()
    assert bench.ask(32_000) is Miss.LATE
    bench.end()
    assert placed(bench.ask(32_000))


def test_steady_overload_sheds_a_long_prompt_that_later_short_ones_would_hold_up():
    def long_prompt_at(rate):
        bench = Timed("u1", **TARGETS)
        for _ in range(100):
            bench.end(*(bench.send(1000) for _ in range(rate // 10)))
            bench.wait(0.1)
        bench.send(100)
        return bench.ask(16_000)

    assert placed(long_prompt_at(10))
    assert long_prompt_at(50) is Miss.LATE


def test_prompts_that_another_scheduler_has_placed_count():
    bench = Timed("u1", **TARGETS)
    bench.report("u1", load={"running": 60, "prefill_tokens": 240_000})
    bench.end(*(bench.send(100) for _ in range(100)))
    bench.wait(1)
    assert bench.ask(4000) is Miss.LATE


@pytest.mark.parametrize("kind", ["patient", "pinned", "call", "migration"])
def test_a_retry_a_stream_and_a_part_of_a_call_are_never_refused(kind):
    bench = overloaded()
    begun = {"pinned": bench.fleet.groups({})[0].id}
    options = {"pinned": begun, "migration": begun | {"migration": True}}.get(kind, {kind: True})
    assert placed(bench.ask(8000, **options))


def test_a_higher_priority_is_refused_only_once_it_is_half_of_the_work():
    bench = overloaded()
    assert placed(bench.ask(32_000, priority=1))  # which is late even alone
    assert bench.ask(100) is Miss.LATE
    assert bench.ask(32_000, priority=1) is Miss.LATE


def test_a_trickle_of_low_priority_leaves_admission_as_it_is():
    def results(trickle):
        bench = Timed("u1", **TARGETS)
        assert all(placed(bench.ask(20, priority=-1)) for _ in range(trickle))
        return [bench.ask(4000) is Miss.LATE for _ in range(30)]

    assert sum(results(1)) >= sum(results(0)) > 20


def test_a_client_that_sends_one_at_a_time_is_never_refused_though_heartbeats_lag():
    bench = Timed("u1", ttft_ms=50)
    for _ in range(60):
        ticket = bench.send(8000)
        assert placed(bench.results[ticket])
        bench.wait(0.17)
        bench.end(ticket)
        bench.report("u1", load={"running": 1})


def test_a_prompt_that_waits_for_memory_holds_up_no_shorter_one_and_is_refused_at_its_target():
    bench = Timed(worker("u1", pages=1000), **TARGETS)
    bench.send(9000)
    large = bench.send(9000)
    bench.wait(0.5)
    assert placed(bench.ask(1000)) and large not in bench.results
    bench.wait(0.7)
    assert bench.results[large] is Miss.LATE and not len(bench.queue)


def test_length_does_not_outweigh_priority_in_the_queue():
    bench = Timed(worker("u1", max_running=1), ttft_ms=20_000)
    running, short, urgent = bench.send(10), bench.send(10), bench.send(100_000, priority=1)
    bench.end(running)
    bench.wait(0.1)
    assert placed(bench.results[urgent]) and short not in bench.results


def test_streams_are_admitted_up_to_the_tpot_target_unless_even_one_would_miss_it():
    def streams(tpot_ms):
        bench = Timed("u1", tpot_ms=tpot_ms)
        return sum(placed(bench.ask(2000, 2)) for _ in range(100))

    count = streams(10)
    assert 0.009 < COSTS.decode_seconds(Streams(count, 2000 * count)) < 0.010
    assert streams(3) == 100


@pytest.mark.parametrize("state", ["PAUSED", "UPDATING"])
def test_a_pause_holds_requests_past_the_target(state):
    bench = Timed(worker("u1", state=state), **TARGETS)
    tickets = [bench.send(4000) for _ in range(40)]
    bench.wait(10)
    bench.report("u1", state="WORKER_STATE_READY")
    bench.wait(0.1)
    assert all(placed(bench.results[each]) for each in tickets)
