from prometheus_client import CollectorRegistry

from kvbaton.scaler.demand import (
    KV_PERCENT,
    PROMPT_TOKENS,
    WAITING_REQUESTS,
    Demand,
    deletion_costs,
    snapshot,
    worker_demand,
)
from kvbaton.v1.mesh_pb2 import ROLE_PREFILL, Member
from kvbaton.v1.scheduler_pb2 import ListMembersResponse


def worker(name, role, beat=1, **load):
    peer = {"id": name, "incarnation": name}
    return Member(peer=peer, role=f"ROLE_{role.upper()}", pages=100, page_size=10, beat=beat, load=load)


def test_workers_count_once_and_every_queue_counts():
    prefill = worker("p", "prefill", prefill_tokens=700, waiting=9, pages_held=90)
    stale = worker("d", "decode", beat=1, pages_held=10)
    decode = worker("d", "decode", beat=2, pages_held=50, pages_cached=50, waiting=2)
    answers = [
        ListMembersResponse(members=[prefill, decode], queued=1, queued_tokens=100),
        ListMembersResponse(members=[prefill, stale], queued=3, queued_tokens=150),
    ]
    assert worker_demand(snapshot(answers)) == {PROMPT_TOKENS: 950, KV_PERCENT: 75, WAITING_REQUESTS: 6}


def test_a_worker_counts_for_the_role_that_it_was_deployed_with():
    moved = worker("p", "decode", pages_held=90, waiting=3)
    moved.deployed_role = ROLE_PREFILL
    demand = worker_demand(snapshot([ListMembersResponse(members=[moved])]))
    assert demand == {PROMPT_TOKENS: 0, KV_PERCENT: 0, WAITING_REQUESTS: 0}


def test_a_queue_with_no_worker_is_still_demand():
    demand = worker_demand(snapshot([ListMembersResponse(queued=2, queued_tokens=30)]))
    assert demand == {PROMPT_TOKENS: 30, KV_PERCENT: 0, WAITING_REQUESTS: 2}


def test_a_signal_is_a_mean_and_goes_missing_when_nothing_is_measured():
    demand, registry = Demand("ours", samples=3), CollectorRegistry()
    registry.register(demand)
    seen = []
    for sample in ({PROMPT_TOKENS: 0}, {PROMPT_TOKENS: 10}, {}, {}, {}):
        demand.add(sample)
        seen.append(registry.get_sample_value(PROMPT_TOKENS, {"release": "ours"}))
    assert seen == [0, 5, 5, 10, None]


def test_a_pod_costs_what_its_workers_hold_and_small_changes_do_not_show():
    members = [
        worker("idle", "decode", pages_cached=100),
        worker("a", "decode", kv_tokens=1030),
        worker("b", "decode", kv_tokens=1100),
        worker("pair/decode", "decode", kv_tokens=1024),
        worker("pair/prefill", "prefill", prefill_tokens=1024),
        worker("huge", "decode", kv_tokens=2**40),
    ]
    assert deletion_costs(members) == {"idle": 0, "a": 1024, "b": 1024, "pair": 2048, "huge": 2**31 - 1}
