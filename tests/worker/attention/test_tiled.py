import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kvbaton.worker.attention.registry import ATTENTION_BACKENDS, attention_backend
from kvbaton.worker.attention.tiled import TorchBackend, TritonBackend
from kvbaton.worker.forward.cuda_graphs import graph_shapes, padded_shape
from kvbaton.worker.kernels.operands import BatchShape
from kvbaton.worker.kernels.tiles import TILE_TOKENS
from tests.tiny_models import save_tiny_model
from tests.worker.runner.driving import check_logits, imitate_graphs, open_runner

GRAPHS = graph_shapes(64, 1024)


@given(st.integers(0, 5), st.lists(st.integers(2, 400), max_size=12), st.booleans())
def test_tiles_cover_each_prefill_token_once_with_the_longest_context_first(decodes, prefills, padded):
    sizes, backend = np.array([1] * decodes + prefills, int), TorchBackend()
    starts, shape = np.arange(len(sizes)) * 77 % 300, BatchShape.of(sizes.tolist())
    shape = padded_shape(shape, GRAPHS) if padded else shape
    backend.prepare(starts, sizes, shape, words := np.zeros(backend.metadata_size(shape), np.int32))
    tiles = [tile for tile in backend.metadata(torch.from_numpy(words), shape).tiles.tolist() if tile[1]]
    rows = np.repeat(np.arange(len(sizes)), sizes)
    covered = [token for first, count in tiles for token in range(first, first + count)]
    assert sorted(covered) == list(range(decodes, len(rows)))
    assert all(count <= TILE_TOKENS and rows[first] == rows[first + count - 1] for first, count in tiles)
    positions = [starts[rows[first]] + first - sizes[: rows[first]].sum() for first, _ in tiles]
    assert positions == sorted(positions, reverse=True)


@pytest.mark.parametrize(("device", "expected"), [("cpu", TorchBackend), ("cuda", TritonBackend)])
def test_auto_is_the_back_end_of_the_device(device, expected):
    assert type(attention_backend("auto", torch.device(device))) is expected


def test_a_registered_back_end_is_prepared_before_every_forward_pass_and_replay(tmp_path, monkeypatch):
    calls = []

    class Recording(TorchBackend):
        def prepare(self, *arguments):
            calls.append("prepare")
            super().prepare(*arguments)

        def attend(self, *arguments):
            calls.append("attend")
            return super().attend(*arguments)

    model = save_tiny_model(tmp_path, "llama")
    monkeypatch.setitem(ATTENTION_BACKENDS, "recording", Recording)
    imitate_graphs(monkeypatch)
    runner = open_runner(tmp_path, attention="recording", chunk_tokens=100)
    calls.clear()
    check_logits(runner, model, length=30)
    assert calls and calls == ["prepare", "attend", "attend"] * (len(calls) // 3)
