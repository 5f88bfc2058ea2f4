"""The kernels that read and write the pool."""

import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import (
    attention,
    attention_ref,
    checksum,
    checksum_ref,
    copies,
    copies_ref,
    rope,
    rope_ref,
)
from kvbaton.worker.kernels.operands import Norm, Rope
from tests.worker.kernels.scenes import CONTEXT, LAYER, scene, within_larger_pages

# heads, KV heads, head size, page size
SHAPES = [(8, 2, 128, 16), (3, 1, 64, 16), (7, 1, 24, 4), (2, 2, 8, 256)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_attention_matches_reference(target, shape):
    heads, kv_heads, dim, page_size = shape
    spans = [(0, 1), (63, 1), (64, 1), (300, 1), (0, 2), (0, 130), (141, 35)]
    pool, batch, on_target = scene(target, spans, kv_heads, dim, page_size)
    queries = target.random(len(batch.tokens), heads + 2, dim)
    got = attention.attend(target.put(queries)[:, :heads], target.put(pool), LAYER, on_target)
    target.check(got, attention_ref.attend(queries[:, :heads], pool, LAYER, batch))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("normed", [False, True], ids=["plain", "normed"])
def test_rope_and_store_match_reference(target, shape, normed):
    heads, kv_heads, dim, page_size = shape
    pool, batch, on_target = scene(target, [(300, 1), (0, 3), (14, 5)], kv_heads, dim, page_size)
    pool.nan_to_num_(7.0)
    qkv = target.random(len(batch.tokens), (heads + 2 * kv_heads) * dim)
    norms = [Norm(target.random(dim), 0.1) if normed else None for _ in range(2)]
    rotations, got_pool = torch.randn(CONTEXT, 2, dim // 2), target.put(pool)
    rotating = Rope(rotations.to(target.device), *map(target.put, norms))
    got = rope.rotate_and_store(target.put(qkv), rotating, got_pool, LAYER, on_target)
    target.check(got, rope_ref.rotate_and_store(qkv, Rope(rotations, *norms), pool, LAYER, batch))
    target.check(got_pool, pool)


@pytest.mark.parametrize(("dim", "window"), [(256, 0), (256, 150), (24, 5), (512, 0)])
def test_attention_keeps_to_its_window_scale_and_strides(target, dim, window):
    pool, batch, on_target = scene(target, [(2, 1), (300, 1), (0, 7), (149, 70)], 1, dim, 16, window=window)
    queries, rest = target.random(len(batch.tokens), 4, dim), (0.1, window)
    got = attention.attend(
        target.put(queries)[:, ::2], within_larger_pages(target.put(pool)), LAYER, on_target, *rest
    )
    target.check(got, attention_ref.attend(queries[:, ::2], pool, LAYER, batch, *rest))


@pytest.mark.parametrize(("dim", "rope_dim", "gated"), [(256, 64, True), (24, 6, False), (64, 0, False)])
def test_rope_rotates_part_of_a_head_and_leaves_gates_alone(target, dim, rope_dim, gated):
    pool, batch, on_target = scene(target, [(300, 1), (14, 5)], 2, dim, 16)
    pool.nan_to_num_(7.0)
    qkv = target.random(len(batch.tokens), (16 * (1 + gated) + 4) * dim)
    norms = [Norm(target.random(dim), 0.1, 1.0) for _ in range(2)]
    rotations = torch.randn(CONTEXT, 2, rope_dim // 2) if rope_dim else None
    got_qkv, got_pool = target.put(qkv), within_larger_pages(target.put(pool))
    rotating = Rope(rotations.to(target.device) if rope_dim else None, *map(target.put, norms), gated)
    got = rope.rotate_and_store(got_qkv, rotating, got_pool, LAYER, on_target)
    target.check(got, rope_ref.rotate_and_store(qkv, Rope(rotations, *norms, gated), pool, LAYER, batch))
    target.check(got_pool, pool)
    target.check(got_qkv[:, : -4 * dim], qkv[:, : -4 * dim])


@pytest.mark.parametrize(("dim", "window"), [(64, 0), (64, 128), (24, 0)])
def test_sinks_take_their_share(target, dim, window):
    spans = [(2, 1), (600, 1), (0, 7), (1900 if target.device == "cuda" else 149, 20)]
    pool, batch, on_target = scene(target, spans, 2, dim, 16, window=window, context=2000)
    queries, sinks = target.random(len(batch.tokens), 4, dim), torch.tensor([-3.0, 6.0, 0.5, 4.0])
    got = attention.attend(
        *map(target.put, (queries, pool)), LAYER, on_target, None, window, sinks.to(target.device)
    )
    target.check(got, attention_ref.attend(queries, pool, LAYER, batch, None, window, sinks))


@pytest.mark.parametrize("projections", [0, 1, 2])
def test_rope_norms_values_and_takes_fewer_projections(target, projections):
    pool, batch, on_target = scene(target, [(300, 1), (14, 5)], 2, 512, 16)
    qkv, got_pool = (
        target.random(len(batch.tokens), (4 + 2 * projections) * 512),
        target.put(pool.nan_to_num_(7.0)),
    )
    norms, rotations = [Norm(target.random(512), 0.1) for _ in range(2)], torch.randn(CONTEXT, 2, 256)
    options = {"normed_values": True, "projections": projections}
    rotating = Rope(rotations.to(target.device), *map(target.put, norms), **options)
    got = rope.rotate_and_store(target.put(qkv), rotating, got_pool, LAYER, on_target)
    target.check(got, rope_ref.rotate_and_store(qkv, Rope(rotations, *norms, **options), pool, LAYER, batch))
    target.check(got_pool, pool)


def test_page_copies_equal_the_reference(target):
    words, pairs = torch.randint(-(2**63), 2**63 - 1, (6, 5000)), torch.tensor([[4, 0], [4, 5], [1, 2]])
    got = target.put(words)
    copies.copy_pages(got, target.put(pairs))
    copies_ref.copy_pages(words, pairs)
    assert torch.equal(got.cpu(), words)


def test_checksums_equal_the_reference(target):
    words = torch.randint(-(2**63), 2**63 - 1, (5, 9000))
    pages = torch.tensor([4, 0, 2])
    got = checksum.checksums(target.put(words), target.put(pages))
    assert got.tolist() == checksum_ref.checksums(words, pages).tolist()
    spans = [(8999, 1), (3, 5000), (7000, 77)]
    joined = torch.cat([words[:, first : first + count] for first, count in spans], 1)
    for kernel, put in ((checksum, target.put), (checksum_ref, torch.clone)):
        assert (
            kernel.checksums(put(words), put(pages), spans).tolist()
            == checksum_ref.checksums(joined, pages).tolist()
        )
