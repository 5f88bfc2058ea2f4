"""The kernels that read and write the pool."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.batching.step import PageWrite, Row
from kvbaton.worker.cache.pages import pages_for
from kvbaton.worker.kernels import attention, attention_ref, checksum, checksum_ref, rope, rope_ref
from kvbaton.worker.kernels.operands import DRAW, Norm, Rope
from kvbaton.worker.runner.inputs import Inputs, Rows

LAYERS, LAYER, CONTEXT = 3, 1, 320
# heads, KV heads, head size, page size
SHAPES = [(8, 2, 128, 16), (3, 1, 64, 16), (7, 1, 24, 4), (2, 2, 8, 256)]


def scene(target, spans, kv_heads, dim, page_size):
    """A batch of (start, size) rows, and a pool of scattered pages that is NaN beyond each row's end."""
    width = pages_for(CONTEXT, page_size)
    tables = torch.randperm(len(spans) * width).view(len(spans), width)
    pool = target.random(tables.numel(), kv_heads, LAYERS, 2, page_size, dim)
    for pages, (start, size) in zip(tables, spans, strict=True):
        stale = torch.arange(start + size, width * page_size)
        pool[pages[stale // page_size], :, :, :, stale % page_size] = torch.nan
    rows = Rows([Row(slot, start, size, True) for slot, (start, size) in enumerate(spans)])
    writes = [PageWrite(slot, 0, pages) for slot, pages in enumerate(tables.tolist())]
    shape = rows.shape
    if shape.tiles:  # as in a graph: an empty tile, and empty rows that lie over the first chunk
        shape = shape._replace(singles=shape.singles + 2, tiles=shape.tiles + 1)
    inputs = Inputs(len(spans), width, shape.tokens, torch.device("cpu"))
    inputs.upload(rows, [0] * shape.tokens, writes, np.zeros(0, DRAW), shape)
    batch = inputs.batch(shape)
    return pool, batch, replace(batch, **{name: target.put(value) for name, value in vars(batch).items()})


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
def test_attention_matches_reference(target, monkeypatch, shape, split):
    heads, kv_heads, dim, page_size = shape
    spans = [(0, 1), (63, 1), (64, 1), (300, 1)] + ([] if split else [(0, 2), (0, 130), (141, 35)])
    monkeypatch.setattr(attention, "_BUSY_PROGRAMS", 3 * 4 * kv_heads if split else 1)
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
    turning = Rope(rotations.to(target.device), *map(target.put, norms))
    got = rope.rotate_and_store(target.put(qkv), turning, got_pool, LAYER, on_target)
    target.check(got, rope_ref.rotate_and_store(qkv, Rope(rotations, *norms), pool, LAYER, batch))
    target.check(got_pool, pool)


def test_checksums_equal_the_reference(target):
    words = torch.randint(-(2**63), 2**63 - 1, (5, 9000))
    pages = torch.tensor([4, 0, 2])
    got = checksum.checksums(target.put(words), target.put(pages))
    assert got.tolist() == checksum_ref.checksums(words, pages).tolist()
