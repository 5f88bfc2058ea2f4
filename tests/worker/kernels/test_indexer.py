import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import indexer, indexer_ref, mla, mla_ref
from tests.worker.kernels.scenes import LAYER, scene, within_larger_pages


def sizes_for(target):
    """Rows, the context and the count: DeepSeek's on a GPU. Contexts are under the count, across it and beyond it."""
    if target.device == "cuda":
        return [(5, 1), (9000, 1), (0, 130), (1900, 300), (5000, 3)], 9100, 2048
    return [(5, 1), (150, 1), (0, 2), (22, 4)], 160, 24


def test_the_chosen_positions_are_the_references_also_among_ties(target, monkeypatch):
    (spans, context, count), heads, dim = (
        sizes_for(target),
        *((64, 128) if target.device == "cuda" else (3, 16)),
    )
    if target.device == "cpu":
        monkeypatch.setattr(indexer, "_SCORES", 64)
    monkeypatch.setattr(indexer, "_SCORE_BYTES", 400 * context)
    pool, batch, on_target = scene(target, spans, 1, dim, 16, planes=1, context=context)
    # With small whole numbers every sum is exact, and many are equal.
    tokens, pool = len(batch.tokens), pool.round()
    queries, weights = target.random(tokens, heads, dim).round(), target.random(tokens, heads).round()
    weights[:, 0] = 1
    operands = target.put(queries), target.put(weights), within_larger_pages(target.put(pool))
    got = indexer.choose(*operands, LAYER, on_target, count).cpu()
    expected = indexer_ref.choose(queries, weights, pool, LAYER, batch, count)
    real = torch.arange(count) <= batch.positions[:, None]
    assert torch.equal(got[real], expected[real]) and (expected != torch.arange(count)).any()


def test_attention_to_chosen_positions_matches_reference(target):
    spans, context, count = sizes_for(target)
    heads, rank, rope_dim = (16, 512, 64) if target.device == "cuda" else (3, 40, 8)
    pool, batch, on_target = scene(target, spans, 1, rank + rope_dim, 16, planes=1, context=context)
    lists = [torch.randperm(max(count, at + 1))[:count].sort().values for at in batch.positions.tolist()]
    chosen, queries = (
        torch.stack(lists).int(),
        [target.random(len(lists), heads, n) for n in (rank, rope_dim)],
    )
    on_target.shared(mla.within_choice, count)
    got = mla.attend(*map(target.put, (*queries, pool)), LAYER, on_target, 0.07, target.put(chosen))
    target.check(got, mla_ref.attend(*queries, pool, LAYER, batch, 0.07, chosen))
