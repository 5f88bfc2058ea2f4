"""What the store tells a fleet that registers at once, and what it answers meanwhile."""

from kvbaton.kvstore import indexer
from kvbaton.kvstore.members import NEIGHBOURS, Members, Registration
from kvbaton.v1.kvstore_pb2 import CacheEvents, LookupRequest
from tests.scheduler.test_placement import member


def register(members, count):
    registrations = [Registration() for _ in range(count)]
    for registration in registrations:
        members.beat(registration, member(f"u{len(members.registered)}"), 0)
    return registrations


def test_one_introduction_covers_many_workers_and_slows_the_heartbeats_of_a_large_fleet():
    members = Members(timeout=5)
    first, second = register(members, 2)
    members.introduce()
    told = first.outbox.draft
    assert (list(told.peers), told.gather_seconds) == ([second.member.peer], 0.1)
    others = register(members, 998)
    assert members.changed.is_set() and not others[0].told
    members.introduce()
    assert not members.changed.is_set()
    answers = [each.outbox.draft for each in (first, second, *others)]
    assert {(len(each.peers), each.gather_seconds) for each in answers} == {(NEIGHBOURS, 0.5)}


def test_answers_say_that_the_index_is_behind_until_it_has_caught_up(monkeypatch):
    monkeypatch.setattr(indexer, "BEHIND", 2)
    members, request = Members(timeout=5), LookupRequest(queries=[{"hashes": [1 << 60]}])
    store, (registration,) = indexer.Indexer(members), register(members, 1)
    store.feed(registration, [CacheEvents(tier="pool", stored=[1 << 60, 2 << 60, 3 << 60])])
    assert store.answer(request).behind
    store.index.work()
    response = store.answer(request)
    assert not response.behind and response.answers[0].holders[0].pool == 256
