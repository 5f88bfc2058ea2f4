"""When --handoff auto splits a request."""

import random

import pytest

from kvbaton.cluster.prefix_hash import block_hashes
from kvbaton.scheduler.routing.candidates import Reason
from tests.scheduler.test_placement import member
from tests.scheduler.timed import FAST, SLOW, Timed, worker

BUSY = {"running": 30, "streams": 30, "stream_tokens": 60_000}


def where(choice):
    return choice.prefill and choice.prefill.incarnation, choice.decode.incarnation, choice.reason


def test_a_long_prompt_is_kept_from_running_streams_but_an_idle_decode_worker_computes_it():
    assert where(Timed("p1", worker("d1", **BUSY)).ask(4000)) == ("p1", "d1", Reason.PAYS)
    assert where(Timed("p1", "d1").ask(4000)) == (None, "d1", Reason.LOCAL)


def test_always_and_workers_without_costs_split_every_request():
    for bench in (Timed("p1", worker("d1", SLOW), handoff="always"), Timed(member("p1"), member("d1"))):
        assert where(bench.ask(10)) == ("p1", "d1", Reason.ROLES)


@pytest.mark.parametrize("targets", [{}, {"ttft_ms": 1000, "tpot_ms": 25}])
def test_a_short_turn_on_a_cached_history_stays_on_decode(targets):
    def turn(tokens):
        bench, history = Timed("p1", worker("d1", **BUSY), **targets), list(range(20_000))
        bench.end(bench.send(20_000, blocks=block_hashes("", history)))
        return bench.ask(20_000 + tokens, blocks=block_hashes("", history + [7] * tokens))

    assert where(turn(600)) == (None, "d1", Reason.LOCAL)
    assert where(turn(6000)) == ("p1", "d1", Reason.PAYS)


def test_a_long_queue_for_prefill_sends_a_prompt_to_decode():
    def place(queued):
        prefill = worker("p1", running=queued, prefill_tokens=4000 * queued)
        return where(Timed(prefill, worker("d1", **BUSY), tpot_ms=25).ask(4000))

    assert place(0) == ("p1", "d1", Reason.PAYS)
    assert place(10) == (None, "d1", Reason.LOCAL)


def test_handoffs_share_a_link():
    """Eight prefill workers compute at once, and all send to one decode worker."""

    def splits(link):
        bench = Timed(*(worker(f"p{at}", link) for at in range(8)), worker("d1", link, **BUSY), tpot_ms=25)
        return sum(bool(bench.ask(4000).prefill) for _ in range(8))

    assert splits(1e12) == 8 and 0 < splits(8e9) < 8


@pytest.mark.parametrize("targets", [{}, {"ttft_ms": 1000, "tpot_ms": 25}])
def test_over_a_slow_link_a_split_fleet_places_just_as_a_unified_one(targets):
    def run(names):
        bench, rng, log = Timed(*(worker(each, SLOW) for each in names), **targets), random.Random(0), []
        for _ in range(600):
            result = bench.ask(rng.randint(10, 9000), rng.choice([1, 5, 300]))
            log.append(
                (result.prefill, result.prompt, result.decode.requests)
                if hasattr(result, "decode")
                else result
            )
            if len(bench.results) > 150:
                bench.end(next(iter(bench.results)))
        return log

    assert run(["p1", "p2", "d3", "d4"]) == run(["u1", "u2", "u3", "u4"])


def test_a_pair_splits_over_its_own_link_while_other_workers_do_not():
    def place(decode_id):
        prefill, decode = worker("p1", SLOW), worker("d1", SLOW, **BUSY)
        prefill.peer.id, decode.peer.id, decode.pair_link_speed = "pod/prefill", decode_id, FAST
        return where(Timed(prefill, decode).ask(4000))

    assert place("pod/decode") == ("p1", "d1", Reason.PAYS)
    assert place("other/decode") == (None, "p1", Reason.SLOW_LINK)


def test_a_prefill_worker_with_pipeline_stages_takes_no_whole_request():
    prefill = worker("p1", SLOW)
    prefill.peer.pp = 2
    assert where(Timed(prefill, worker("d1", SLOW, **BUSY)).ask(4000)) == (None, "d1", Reason.SLOW_LINK)


def test_local_prefill_tokens_overrules_the_choice():
    choice = Timed("p1", worker("d1", **BUSY), local=5000).ask(4000)
    assert (choice.prefill, choice.max_uncached_tokens) == (None, 5000)


def test_an_answer_too_short_to_make_up_for_the_handoff_is_not_split():
    assert where(Timed("p1", worker("d1", **BUSY), tpot_ms=25).ask(4000, 2)) == (
        None,
        "p1",
        Reason.SHORT_ANSWER,
    )


def test_a_prompt_on_the_decode_worker_does_not_keep_the_next_short_answer_from_being_split():
    decode = worker("d1", running=2, streams=1, stream_tokens=500, prefill_tokens=1000)
    bench = Timed("p1", decode, ttft_ms=2000, tpot_ms=10)
    assert where(bench.ask(12_000, 30)) == ("p1", "d1", Reason.PAYS)


def test_a_stream_that_must_make_up_for_its_handoff_keeps_prompts_off_its_worker():
    def after(new_tokens):
        bench = Timed("p1", worker("d1", running=1, streams=1, stream_tokens=500), ttft_ms=2000, tpot_ms=10)
        assert where(bench.ask(12_000, new_tokens)) == ("p1", "d1", Reason.PAYS)
        return where(bench.ask(2000, 500)), where(bench.ask(2000, 2))

    assert after(500) == ((None, "d1", Reason.LOCAL), (None, "d1", Reason.SHORT_ANSWER))
    assert after(30) == (("p1", "d1", Reason.PAYS), (None, "p1", Reason.SHORT_ANSWER))


def test_with_targets_a_prefill_worker_decodes_rather_than_let_a_request_be_refused():
    bench = Timed("p1", worker("d1", max_running=30, **BUSY), ttft_ms=1000)
    ticket = bench.send(4000)
    assert ticket not in bench.results
    bench.wait(0.5)
    assert where(bench.results[ticket]) == (None, "p1", Reason.ROLE_FULL)


def test_every_charge_is_released():
    bench, rng = Timed("p1", "p2", "d1", "d2", "u1", ttft_ms=1000, tpot_ms=25), random.Random(1)
    for _ in range(200):
        if (
            hasattr(choice := bench.ask(rng.randint(1, 9000), rng.choice([1, 2, 300])), "decode")
            and rng.random() < 0.7
        ):
            bench.router.end_prefill(choice, 0.0)
    assert any(each.link_seconds > 1e-3 for each in bench.fleet.workers.values())
    bench.end()
    for each in bench.fleet.workers.values():
        assert (any(each.own), each.prompts, each.link_seconds) == (False, [], pytest.approx(0))
