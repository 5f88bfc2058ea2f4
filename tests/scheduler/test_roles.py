"""How --adaptive-roles follows the mix of traffic."""

from collections import Counter

import pytest

from kvbaton.cluster.prefix_hash import block_hashes
from kvbaton.cluster.roles import role_name
from tests.scheduler.timed import SLOW, Timed, worker

TIGHT = {"ttft_ms": 1000, "tpot_ms": 8}
PROMPTS, ANSWERS = (8000, 100), (500, 1000)  # the lengths of two kinds of traffic
UNIFIED = [f"u{at}" for at in range(8)]


def run(seconds, *traffic):
    """Each scheduler gets its own lengths, and all see the same workers. Returns how many roles changed."""
    changed = 0
    for _ in range(10 * seconds):
        for bench, lengths in traffic:
            bench.end(bench.send(*lengths))
            bench.wait(0.1)
        for bench, _ in traffic:
            while bench.changes:
                view, role = bench.changes.pop()
                changed += role != bench.fleet.workers[view.incarnation].member.role
                for each, _ in traffic:
                    each.report(view.incarnation, role=role)
    return changed


def roles(bench):
    return Counter(role_name(each.member.role) for each in bench.fleet.workers.values())


def test_roles_follow_the_mix_in_seconds_and_then_stay():
    bench = Timed(*UNIFIED, **TIGHT)
    run(5, (bench, PROMPTS))
    assert roles(bench).keys() == {"prefill", "decode"} and 4 <= roles(bench)["prefill"] <= 6
    assert run(20, (bench, PROMPTS)) == 0
    run(12, (bench, ANSWERS))
    assert roles(bench)["prefill"] <= 3
    run(12, (bench, ANSWERS))
    assert roles(bench) == {"unified": 8}
    assert run(20, (bench, ANSWERS)) == 0


def test_a_loose_tpot_target_and_a_slow_link_each_make_all_workers_unified():
    loose = Timed("p1", "p2", "d1", "d2", ttft_ms=5000, tpot_ms=50)
    slow = Timed(*(worker(each, SLOW) for each in ("p1", "p2", "d1", "d2")), **TIGHT)
    for bench in (loose, slow):
        run(6, (bench, PROMPTS))
        assert roles(bench) == {"unified": 4}


@pytest.mark.parametrize("options", [{}, TIGHT | {"adaptive_roles": False}, TIGHT | {"handoff": "always"}])
def test_roles_stay_without_a_target_or_the_setting(options):
    assert run(6, (Timed(*UNIFIED, **options), PROMPTS)) == 0


def test_a_worker_whose_role_is_fixed_keeps_it():
    fixed = worker("p1")
    fixed.fixed_role = True
    bench = Timed(fixed, "p2", "d1", "d2", **TIGHT)
    run(6, (bench, ANSWERS))
    assert roles(bench) == {"prefill": 1, "decode": 3} and bench.fleet.workers["p1"].member == fixed


def test_replicas_that_agree_change_no_more_than_one_does():
    alone, first, second = (Timed(*UNIFIED, **TIGHT) for _ in range(3))
    assert run(10, (first, PROMPTS), (second, PROMPTS)) == run(10, (alone, PROMPTS)) == 8
    assert roles(first) == roles(alone)


def test_replicas_that_disagree_change_the_roles_at_most_twice_a_minute():
    first, second = (Timed(*UNIFIED, **TIGHT) for _ in range(2))
    assert 8 <= run(60, (first, PROMPTS), (second, ANSWERS)) <= 16


def test_a_worker_keeps_its_prefixes_and_its_load_when_its_role_changes():
    bench, blocks = Timed("u1", "u2"), block_hashes("", range(3000))
    assert bench.ask(3000, blocks=blocks).decode.incarnation == "u1"
    bench.report("u1", role="ROLE_PREFILL")
    (group,) = bench.fleet.groups({})
    assert [(each.incarnation, each.requests) for each in group.prefill.best_holders(blocks)] == [("u1", 1)]
    assert [each.incarnation for each in group.generating.ready] == ["u2"] and not group.generating.holders
    bench.end()
    bench.fleet.remove("u1")
    assert not group.prefill.holders
