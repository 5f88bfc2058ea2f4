"""Placement by what the index and the estimates say about a prefix, and by what each tier costs."""

import pytest

from kvbaton.scheduler.routing.fleet import Visit
from kvbaton.scheduler.routing.placement import Miss
from kvbaton.scheduler.routing.prefixes import LAG_SECONDS, IndexAnswer, Reach
from tests.scheduler.test_placement import Bench, member, need

PROMPT = list(range(4200))  # 65 blocks, and 16 in the index
ALL = 4096
LATER = 10 * LAG_SECONDS


def worker(name, *, host=0.08, disk=0.5, peer=1.5, **fields):
    costs = {"pool": 0, "host": host, "disk": disk, "peer": peer}
    return member(name, tiers=[{"name": tier, "cost": cost} for tier, cost in costs.items()], **fields)


def asked(bench, tokens=PROMPT, *, at=LATER, others=0, covers=None, fields=None, **holders):
    reaches = {name: Reach(*reach) for name, reach in holders.items()}
    answer = IndexAnswer(at, reaches, others, bench.fleet.workers if covers is None else covers)
    return need(tokens, answer=answer, **fields or {})


def choose(bench, wanted):
    return bench.placer.place(wanted, bench.fleet.groups({}), rooms=True)


def source(choice):
    return choice.source and (choice.source.worker.incarnation, choice.source.reach.host)


def serve(bench, tokens=PROMPT, output=()):
    """A whole request, which ends at time 0."""
    choice = choose(bench, need(tokens))
    choice.end_prefill(0.0)
    choice.end(0.0)
    choice.decode.remember(need([*tokens, *output]).blocks, Visit(computed=True, ended=0.0))
    return choice


@pytest.mark.parametrize(
    ("reach", "disk", "queued", "winner"),
    [
        ((ALL, ALL, ALL), 0.5, 8000, "u2"),
        ((0, ALL, ALL), 0.5, 8000, "u1"),
        ((0, ALL, ALL), 0.5, 7000, "u2"),
        ((0, 0, ALL), 0.5, 5000, "u1"),
        ((0, 0, ALL), 0.5, 4000, "u2"),
        ((0, 0, ALL), 1.2, 1, "u1"),
    ],
)
def test_a_slower_tier_is_worth_a_shorter_queue(reach, disk, queued, winner):
    bench = Bench(worker("u1"), worker("u2", disk=disk, prefill_tokens=queued))
    assert bench.place(asked(bench, u2=reach)) == (None, winner)


def test_a_load_takes_pages_of_the_pool_and_little_of_the_queue():
    bench = Bench(worker("u1", running=1, kv_tokens=13_000))
    assert choose(bench, asked(bench, u1=(0, ALL, ALL))) is Miss.BUSY
    assert choose(bench, asked(bench, u1=(ALL, ALL, ALL))).generating.kv_tokens == 104 + 49
    bench = Bench(worker("u1", host=0.25))
    choice = choose(bench, asked(bench, u1=(0, ALL, ALL)))
    assert (choice.generating.kv_tokens, choice.prefilling.prefill_tokens) == (4200 + 49, 104 + ALL // 4)


@pytest.mark.parametrize(
    ("answer", "winner"),
    [
        ({}, "u2"),
        ({"at": LAG_SECONDS / 2}, "u1"),  # the index cannot know yet
        ({"covers": {"u2"}}, "u1"),  # it has restarted, and u1 has not registered again
        ({"others": 2048}, "u1"),  # too many hold that much to list them all
    ],
)
def test_an_estimate_gives_way_to_the_index_where_that_can_know(answer, winner):
    bench = Bench("u1", "u2")
    assert serve(bench).decode.incarnation == "u1"
    assert bench.place(asked(bench, u2=(256, 256, 256), **answer)) == (None, winner)


def test_a_request_in_flight_draws_its_like_but_is_no_source_until_it_is_computed():
    bench = Bench("p1", "p2", "d1")
    first = choose(bench, asked(bench))
    second = choose(bench, asked(bench))
    assert (second.prefill, second.source) == (first.prefill, None)
    elsewhere = asked(bench, fields={"suspects": frozenset({"p1"})})
    assert source(choose(bench, elsewhere)) is None

    bench = Bench("p1", "p2", "d1")
    choose(bench, asked(bench)).end_prefill(0.0)
    choice = choose(bench, asked(bench, fields={"avoid": frozenset({"p1"})}))
    assert (choice.prefill.incarnation, source(choice)) == ("p2", ("d1", 4160))


def test_an_aborted_request_is_no_source():
    bench = Bench("p1", "p2", "d1")
    choose(bench, need(PROMPT)).end(0.0)
    assert source(choose(bench, need(PROMPT, avoid=frozenset({"p1"})))) is None


@pytest.mark.parametrize("answer", [None, {"at": 0.1}, {"p1": (ALL,) * 3, "d1": (4352,) * 3}])
def test_prefill_reads_what_decode_generated_in_the_last_turn(answer):
    bench, output = Bench("p1", "d1"), [7] * 300
    assert serve(bench, output=output).source is None
    turn = [*PROMPT, *output, *[8] * 500]
    choice = choose(bench, need(turn) if answer is None else asked(bench, turn, **answer))
    assert (choice.prefill.incarnation, source(choice)) == ("p1", ("d1", 4480))
    assert source(choose(bench, need(turn))) is None


@pytest.mark.parametrize(("peer", "winner"), [(0.02, "u2"), (1.5, "u1")])
def test_an_empty_worker_gets_traffic_and_starts_warm_if_it_can_read_quickly(peer, winner):
    bench = Bench(worker("u1", running=3), worker("u2", peer=peer))
    choice = choose(bench, asked(bench, u1=(ALL, ALL, ALL)))
    assert (choice.decode.incarnation, source(choice)) == (winner, ("u1", ALL) if winner == "u2" else None)


def test_a_decode_worker_keeps_its_conversations_however_quick_its_peers_are():
    bench = Bench("p1", worker("d1", running=3), worker("d2", peer=0.02))
    assert bench.place(asked(bench, d1=(ALL, ALL, ALL))) == ("p1", "d1")


def test_who_may_be_a_source():
    def named(holder, reach=(0, ALL, ALL), own=(0, 0, 0), reader=None, **fields):
        bench = Bench(reader or worker("u1"), holder)
        wanted = asked(bench, fields=fields, u1=own, **{holder.peer.id: reach})
        group = next(each for each in bench.fleet.groups({}) if "u1" in each.generating.workers)
        return source(bench.placer.place(wanted, [group], rooms=True))

    draining = worker("u2", state="DRAINING")
    assert named(draining) == ("u2", ALL)
    assert named(worker("p2")) == ("p2", ALL)
    assert named(draining, avoid=frozenset({"u2"})) is None
    assert named(draining, migration=True) is None
    assert named(draining, reach=(0, 0, ALL)) is None
    assert named(draining, own=(256, ALL, ALL)) is None
    assert named(draining, own=(0, 0, ALL)) is None
    assert named(draining, own=(0, 0, ALL), reader=worker("u1", peer=0.02)) == ("u2", ALL)
    assert named(worker("u2", state="RELEASED")) is None
    assert named(worker("u2", page_size=32)) is None


def test_of_equal_sources_the_one_in_the_same_pod_is_named():
    reader, partner = worker("p1"), worker("d2", running=5)
    reader.peer.id, partner.peer.id = "pod/prefill", "pod/decode"
    bench = Bench(reader, worker("d1"), partner)
    assert source(choose(bench, asked(bench, d1=(ALL,) * 3, d2=(ALL,) * 3))) == ("d2", ALL)


def test_decode_computes_a_short_tail_after_a_prefix_in_its_host_memory():
    for reach, placed in (((0, ALL, ALL), (None, "d1")), ((0, 3840, ALL), ("p1", "d1"))):
        bench = Bench("p1", worker("d1"), local=32)
        assert bench.place(asked(bench, d1=reach)) == placed


def test_the_index_finds_the_holder_in_a_large_fleet_and_one_that_has_left_is_passed_over():
    bench = Bench(*(f"u{index}" for index in range(500)))
    wanted = asked(bench, gone=(ALL,) * 3, u321=(0, 2048, 2048))
    choice = choose(bench, wanted)
    assert (choice.decode.incarnation, choice.source) == ("u321", None)
