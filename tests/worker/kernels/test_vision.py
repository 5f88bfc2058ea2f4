import dataclasses

import numpy as np
import pytest
import torch

from kvbaton.worker.kernels import bidirectional, bidirectional_ref, rope, rope_ref
from kvbaton.worker.kernels.bidirectional_ref import Spans
from kvbaton.worker.kernels.operands import Rope
from tests.worker.kernels.scenes import CONTEXT, LAYER, scene


@pytest.mark.parametrize("dim", [72, 80, 64, 12])
def test_a_towers_rotation_matches_reference(target, dim):
    qkv, rotations = target.random(5, 3, 3, dim), torch.randn(5, 2, dim // 2)
    bidirectional.rotate(got := target.put(qkv), rotations.to(target.device))
    bidirectional_ref.rotate(qkv, rotations)
    target.check(got, qkv)


@pytest.mark.parametrize(
    ("dim", "sizes", "cut", "are_windows"),
    [
        (72, [4, 200], 132, False),
        (80, [16, 16, 64, 48], 40, True),
        (64, [128], 4, False),
        (12, [36], 8, False),
    ],
)
def test_a_towers_attention_keeps_to_each_sequence_and_to_its_queries(target, dim, sizes, cut, are_windows):
    qkv, expected = target.random(sum(sizes), 3, 2, dim), torch.ones(sum(sizes), 2, dim)
    spans = Spans(
        sizes, torch.tensor(np.cumsum([0, *sizes]), dtype=torch.int32, device=target.device), are_windows
    )
    got = target.put(expected)
    for queries in (range(cut), range(cut, max(sizes))):
        bidirectional.attend(target.put(qkv), spans, queries, got)
        bidirectional_ref.attend(qkv, spans, queries, expected)
        target.check(got, expected)


@pytest.mark.parametrize(("dim", "pairs"), [(128, 64), (256, 32)])
def test_mrope_matches_reference(target, dim, pairs):
    pool, batch, on_target = scene(target, [(300, 1), (14, 4)], 1, dim, 16)
    offsets = torch.tensor([[-90] * 3, [0] * 3, [-1, -1, 0], [-2, -1, -2], [-9, -4, -6]], dtype=torch.int32)
    batch, on_target = (
        dataclasses.replace(each, rope_offsets=offsets.to(each.tokens.device)) for each in (batch, on_target)
    )
    qkv, got_pool = target.random(5, 4 * dim), target.put(pool.nan_to_num_(7.0))
    rotations, axes = torch.randn(CONTEXT, 2, pairs), torch.randint(3, (pairs,), dtype=torch.int32)
    rotating = Rope(rotations.to(target.device), None, None, axes=axes.to(target.device))
    got = rope.rotate_and_store(target.put(qkv), rotating, got_pool, LAYER, on_target)
    target.check(
        got, rope_ref.rotate_and_store(qkv, Rope(rotations, None, None, axes=axes), pool, LAYER, batch)
    )
    target.check(got_pool, pool)
