"""How the queue treats calls of many sequences, and sequences under which workers have died."""

import random
from collections import Counter

import pytest

from kvbaton.scheduler.queueing.fairness import IN_LINE
from kvbaton.scheduler.queueing.ticket import Ticket
from kvbaton.scheduler.routing.placement import Choice, Miss
from tests.scheduler.test_placement import Bench, member, need


def add(bench, name, count=1, arrival=0.0, wanted=None, pinned="", **fields):
    tickets = [Ticket(wanted or need(), {}, pinned, 0, arrival, name, **fields) for _ in range(count)]
    for ticket in tickets:
        bench.queue.add(ticket)
    return tickets


def serve(bench):
    return list(bench.router.serve(0.0))


def owners(served):
    return Counter(ticket.owner for ticket, _ in served)


def test_multi_sequence_calls_leave_slots_for_a_small_one_however_long_they_have_waited():
    bench = Bench(member("u1", max_running=256, pages=10**5), limit=4096)
    for call in range(1, 17):
        add(bench, call, 128, call=call)
    held = owners(serve(bench))
    assert held.total() == 240 and len(held) == 16 and max(held.values()) <= 2 * IN_LINE
    add(bench, "small", 16, arrival=1000.0)
    assert owners(serve(bench)) == {"small": 16}


def test_many_calls_of_a_few_samples_leave_those_slots_too():
    bench = Bench(member("u1", max_running=256, pages=10**5), limit=4096)
    for call in range(1, 257):
        add(bench, call, 8, call=call)
    assert owners(serve(bench)) == dict.fromkeys(range(1, 31), 8)
    add(bench, "small", arrival=1000.0)
    assert owners(serve(bench)) == {"small": 1}


@pytest.mark.parametrize("streams", [0, 5])
@pytest.mark.parametrize("handoff", ["always", "auto"])
def test_batches_leave_slots_on_decode_workers_whatever_prefill_workers_run(streams, handoff):
    prefill = member("p1", max_running=64, running=streams, streams=streams)
    bench = Bench(prefill, member("d1", max_running=32), handoff=handoff)
    add(bench, "batch", 64, call=1)
    assert owners(serve(bench)) == {"batch": 30}
    add(bench, "small", 2, arrival=1.0)
    assert owners(serve(bench)) == {"small": 2}


def test_what_batches_hold_on_a_draining_worker_does_not_count_against_the_others():
    bench = Bench(member("u1", max_running=32))
    add(bench, "batch", 80, call=1)
    assert owners(serve(bench)) == {"batch": 30}
    bench.fleet.update(member("u1", max_running=32, state="DRAINING"))
    bench.fleet.update(member("u2", max_running=32))
    assert owners(serve(bench)) == {"batch": 30}


def test_multi_sequence_calls_leave_kv_for_a_small_one():
    bench = Bench(member("u1", max_running=256, pages=1000))
    for first in range(50):  # 1,000 tokens each, with its reserve
        add(bench, "batch", wanted=need(range(first, first + 951)), call=1)
    assert owners(serve(bench)) == {"batch": 15}
    add(bench, "small", arrival=1.0, wanted=need(range(5000, 5500)))
    assert owners(serve(bench)) == {"small": 1}


def test_calls_take_turns_when_there_is_no_headroom():
    bench, order = Bench(member("u1", max_running=1), limit=1000), []
    add(bench, "a", 100, call=1)
    add(bench, "b", 100, arrival=1.0, call=2)
    add(bench, "small", arrival=2.0)
    while served := serve(bench):
        order.append(served[0][0].owner)
        bench.queue.end(*served[0], 0.0)
    assert order[: 3 * IN_LINE + 1] == [*"a" * IN_LINE, *"b" * IN_LINE, "small", *"a" * IN_LINE]
    assert Counter(order) == {"a": 100, "b": 100, "small": 1}


def test_a_full_queue_refuses_the_widest_call_and_not_the_newest():
    bench = Bench(member("u1", max_running=1), limit=60)
    add(bench, "widest", 41, call=1)
    add(bench, "batch", 20, call=2)
    add(bench, "small", arrival=1.0)
    assert [(ticket.owner, result) for ticket, result in serve(bench)[1:]] == [("widest", Miss.BUSY)]


def test_an_isolated_sequence_waits_for_an_empty_worker_and_has_it_alone():
    bench = Bench("u1", "u2")
    add(bench, "old", 3)
    old = serve(bench)
    add(bench, "suspect", 2, isolated=True)
    add(bench, "new", 2, arrival=1.0)
    assert [(ticket.owner, choice.decode.incarnation) for ticket, choice in serve(bench)] == [
        ("new", "u1")
    ] * 2
    bench.queue.end(*old[1], 0.0)
    (first,) = serve(bench)
    assert (first[0].owner, first[1].decode.incarnation, first[1].prefill) == ("suspect", "u2", None)
    add(bench, "newer", arrival=2.0)
    assert [choice.decode.incarnation for _, choice in serve(bench)] == ["u1"]
    bench.queue.end(*first, 0.0)
    assert owners(serve(bench)) == {"suspect": 1}


def test_the_rest_of_a_call_waits_while_one_of_its_sequences_is_isolated():
    bench = Bench("u1", "u2", "u3", "u4")
    add(bench, "suspect", 2, call=1, isolated=True)
    add(bench, "sibling", 10, call=1)
    for _ in range(2):
        (served,) = serve(bench)
        assert served[0].owner == "suspect"
        bench.queue.end(*served, 0.0)
    assert owners(serve(bench)) == {"sibling": 10}


@pytest.mark.parametrize("seed", range(20))
def test_every_ticket_is_answered_once_and_an_isolated_one_never_has_company(seed):
    chance = random.Random(seed)
    names = chance.choice([["u1"], ["p1", "d1"], ["p1", "d1", "d2", "u1"]])
    bench = Bench(*(member(name, max_running=chance.choice([1, 4, 32])) for name in names), limit=10**4)
    waiting, running = set(), {}
    for now in range(10**4):
        if now < 150 and chance.random() < 0.3:
            count, isolated = chance.choice([1, 1, 30]), chance.random() < 0.1
            wanted = need(range(now, now + chance.choice([3, 3000])), chance.choice([1, 50]))
            waiting.update(add(bench, now, count, now, wanted, call=count > 1 and now + 1, isolated=isolated))
        if waiting and chance.random() < 0.1:
            waiting.remove(ticket := chance.choice(list(bench.queue)))
            bench.queue.remove(ticket)
        if running:
            ticket = chance.choice(list(running))
            bench.queue.end(ticket, running.pop(ticket), 0.0)
        for ticket, choice in serve(bench):
            assert isinstance(choice, Choice)
            waiting.remove(ticket)
            running[ticket] = choice
        assert set(bench.queue) == waiting and len(bench.queue) == len(waiting)
        load = Counter(worker for choice in running.values() for worker in (choice.decode, choice.prefill))
        assert all(load[choice.decode] == 1 for ticket, choice in running.items() if ticket.isolated)
        if now >= 150 and not running:
            break
    assert not waiting
