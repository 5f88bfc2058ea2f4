"""The prefix index, against sets that hold the same."""

import random

import numpy as np
import pytest

from kvbaton.kvstore import index as index_module
from kvbaton.kvstore.index import BATCH, HOLDERS, Depth, Index
from kvbaton.kvstore.prefix_table import PrefixTable, encode
from kvbaton.v1.kvstore_pb2 import CacheEvents

TIERS = ("pool", "host", "disk")


def hashes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 1 << 64, count, np.uint64).tolist()


def settle(index):
    while index.has_work:
        index.work()


def index_of(sparse=False, **workers):
    index = Index(set(workers), random.Random(0))
    for name, tiers in workers.items():
        index.add(name, sparse=sparse)
        index.update(name, [CacheEvents(tier=tier, stored=stored) for tier, stored in tiers.items()])
    settle(index)
    return index


def true_depth(tiers, prompt, sparse):
    """Also the depth of its deepest block, whether or not that can be used."""
    deepest = [max((at + 1 for at, each in enumerate(prompt) if each in tiers[t]), default=0) for t in TIERS]
    depths = []
    for count in (1, 2, 3):
        depth = max(deepest[:count]) if sparse else deepest[0]
        while not sparse and depth < len(prompt) and any(prompt[depth] in tiers[t] for t in TIERS[:count]):
            depth += 1
        depths.append(depth)
    return Depth(*depths), max(deepest)


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 40))])
def test_lookups_agree_with_sets_while_workers_come_change_and_go(seed, monkeypatch):
    chance, live, held, sparse = random.Random(seed), set(), {}, {}
    monkeypatch.setattr(index_module, "BATCH", (BATCH, 100, 17)[seed % 3])
    index = Index(live, chance, PrefixTable(rows=1))
    system = [0, (1 << 64) - 1, *hashes(2, seed)]
    prompts = [system[: chance.randint(0, 4)] + hashes(chance.randint(1, 12), [seed, n]) for n in range(20)]
    checked = 0
    for step in range(700):
        name, roll = chance.randrange((60, 8, 30)[seed % 3]), chance.random()
        if name not in held:
            held[name], sparse[name] = {tier: set() for tier in TIERS}, chance.random() < 0.3
            index.add(name, sparse=sparse[name])
            live.add(name)
        elif roll < 0.04:
            index.drop(name)
            del held[name]
        elif roll < 0.08:
            live ^= {name}
        else:
            prompt, tier = chance.choice(prompts), chance.choice(TIERS)
            part = prompt[chance.choice([0, chance.randrange(len(prompt))]) : chance.randint(1, 16)]
            storing = chance.random() < 0.7
            index.update(name, [CacheEvents(tier=tier, **{"stored" if storing else "removed": part})])
            (held[name][tier].update if storing else held[name][tier].difference_update)(part)
        if chance.random() < 0.2:
            index.work()
        if step % 25:
            continue
        while index.backlog:  # a sweep may be half done
            index.work()
        for prompt in chance.sample(prompts, 4):
            truth = {name: true_depth(held[name], prompt, sparse[name]) for name in live & held.keys()}
            holders, others = index.lookup(prompt)
            unlisted = [deepest for name, (_, deepest) in truth.items() if name not in dict(holders)]
            assert all(depth == truth[name][0] and truth[name][1] >= others for name, depth in holders)
            assert others == max(unlisted, default=0)
            assert len(holders) == min(HOLDERS, sum(deepest > 0 for _, deepest in truth.values()))
            checked += len(holders)
    settle(index)
    assert checked > 100
    assert index.entries == sum(len(set().union(*tiers.values())) for tiers in held.values())


def test_a_tail_in_a_slower_tier_counts_only_if_nothing_is_missing_before_it():
    prompt = hashes(10)
    index = index_of(
        whole={"pool": prompt[:2], "host": prompt[2:5], "disk": prompt[4:9]},
        gap={"pool": prompt[:2], "host": prompt[3:]},
        bridged={"host": prompt[1:7], "disk": prompt[:1]},
    )
    assert index.lookup(prompt) == ([("whole", (2, 5, 9)), ("bridged", (0, 0, 7)), ("gap", (2, 2, 2))], 0)


def test_a_snapshot_needs_no_blocks_before_it():
    prompt = hashes(10)
    index = index_of(sparse=True, mamba={"pool": [prompt[3]], "host": [prompt[7]], "shared": prompt})
    assert index.lookup(prompt) == ([("mamba", (4, 8, 8))], 0)


def test_a_prompt_that_all_hold_leads_to_its_deepest_holder_and_to_others_in_turn():
    prompt = hashes(10)
    index = index_of(**{f"w{n}": {"pool": prompt[: 9 if n == 500 else 4]} for n in range(1000)})
    answers = [index.lookup(prompt) for _ in range(50)]
    assert all(holders[0] == ("w500", (9, 9, 9)) and len(holders) == HOLDERS for holders, _ in answers)
    assert {others for _, others in answers} == {4}
    assert len({name for holders, _ in answers for name, _ in holders}) > 400


def test_a_large_worker_comes_and_goes_in_small_steps_and_is_hidden_at_once():
    many, index = hashes(100_000), Index({"large", "next"}, random.Random(0))
    index.add("large", sparse=False)
    index.update("large", [CacheEvents(tier="disk", stored=many)])
    index.work()
    assert (index.entries, index.backlog) == (BATCH, len(many) - BATCH)
    while index.backlog > BATCH:
        index.work()
    index.drop("large")
    index.add("next", sparse=False)
    index.work()
    assert index.backlog == 0 and index.entries > 0 and index.lookup(many[:9]) == ([], 0)
    settle(index)
    assert index.entries == 0


def test_a_sweep_finds_entries_that_move_while_it_runs():
    table, old = PrefixTable(rows=4096), hashes(78_000)
    table.apply(encode(1, [(old, 0, True)]))
    added = 0
    for step, _ in enumerate(table.purge([1])):
        table.apply(encode(2, [(hashes(45_000, step + 1), 0, True)] if step < 2 else [([5], 0, False)]))
        added += 45_000 * (step < 2)
    assert len(table._rows) > 4096 and table.entries == added and not list(table.find(old))
