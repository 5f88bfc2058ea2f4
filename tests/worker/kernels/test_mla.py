import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from kvbaton.worker.attention.tiled import TritonBackend
from kvbaton.worker.kernels import mla, mla_expanded, mla_ref
from kvbaton.worker.kernels.mla_ref import LatentRope
from kvbaton.worker.kernels.mla_up import UpProjection
from kvbaton.worker.kernels.operands import Norm
from tests.worker.kernels.conftest import GPU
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


def plain_attention(queries, weight, pool, batch, spans, scale):
    """MLA as its paper writes it: every head has keys and values of its own."""
    found = []
    for slot, (own, (start, size)) in enumerate(
        zip(queries.split([n for _, n in spans]), spans, strict=True)
    ):
        cached = pool[batch.page_table[slot], 0, LAYER, 0].flatten(0, 1)[: start + size]
        keys, values = (cached[:, :512] @ weight.mT).split(128, 2)
        keys = torch.cat([keys, cached[:, 512:].expand(len(weight), -1, -1)], 2)
        seen = torch.arange(start + size) <= torch.arange(start, start + size)[:, None]
        found.append(F.scaled_dot_product_attention(own.transpose(0, 1), keys, values, seen, scale=scale))
    return torch.cat(found, 1).transpose(0, 1)


def test_contexts_are_expanded_for_the_chunks_where_that_pays_while_there_is_room(target):
    spans = [(9, 1), (200, 400), (600, 100), (0, 300), (0, 520), (0, 600)]
    pool, _, batch = scene(target, spans, 1, 576, 16, planes=1, context=700)
    plan = mla_expanded.plan(batch, 11)
    rows_of = {
        name: {batch.slots[first].item() for first, count in each.metadata.tiles.tolist() if count}
        for name, each in (("absorbed", plan.absorbed), ("expanded", plan.expanded))
    }
    assert rows_of == {"absorbed": {2, 3, 5}, "expanded": {1, 4}}
    counts = plan.expanded.metadata.tiles[:, 1].tolist()
    assert sum(counts) == 920 and not any(counts[counts.index(0) :])

    weight = target.random(2, 256, 512, scale=0.05)
    workspace = target.put(torch.zeros(11, 2, 128 * 320))
    mla_expanded.expand(target.put(weight), within_larger_pages(target.put(pool)), LAYER, plan, workspace)
    assert not workspace[10].any()
    for slot in (1, 4):
        first, length = plan.expanded.slots[batch.row_firsts[slot]], sum(spans[slot])
        cached = pool[batch.page_table[slot].cpu(), 0, LAYER, 0].flatten(0, 1)[:length]
        keys, values = (
            each.reshape(2, 5 * 128, -1)[:, :length]
            for each in workspace[first : first + 5].transpose(0, 1).split(128 * 192, 2)
        )
        target.check(torch.cat([keys[..., :128], values], 2), cached[:, :512] @ weight.mT)
        target.check(keys[..., 128:], cached[:, 512:].expand(2, -1, -1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "page_size", "dtype", "workspace_mib"),
    [(16, 16, torch.bfloat16, 1280), (6, 4, torch.float16, 100)],
    ids=str,
)
def test_both_forms_in_one_batch_equal_plain_attention(monkeypatch, heads, page_size, dtype, workspace_mib):
    monkeypatch.setattr(mla_expanded, "_WORKSPACE_BYTES", workspace_mib << 20)
    target, spans = (
        GPU._replace(dtype=dtype),
        [(900, 1), (0, 2), (9000, 300), (2000, 35), (0, 1100), (77, 600)],
    )
    pool, batch, on_gpu = scene(target, spans, 1, 576, page_size, planes=1, context=9300)
    both, weight = (
        target.random(len(batch.tokens), heads + 3, 192),
        target.random(heads, 256, 512, scale=0.05),
    )
    operands = target.put(both)[:, :heads], UpProjection(target.put(weight), 128), target.put(pool)
    assert mla_expanded.suits(*operands, on_gpu)
    got = TritonBackend().attend_mla(*operands, LAYER, on_gpu, 0.07, None)
    target.check(got, plain_attention(both[:, :heads], weight, pool, batch, spans, 0.07))
    assert all(
        torch.equal(TritonBackend().attend_mla(*operands, LAYER, on_gpu, 0.07, None), got) for _ in range(5)
    )
