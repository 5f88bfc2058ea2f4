from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.forward.input_batch import Inputs, Rows
from kvbaton.worker.kernels import sparse, sparse_ref
from kvbaton.worker.kernels.operands import SAMPLING_ROW
from kvbaton.worker.kernels.sparse_ref import Sparsity
from kvbaton.worker.kvcache.allocator import pages_for
from kvbaton.worker.protocol.scheduler_output import PageWrite, Row

KV_HEADS, LAYER = 2, 1


def batch_of(spans, tables, padded=False):
    rows = Rows([Row(slot, start, size, True) for slot, (start, size) in enumerate(spans)])
    shape = rows.shape._replace(
        decodes=rows.shape.decodes + 2 * padded, prefills=rows.shape.prefills + padded
    )
    inputs = Inputs(len(spans), tables.shape[1], shape.tokens, torch.device("cpu"))
    writes = [PageWrite(slot, 0, pages) for slot, pages in enumerate(tables.tolist())]
    inputs.upload(rows, [0] * shape.tokens, writes, np.zeros(0, SAMPLING_ROW), shape)
    return inputs.batch(shape)


def scene(lengths, sparsity, page_size, dim, random=torch.randn):
    """Scattered pages that are NaN beyond each sequence's end, with no windows yet."""
    tables = torch.randperm(len(lengths) * pages_for(max(lengths), page_size)).view(len(lengths), -1)
    pool = random(tables.numel(), KV_HEADS, 2, 2, page_size, dim)
    for pages, length in zip(tables, lengths, strict=True):
        stale = torch.arange(length, len(pages) * page_size)
        pool[pages[stale // page_size], :, :, :, stale % page_size] = torch.nan
    return tables, pool, torch.full((len(pool), KV_HEADS, sum(sparsity.slots(page_size)), dim), torch.nan)


def kept_tokens(seen, sparsity, plant=None):
    """Of the last of `seen` tokens: [kv head, token], bool."""
    tables, pool, means = scene([seen], sparsity, 16, 16)
    asking, positions = torch.randn(4, 1, 16), torch.arange(seen)
    if plant:
        pool[tables[0, plant // 16 : plant // 16 + 2], 0, LAYER, 0] = asking[0, 0]
    sparse_ref.compress(pool, LAYER, batch_of([(0, seen)], tables), means, sparsity)
    kept = sparse_ref.choose(asking, positions[-1:], tables[0], means, sparsity, 0.25, 16)
    return kept[:, 0, positions // sparsity.block]


def test_window_counts():
    lengths, sparsity = [100, 200, 300], Sparsity(16, 1, 32, 96, 8192)
    tables, pool, means = scene(lengths, sparsity, 16, 16)
    sparse_ref.compress(pool, LAYER, batch_of([(0, each) for each in lengths], tables), means, sparsity)
    assert means[tables, 0, :, 0].isfinite().sum(1).cumsum(0).T.tolist() == [[5, 16, 33], [0, 2, 5]]


@pytest.mark.parametrize(
    ("seen", "sparsity", "count"),
    [
        *((seen, Sparsity(16, 1, 0, 2, 100), count) for seen, count in ((64, 64), (199, 71), (200, 72))),
        *(
            (seen, Sparsity(16, 1, 32, 96, 8192), count)
            for seen, count in ((7000, 7000), (8191, 8191), (8192, 6144))
        ),
        (8193, Sparsity(16, 1, 32, 96, 8192), 64 * 95 + 1),
        (1, Sparsity(16, 1, 32, 96, 0), 1),
    ],
)
def test_selected_token_counts(seen, sparsity, count):
    assert kept_tokens(seen, sparsity).sum(1).tolist() == [count] * KV_HEADS


def test_a_distant_block_that_answers_the_query_is_chosen():
    assert kept_tokens(3000, Sparsity(16, 1, 1, 4, 0), plant=720)[0, 720]


@pytest.mark.parametrize("local", [0, 2])
def test_kernels_match_the_reference(target, monkeypatch, local):
    on_gpu = target.device == "cuda"
    if on_gpu and not local:
        pytest.skip("one shape is enough to compile")
    stride, group, dim, page_size = (16, 16, 128, 16) if on_gpu else (4, 3, 16, 8 if local else 32)
    block = 4 * stride
    sparsity = Sparsity(stride, 1, local, 4 + local, 8 * block - 3)
    spans = [
        (0, 1),
        (8 * block - 5, 1),
        (8 * block - 4, 1),
        (21 * block + 1, 1),
        (0, 2),
        (8 * block - 9, 12),
        (19 * block - 6, 11),
    ]
    if not on_gpu:
        monkeypatch.setitem(sparse.CONFIGS, "fallback", sparse.CONFIGS["prefill"])
    tables, pool, means = scene([sum(span) for span in spans], sparsity, page_size, dim, target.random)
    sparse_ref.compress(
        pool, LAYER, batch_of([(0, max(2, start)) for start, _ in spans], tables), means, sparsity
    )
    batch, its_pool, its_means = batch_of(spans, tables, padded=True), target.put(pool), target.put(means)
    its_batch = replace(batch, **{name: target.put(value) for name, value in vars(batch).items()})
    sparse_ref.compress(pool, LAYER, batch, means, sparsity)
    sparse.compress(its_pool, LAYER, its_batch, its_means, sparsity)
    written = means.isfinite().all(-1)
    assert torch.equal(its_means.isfinite().all(-1).cpu(), written)
    target.check(its_means.cpu()[written], means[written])

    queries = target.random(len(batch.positions), KV_HEADS * group, dim, scale=2)
    expected = sparse_ref.attend(queries, pool, LAYER, batch, its_means.float().cpu(), sparsity, dim**-0.5)
    target.check(
        sparse.attend(target.put(queries), its_pool, LAYER, its_batch, its_means, sparsity, dim**-0.5),
        expected,
    )
