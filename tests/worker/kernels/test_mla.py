import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import mla, mla_ref
from kvbaton.worker.kernels.mla_ref import LatentRope
from kvbaton.worker.kernels.operands import Norm
from tests.worker.kernels.scenes import CONTEXT, LAYER, scene, within_larger_pages


@pytest.mark.parametrize(("heads", "rank", "rope_dim"), [(40, 512, 64), (3, 40, 8)])
def test_attention_matches_reference(target, heads, rank, rope_dim):
    spans = [(0, 1), (140, 1), (0, 2), (30, 3 if heads > 3 else 19)]
    pool, batch, on_target = scene(target, spans, 1, rank + rope_dim, 16, planes=1)
    absorbed, rotary = (
        target.random(heads, len(batch.tokens), rank),
        target.random(len(batch.tokens), heads, 2 * rope_dim),
    )
    got = mla.attend(
        target.put(absorbed).transpose(0, 1),
        target.put(rotary)[..., rope_dim:],
        within_larger_pages(target.put(pool)),
        LAYER,
        on_target,
        0.07,
    )
    target.check(
        got, mla_ref.attend(absorbed.transpose(0, 1), rotary[..., rope_dim:], pool, LAYER, batch, 0.07)
    )


@pytest.mark.parametrize(("rank", "rope_dim", "interleaved"), [(512, 64, True), (40, 12, False)])
def test_rope_and_store_match_reference(target, rank, rope_dim, interleaved):
    pool, batch, on_target = scene(target, [(300, 1), (14, 5)], 1, rank + rope_dim, 16, planes=1)
    pool.nan_to_num_(7.0)
    queries, both = target.random(6, 20, 16 + rope_dim), target.random(6, 32 + rank + rope_dim)
    rope = LatentRope(torch.randn(CONTEXT, 2, rope_dim // 2), interleaved, Norm(target.random(rank), 0.1))
    got_queries, got_pool = target.put(queries), within_larger_pages(target.put(pool))
    rotating = LatentRope(rope.rotations.to(target.device), interleaved, target.put(rope.norm))
    mla.rotate_and_store(
        got_queries[..., 16:], target.put(both)[:, 32:], rotating, got_pool, LAYER, on_target
    )
    mla_ref.rotate_and_store(queries[..., 16:], both[:, 32:], rope, pool, LAYER, batch)
    target.check(got_queries, queries)
    target.check(got_pool, pool)
