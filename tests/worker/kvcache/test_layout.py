import pytest
import torch

from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.kernels.operands import StateRows
from kvbaton.worker.kvcache import sizing
from kvbaton.worker.kvcache.layout import KVLayout
from kvbaton.worker.kvcache.pool import PagePool
from kvbaton.worker.kvcache.spec import KVCacheSpec

CPU = torch.device("cpu")


def mixed_layout(window=9, extra=5, rows=7, latent=24):
    layout = KVLayout(4, torch.bfloat16)
    for index in range(7):
        layout.kv(f"kv {index}", range(2), 8, window=window if index % 4 else 0)
    layout.kv("latent", range(1), latent, planes=1)
    layout.per_page("extra", range(1), extra)
    for _ in range(2):
        layout.state("matrices", rows, 30, {})
        layout.state("past", 3, 50, {})
    layout.arrange()
    layout.pool = PagePool(layout.kv_spec.pages(4), layout.format, CPU)
    return layout


def test_no_two_claims_share_a_byte():
    layout = mixed_layout()
    kv_spec, slot = layout.kv_spec, torch.tensor([0])
    assert kv_spec == KVCacheSpec(4, True, 9, 2, 4)
    table = kv_spec.state_group + torch.arange(kv_spec.state_pages)[None]
    views = [kv.view[kv.group, :, kv.layer] for kv in layout.kvs] + [extra.view[0] for extra in layout.extras]
    states = [StateRows(state.view, table, state.first, state.rows) for state in layout.states]
    for mark, view in enumerate(views):
        view.fill_(mark)
    for mark, state in enumerate(states, len(views)):
        state.write(slot, torch.tensor(mark))
    found = views + [state.read(slot) for state in states]
    assert [each.unique().tolist() for each in found] == [[mark] for mark in range(len(found))]


def test_layouts_differ_where_the_storage_does():
    changes = [{}, {"window": 10}, {"extra": 6}, {"rows": 6}, {"latent": 20}]
    assert len({str(mixed_layout(**each).pool.layout()) for each in changes}) == len(changes)


@pytest.mark.parametrize(("kv_tokens", "pages"), [(64, 3 * 4 + 2 * 2 * 5), (None, 100 + 2 * 3 + 5)])
def test_a_pool_holds_its_tokens_in_every_layer_or_else_one_whole_sequence(monkeypatch, kv_tokens, pages):
    monkeypatch.setattr(sizing, "_HOST_POOL_LIMIT", 1024)
    settings = WorkerSettings(model="unused", kvstore="unused:1", kv_tokens=kv_tokens, max_running=2)
    assert sizing.pool_pages(settings, KVCacheSpec(16, True, 20, 2, 5), 1600, 1024, CPU, 0) == pages
