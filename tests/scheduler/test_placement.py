import random

from kvbaton.cluster.prefix_hash import block_hashes
from kvbaton.config.settings import QueueSettings, TargetSettings
from kvbaton.scheduler.queueing.ticket import SECONDS_PER_PRIORITY, Ticket
from kvbaton.scheduler.router import Router
from kvbaton.scheduler.routing.candidates import Need
from kvbaton.scheduler.routing.placement import Choice, Miss
from kvbaton.v1.mesh_pb2 import Member


def member(name, *, state="READY", page_size=16, max_running=8, pages=1000, beat=0, **load):
    return Member(
        peer={"id": name, "incarnation": name},
        role="ROLE_" + {"p": "PREFILL", "d": "DECODE", "u": "UNIFIED"}[name[0]],
        state=f"WORKER_STATE_{state}",
        fingerprint={"config": "a", "page_size": str(page_size)},
        max_length=pages * page_size,
        pages=pages,
        page_size=page_size,
        max_running=max_running,
        reserve_tokens=512,
        prefix_cache=True,
        load=load,
        beat=beat,
    )


def need(tokens=(1, 2, 3), new_tokens=50, salt="", **fields):
    return Need(len(tokens), new_tokens, block_hashes(salt, list(tokens)), **fields)


class Bench:
    def __init__(self, *members, local=0, limit=100, ttft_ms=None, tpot_ms=None, **options):
        settings = QueueSettings(local_prefill_tokens=local, max_queue=limit, **options)
        self.router = Router(settings, TargetSettings(ttft_ms=ttft_ms, tpot_ms=tpot_ms), random.Random(0))
        self.fleet, self.queue, self.placer = self.router.fleet, self.router.queue, self.router.placer
        for each in members:
            self.fleet.update(member(each) if isinstance(each, str) else each)

    def place(self, wanted, *, rooms=True, end=False):
        choice = self.placer.place(wanted, self.fleet.groups({"config": "a"}), rooms=rooms)
        if not isinstance(choice, Choice):
            return choice
        if end:
            choice.end(0.0)
        return choice.prefill and choice.prefill.incarnation, choice.decode.incarnation

    def enqueue(self, name, priority=0, arrival=0.0, pinned="", wanted=None):
        self.queue.add(Ticket(wanted or need(), {}, pinned, priority, arrival, name))

    def serve_one_by_one(self):
        order = []
        while served := list(self.router.serve(0.0)):
            for ticket, choice in served:
                order.append(ticket.owner)
                choice.end(0.0)
        return order


def test_equal_workers_take_turns():
    bench = Bench("p1", "p2", "d1", "d2")
    assert [bench.place(need(), end=True) for _ in range(3)] == [("p1", "d1"), ("p2", "d2"), ("p1", "d1")]


def test_load_that_only_a_heartbeat_shows_counts():
    bench = Bench(member("p1", prefill_tokens=5000), "p2", member("d1", running=3), "d2")
    assert {bench.place(need()) for _ in range(2)} == {("p2", "d2")}


def test_an_older_heartbeat_does_not_replace_a_newer_one():
    bench = Bench(member("u1", state="DRAINING", beat=5), member("u1", beat=4))
    assert bench.place(need()) is Miss.NO_WORKER


def test_a_cached_prefix_draws_requests_until_load_outweighs_it():
    bench, prompt = Bench("u1", "u2"), list(range(300))
    assert bench.place(need(prompt), end=True) == (None, "u1")
    assert [bench.place(need(prompt))[1] for _ in range(3)] == ["u1", "u1", "u2"]


def test_another_salt_and_a_flush_draw_nothing():
    prompt = list(range(300))
    bench = Bench("u1", "u2")
    bench.place(need(prompt), end=True)
    assert bench.place(need(prompt, salt="x"), end=True) == (None, "u2")
    bench.place(need(prompt), end=True)
    bench.fleet.update(member("u1", flushes=1))
    assert bench.place(need(prompt), end=True) == (None, "u2")


def test_the_holder_of_a_prefix_is_found_in_a_large_fleet():
    bench = Bench(*(f"u{index}" for index in range(500)))
    prompts = [[index] * 200 for index in range(50)]
    homes = [bench.place(need(prompt), end=True) for prompt in prompts]
    assert [bench.place(need(prompt + [7] * 30), end=True) for prompt in prompts] == homes


def test_decode_computes_a_short_uncached_tail_itself():
    bench, prompt = Bench("p1", "d1", local=32), list(range(300))
    assert bench.place(need(prompt), end=True) == ("p1", "d1")
    assert bench.place(need(prompt + [0] * 10), end=True) == (None, "d1")
    assert bench.place(need(prompt + [1] * 10, needs_prefill=True), end=True) == ("p1", "d1")
    assert bench.place(need(prompt + [2] * 200), end=True) == ("p1", "d1")


def test_workers_with_different_fingerprints_are_never_paired():
    bench = Bench(member("p1", page_size=32), "d1")
    assert bench.place(need()) == (None, "d1")
    bench.fleet.update(member("p2"))
    assert bench.place(need()) == ("p2", "d1")


def test_one_role_stands_in_for_the_other_and_for_a_missing_store():
    assert Bench("p1").place(need()) == (None, "p1")
    assert Bench("p1", member("d1", state="DRAINING")).place(need()) == (None, "p1")
    assert Bench("p1", "d1").place(need(avoid=frozenset({"p1"}))) == (None, "d1")
    assert Bench("p1", "d1").place(need(), rooms=False) == (None, "d1")


def test_a_busy_role_is_waited_for_and_not_stood_in_for():
    bench = Bench("p1", member("d1", max_running=1))
    bench.place(need())
    assert bench.place(need()) is Miss.BUSY


def test_a_migration_goes_only_to_a_generating_worker():
    assert Bench("p1", "d1").place(need(migration=True, avoid=frozenset({"d1"}))) is Miss.NO_WORKER
    assert Bench("p1", "d1", "d2").place(need(migration=True, avoid=frozenset({"d1"}))) == (None, "d2")


def test_a_smaller_pool_keeps_a_stream_going_only_while_no_larger_one_is_ready():
    small, large = member("u1", pages=2), member("u2", running=7)
    assert Bench(small, large).place(need(new_tokens=100)) == (None, "u2")
    assert Bench(small).place(need(new_tokens=100)) == (None, "u1")
    assert Bench(small).place(need([0] * 30)) is Miss.TOO_LONG
    assert Bench(member("u1", pages=4, pages_quarantined=3)).place(need([0] * 30, 5)) is Miss.TOO_LONG


def test_a_suspect_is_the_last_resort_even_with_the_prefix():
    bench, prompt = Bench("u1", member("u2", max_running=1)), list(range(3000))
    bench.place(need(prompt), end=True)
    assert [bench.place(need(prompt, suspects=frozenset({"u1"})))[1] for _ in range(2)] == ["u2", "u1"]


def test_priority_goes_first_but_cannot_starve():
    bench = Bench(member("u1", max_running=1))
    bench.enqueue("old", arrival=0)
    bench.enqueue("urgent", priority=1, arrival=1)
    bench.enqueue("urgent, much later", priority=1, arrival=SECONDS_PER_PRIORITY + 1)
    assert bench.serve_one_by_one() == ["urgent", "old", "urgent, much later"]


def test_small_requests_do_not_overtake_a_large_one_for_ever():
    bench = Bench(member("u1", pages=100))
    bench.place(need([0] * 500))
    bench.enqueue("large", wanted=need([1] * 1500))
    bench.enqueue("small", arrival=1)
    assert list(bench.router.serve(0.0)) == []


def test_a_full_queue_pushes_out_the_last_in_line_but_no_running_stream():
    bench = Bench(member("u1", max_running=1), limit=2)
    bench.place(need())
    bench.enqueue("plain", arrival=0)
    bench.enqueue("urgent", priority=1, arrival=1)
    bench.enqueue("resumed", arrival=2, pinned=bench.fleet.groups({})[0].id)
    assert [(ticket.owner, result) for ticket, result in bench.router.serve(0.0)] == [("plain", Miss.BUSY)]


def test_a_prompt_stays_in_its_pair_while_that_prefill_worker_has_capacity():
    partner, decode = member("p1", prefill_tokens=9000, max_running=1), member("d1")
    partner.peer.id, decode.peer.id = "pod/prefill", "pod/decode"
    bench = Bench("p0", partner, decode)
    assert [bench.place(need())[0] for _ in range(2)] == ["p1", "p0"]
    bench = Bench("p0", partner, decode)
    bench.fleet.remove("p1")
    assert bench.place(need()) == ("p0", "d1")


def test_a_sequence_is_charged_what_its_layers_keep():
    for hybrid, fitting in (
        ({}, 2),
        ({"only": True, "window": 1984, "window_groups": 1}, 8),
        ({"state_pages": 100}, 1),
    ):
        worker = member("u1", max_running=99)
        worker.MergeFrom(Member(hybrid=hybrid))
        bench = Bench(worker)
        assert sum(bench.place(need([at] * 7000)) is not Miss.BUSY for at in range(20)) == fitting


def test_a_request_that_may_outgrow_every_decode_worker_begins_on_one():
    bench = Bench("p1", member("d1", pages_quarantined=1))
    assert bench.place(need(new_tokens=15997), end=True) == ("p1", "d1")
    assert bench.place(need([0] * 15980, 20)) == (None, "p1")
