"""How the queue divides the fleet among tenants."""

from collections import Counter

import pytest

from kvbaton.scheduler.routing.placement import Choice, Miss
from tests.scheduler.timed import Timed, worker


def flood(fleet, tenant="flood", count=400, length=1000, answer=200, **fields):
    return [fleet.send(length, answer, tenant=tenant, **fields) for _ in range(count)]


def running(fleet):
    return [ticket for ticket, result in fleet.results.items() if isinstance(result, Choice)]


@pytest.mark.parametrize("workers", [["u1"], ["u1", "u2"], ["p1", "d1"]])
@pytest.mark.parametrize(("length", "answer"), [(10, 30_000), (9000, 10)], ids=["slots", "pages"])
@pytest.mark.parametrize("call", [None, 1], ids=["single", "batch"])
def test_a_flood_that_never_ends_leaves_room_for_a_quiet_tenant(workers, length, answer, call):
    fleet = Timed(*workers)
    flood(fleet, count=600, length=length, answer=answer, priority=1000, call=call)
    fleet.wait(1)
    assert len(fleet.queue) > 50
    for _ in range(4):
        assert isinstance(fleet.ask(2000, tenant="quiet", call=call and 2), Choice)


def test_a_light_tenant_cannot_take_all_the_headroom():
    fleet = Timed("u1")
    flood(fleet, length=10, answer=30_000)
    flood(fleet, "light", 30, length=10, answer=30_000)
    assert Counter(each.tenant for each in running(fleet)) == {"flood": 240, "light": 12}
    assert isinstance(fleet.ask(10, tenant="new"), Choice)


def test_one_tenant_alone_gets_all_but_the_headroom_and_a_prompt_as_large_as_the_pool_runs():
    fleet = Timed("u1")
    flood(fleet, length=10)
    assert len(running(fleet)) == 240
    fleet = Timed("u1")
    assert isinstance(fleet.ask(16 * 23_000 - 10, 10, tenant="flood"), Choice)


@pytest.mark.parametrize(("length", "answer"), [(1000, 200), (4000, 20), (100, 400)])
def test_tenants_that_wait_get_tokens_by_their_weights(length, answer):
    fleet, tokens = Timed(worker("u1", max_running=32)), Counter()
    flood(fleet, "a", 1500)
    flood(fleet, "b", 2000, length, answer, weight=2)
    for _ in range(1000):
        fleet.end(ticket := running(fleet)[0])
        tokens[ticket.tenant] += ticket.need.length + 4 * ticket.need.max_new_tokens
        fleet.wait(0.1)
    assert tokens["b"] / tokens["a"] == pytest.approx(2, rel=0.15)


def test_a_full_queue_refuses_the_tenant_that_fills_it():
    fleet = Timed(worker("u1", max_running=2))
    fleet.queue._limit = 50
    flooded = flood(fleet, count=100)
    quiet = flood(fleet, "quiet", 20, call=1)
    assert Miss.BUSY not in map(fleet.results.get, quiet)
    assert [*map(fleet.results.get, flooded)].count(Miss.BUSY) == 68 and len(fleet.queue) == 50


def test_the_ttft_target_refuses_the_flood_and_not_the_quiet_tenants_longer_prompt():
    fleet = Timed("u1", ttft_ms=500)
    for _ in range(20):
        flooded = flood(fleet, count=20)
        fleet.wait(0.1)
    assert Miss.LATE in map(fleet.results.get, flooded)
    assert isinstance(fleet.ask(4000, tenant="quiet"), Choice)
