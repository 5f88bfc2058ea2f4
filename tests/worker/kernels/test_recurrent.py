import numpy as np
import pytest
import torch

from kvbaton.worker.forward.input_batch import Inputs, Rows
from kvbaton.worker.kernels import convolution_ref, recurrent_ref, replay_ref
from kvbaton.worker.kernels.operands import SAMPLING_ROW, BatchShape, Norm, StateRows
from kvbaton.worker.kernels.recurrent_operands import COLUMN_RUN, Columns, DraftLog, Recurrence, Sizes
from kvbaton.worker.kvcache.allocator import FIRST_PAGE
from kvbaton.worker.protocol.scheduler_output import PageWrite, Row

pytest.importorskip("triton")
from kvbaton.worker.kernels import convolution, recurrent, replay
from tests.worker.kernels.conftest import GPU

SMALL = {"delta": Sizes(True, 4, 2, 32, 16, 4), "mamba": Sizes(False, 2, 2, 64, 48, 4)}
# Those of the benchmark, as are the pages, so that the two share their compiled kernels.
REAL = {"delta": Sizes(True, 32, 16, 128, 128, 4), "mamba": Sizes(False, 64, 1, 128, 64, 4)}
REAL_PAGE_WORDS = {"delta": 131072, "mamba": 32768}
FIRST_ROW = 5


def random_layer(sizes, target):
    vectors = sizes.channels + sizes.values
    runs = torch.randperm(vectors // COLUMN_RUN)[:, None] * COLUMN_RUN + torch.arange(COLUMN_RUN)
    channels, gates = runs.flatten().int().split([sizes.channels, sizes.values])
    scalars = (vectors + torch.randperm(sizes.heads * (1 + sizes.delta))).int()
    return Recurrence(
        sizes,
        Columns(channels, gates, scalars[: sizes.heads], scalars[sizes.heads :] if sizes.delta else None),
        filters=target.random(sizes.channels, 1, sizes.taps, scale=0.5),
        filter_bias=None if sizes.delta else target.random(sizes.channels, scale=0.5),
        log_decay=torch.linspace(-7, 1, sizes.heads),
        step_bias=torch.linspace(1, -5, sizes.heads),
        skip=None if sizes.delta else torch.randn(sizes.heads),
    )


def layer_on(target, layer):
    floats = {name: getattr(layer, name) for name in ("log_decay", "step_bias", "skip")}
    return target.put(layer)._replace(**{k: v.to(target.device) for k, v in floats.items() if v is not None})


def batch_of(rows, table, padding, device, slots=None):
    """rows: (start, size) of each slot. Padding is as a graph's: its rows lie over the chunks' tokens."""
    step = Rows([Row(slot, *row, False) for slot, row in zip(slots or range(len(rows)), rows, strict=True)])
    shape = BatchShape(*(size + padding if size else 0 for size in step.shape))
    inputs = Inputs(*table.shape, shape.tokens, torch.device(device))
    writes = [PageWrite(slot, 0, pages) for slot, pages in enumerate(table.tolist())]
    inputs.upload(step, [0] * step.shape.tokens, writes, np.zeros(0, SAMPLING_ROW), shape)
    return inputs.batch(shape)


def states_in(words, batch, sizes):
    page_rows = words.shape[1] // sizes.key_dim
    pool = words[:, : page_rows * sizes.key_dim].unflatten(1, (page_rows, -1))
    past = StateRows(pool, batch.page_table, FIRST_ROW + sizes.values, (sizes.taps - 1) * sizes.channel_rows)
    return StateRows(pool, batch.page_table, FIRST_ROW, sizes.values), past


def compare(target, kind, rows, padding, *, repeated=False):
    on_gpu = target.device == "cuda"
    sizes, page_words = (REAL[kind], REAL_PAGE_WORDS[kind]) if on_gpu else (SMALL[kind], 7 * 64 + 8)
    layer, tokens = random_layer(sizes, target), sum(size for _, size in rows)
    pages = (sizes.values + sizes.taps * sizes.channel_rows + FIRST_ROW) // (page_words // sizes.key_dim) + 1
    table = FIRST_PAGE + torch.randperm(len(rows) * pages).view(-1, pages)
    before = torch.randn(FIRST_PAGE + table.numel(), page_words)
    before[table[[start == 0 for start, _ in rows]]] = torch.nan
    projected = target.random(
        tokens + padding, sizes.channels + sizes.values + sizes.heads * (1 + sizes.delta)
    )
    if repeated:
        projected[1:] = projected[0]
    projected[tokens:] = torch.nan
    norm = Norm(target.random(sizes.value_dim if sizes.delta else sizes.values), 1e-6)
    words, own_words = before.clone(), before.to(target.device, copy=True)
    batch, own_batch = (batch_of(rows, table, padding, device) for device in ("cpu", target.device))
    (matrices, past), (own_matrices, own_past) = (
        states_in(words, batch, sizes),
        states_in(own_words, own_batch, sizes),
    )
    own, own_projected = layer_on(target, layer), target.put(projected)

    mixed = convolution.convolve(own_projected, own, own_past, own_batch)
    expected = convolution_ref.convolve(projected, layer, past, batch)
    for part in (
        slice(0, sizes.key_dim),
        slice(sizes.starts[1], sizes.starts[1] + sizes.key_dim),
        slice(None),
    ):
        target.check(mixed[:tokens, part], expected[:tokens, part])
    found = recurrent.recur(mixed, own_projected, own, own_matrices, own_batch)
    expected = recurrent_ref.recur(mixed.float().cpu(), projected, layer, matrices, batch)
    target.check(found[:tokens], expected[:tokens])
    for width in {len(norm.weight), sizes.value_dim if sizes.delta else sizes.values // 2}:
        normed = recurrent.gated_norm(found, own_projected, own, target.put(norm), width)
        expected = recurrent_ref.gated_norm(found.float().cpu(), projected, layer, norm, width)
        target.check(normed[:tokens], expected[:tokens])

    slots = torch.arange(len(rows))
    for got, wanted in ((own_matrices, matrices), (own_past, past)):
        target.check(got.read(slots.to(target.device)).flatten(1), wanted.read(slots).flatten(1))
        got.write(slots.to(target.device), wanted.read(slots).to(target.device))
    assert torch.equal(own_words.cpu().view(torch.int32), words.view(torch.int32)), "wrote beside the state"


def test_decode_rows_alone(target):
    compare(target, "delta", [(1, 1), (0, 1)], padding=1)


@pytest.mark.parametrize("kind", SMALL)
def test_chunks_beside_decode_rows(target, kind):
    compare(target, kind, [(4, 1), (7, 2), (3, 141), (0, 2), (5, 1)], padding=1)


@pytest.mark.parametrize("kind", SMALL)
def test_a_replayed_run_leaves_the_state_of_its_accepted_tokens_decoded_one_by_one(target, kind):
    on_gpu = target.device == "cuda"
    sizes, page_words = (REAL[kind], REAL_PAGE_WORDS[kind]) if on_gpu else (SMALL[kind], 7 * 64 + 8)
    # The start, the rows and the accepted rows of each sequence. The second follows on from the first's last position.
    runs = [(1, 2, 1), (3, 1, 1), (9, 5, 4), *[(70, 16, 16), (5, 3, 2)] * on_gpu]
    tokens = [
        (slot, start + at, at < kept) for slot, (start, size, kept) in enumerate(runs) for at in range(size)
    ]
    slots, starts, accepted = map(list, zip(*tokens, strict=True))
    pages = (sizes.values + sizes.taps * sizes.channel_rows + FIRST_ROW) // (page_words // sizes.key_dim) + 1
    table = FIRST_PAGE + torch.randperm(len(runs) * pages).view(-1, pages)
    before, layer = torch.randn(FIRST_PAGE + table.numel(), page_words), random_layer(sizes, target)
    projected = target.random(
        len(tokens) + 1, sizes.channels + sizes.values + sizes.heads * (1 + sizes.delta)
    )

    def step(place, kernels, words, rows, own, padding=0):
        batch = batch_of(
            [(starts[at], 1) for at in rows], table, padding, place.device, [slots[at] for at in rows]
        )
        matrices, past = states_in(words, batch, sizes)
        given = place.put(projected[rows + [-1] * padding])
        mixed = kernels[0].convolve(given, own, past, batch)
        return kernels[1].recur(mixed, given, own, matrices, batch)[: len(rows)], batch, matrices, past

    def speculate(place, kernels):
        log = DraftLog.zeros((2, len(tokens)), sizes, place.dtype, place.device)
        own = layer_on(place, layer)._replace(log=DraftLog(*(each[1] for each in log)))
        words = before.to(place.device, copy=True)
        found, batch, matrices, past = step(place, kernels, words, list(range(len(tokens))), own, padding=1)
        drafted = [(slots.index(slot), size) for slot, (_, size, _) in enumerate(runs) if size > 1]
        operands = [[(past.first, matrices.first)], drafted]
        firsts, drafted = (torch.tensor(each, dtype=torch.int32, device=place.device) for each in operands)
        last_layer, kept = DraftLog(*(each[1:] for each in log)), torch.tensor(accepted, device=place.device)
        kernels[2].replay(last_layer, sizes, matrices, firsts, drafted, kept, batch)
        return found[kept], words

    words, log = before.to(target.device, copy=True), DraftLog.zeros((1,), sizes, target.dtype, target.device)
    own = layer_on(target, layer)._replace(log=log)
    rows = [at for at, kept in enumerate(accepted) if kept]
    expected = torch.cat([step(target, (convolution, recurrent), words, [at], own)[0] for at in rows])
    found, replayed = speculate(target, (convolution, recurrent, replay))
    assert torch.equal(found, expected) and torch.equal(replayed, words)
    cpu = target._replace(device="cpu", dtype=torch.float32)
    found, replayed = speculate(cpu, (convolution_ref, recurrent_ref, replay_ref))
    target.check(expected, found)
    target.check(words, replayed)


def test_more_chunks_than_run_side_by_side(target, monkeypatch):
    monkeypatch.setattr("kvbaton.worker.kernels.recurrent_chunks._ROWS_OF_BATCH", 2)
    compare(target, "delta", [(0, 3), (2, 4), (1, 2)], padding=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", SMALL)
def test_long_chunks_after_many_decode_rows(kind):
    torch.manual_seed(0)
    compare(GPU, kind, [(9, 1)] * 33 + [(0, 640), (70, 65), (0, 64), (5, 333), (1, 3)], padding=2)


def test_a_repeated_token_in_16_bits(target):
    """Equal keys are the worst case of the triangular system."""
    if target.device == "cpu":
        target = target._replace(dtype=torch.float16)
    compare(target._replace(tolerance=3e-2), "delta", [(0, 70)], padding=0, repeated=True)
