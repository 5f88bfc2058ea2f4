"""Attention in batches of very unequal lengths: it is right, and a row's result does not depend on its neighbours."""

from dataclasses import replace
from itertools import product

import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import attention, attention_ref, invariance, mla, mla_ref
from kvbaton.worker.kernels.fp8_ref import FP8
from kvbaton.worker.kernels.hopper.attention_variant import Variant
from kvbaton.worker.kernels.hopper.matmul import HEIGHTS, matmul_spec
from kvbaton.worker.kernels.hopper.mla import prefill_spec
from kvbaton.worker.kernels.hopper.nvrtc import compile_kernel
from kvbaton.worker.kernels.hopper.recurrence import recurrence_specs
from kvbaton.worker.kernels.recurrent_operands import Sizes
from kvbaton.worker.kernels.splits import Splitting
from tests.worker.kernels.conftest import GPU
from tests.worker.kernels.scenes import LAYER, scene


def decode_rows(target):
    """Lengths on both sides of each change in the size of a split. The interpreter gets by with smaller ones."""
    lengths = [1, 64, 65, 257, 600] if target.device == "cpu" else [1, 64, 65, 513, 16384, 16385, 33000]
    return [(length - 1, 1) for length in lengths], max(lengths)


def only(batch, row):
    """As if the row were alone, beside padding."""
    lengths = torch.zeros_like(batch.lengths[: row + 1])
    lengths[row] = batch.lengths[row]
    return replace(batch, lengths=lengths)


@pytest.mark.parametrize("window", [0, 256])
def test_decode_rows_are_right_and_the_same_as_alone(target, monkeypatch, window):
    if target.device == "cpu":
        monkeypatch.setattr(attention, "SPLITTING", Splitting(128, 2, 4))
    spans, context = decode_rows(target)
    pool, batch, on_target = scene(target, spans, 1, 128, 16, window=window, context=context)
    queries = target.random(len(spans), 4, 128, scale=3)
    operands = target.put(queries), target.put(pool), LAYER
    got = attention.attend(*operands, on_target, None, window)
    target.check(got, attention_ref.attend(queries, pool, LAYER, batch, None, window))
    for row in (2, len(spans) - 1):
        assert torch.equal(attention.attend(*operands, only(on_target, row), None, window)[row], got[row])


@pytest.mark.parametrize("heads", [16, 40])
def test_latent_decode_rows_are_right_and_the_same_as_alone(target, heads):
    (spans, context), (rank, rope_dim) = (
        decode_rows(target),
        (32, 16) if target.device == "cpu" else (512, 64),
    )
    pool, batch, on_target = scene(target, spans, 1, rank + rope_dim, 16, planes=1, context=context)
    queries = target.random(len(spans), heads, rank), target.random(len(spans), heads, rope_dim)
    operands = *map(target.put, queries), target.put(pool), LAYER
    got = mla.attend(*operands, on_target, 0.1)
    target.check(got, mla_ref.attend(*queries, pool, LAYER, batch, 0.1))
    assert torch.equal(mla.attend(*operands, only(on_target, 3), 0.1)[3], got[3])


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dim"), [(12, 64), (2, 48)])
def test_more_decode_rows_than_the_gpu_takes_at_once(heads, dim):
    spans = [(row * 7 % 1100, 1) for row in range(300)]
    pool, batch, on_gpu = scene(GPU, spans, 1, dim, 16, context=1100)
    queries = GPU.random(300, heads, dim)
    operands = GPU.put(queries), GPU.put(pool), LAYER, on_gpu
    got = attention.attend(*operands)
    GPU.check(got, attention_ref.attend(queries, pool, LAYER, batch))
    assert torch.equal(attention.attend(*operands), got)


# head size, page size, window, whether the pool is FP8, the queries' type
VARIANTS = [
    (128, 16, 0, False, torch.bfloat16),
    (128, 16, 0, True, torch.bfloat16),
    (128, 256, 300, False, torch.float16),
    (512, 16, 0, False, torch.bfloat16),
    (512, 32, 0, True, torch.bfloat16),
    (128, 64, 1000, True, torch.float16),
    (64, 16, 77, False, torch.bfloat16),
    (256, 16, 1024, False, torch.bfloat16),
    (256, 32, 0, True, torch.bfloat16),
    (96, 8, 0, False, torch.bfloat16),  # for the Triton kernels
]


PROMPTS = {
    "many tiles": [(4000, 1), (0, 2), (4097, 3), (0, 4000), (3333, 700), (127, 129)],
    "few tiles over long contexts": [
        (0, 1),
        (16, 1),
        (511, 1),
        (512, 1),
        (8998, 1),
        (9000, 131),
        (0, 40),
        (2559, 17),
    ],
}


@pytest.mark.gpu
@pytest.mark.parametrize(("prompts", "invariant"), list(product(PROMPTS, (False, True))))
@pytest.mark.parametrize(("dim", "page_size", "window", "fp8", "dtype"), VARIANTS, ids=str)
def test_mixed_batches_are_right_and_repeatable(prompts, invariant, dim, page_size, window, fp8, dtype):
    invariance.set_enabled(invariant)
    target, spans = GPU._replace(dtype=dtype), PROMPTS[prompts]
    pool, batch, on_gpu = scene(target, spans, 2, dim, page_size, window=window, context=max(map(sum, spans)))
    pool, queries = pool.to(FP8) if fp8 else pool, target.random(len(batch.tokens), 12, dim, scale=3)
    operands = target.put(queries), target.put(pool), LAYER, on_gpu, None, window
    got = attention.attend(*operands)
    target.check(got, attention_ref.attend(queries, pool, LAYER, batch, None, window))
    assert all(torch.equal(attention.attend(*operands), got) for _ in range(10))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "page_size", "dtype"),
    [(16, 16, torch.bfloat16), (5, 4, torch.float16), (128, 64, torch.bfloat16)],
    ids=str,
)
def test_mixed_latent_batches_are_right_and_repeatable(heads, page_size, dtype):
    target, spans = GPU._replace(dtype=dtype), [(900, 1), (0, 2), (0, 200), (127, 3), (2000, 35)]
    pool, batch, on_gpu = scene(target, spans, 1, 576, page_size, planes=1, context=2035)
    queries = target.random(len(batch.tokens), heads, 512), target.random(len(batch.tokens), heads, 64)
    operands = *map(target.put, queries), target.put(pool), LAYER, on_gpu, 0.1
    got = mla.attend(*operands)
    target.check(got, mla_ref.attend(*queries, pool, LAYER, batch, 0.1))
    assert all(torch.equal(mla.attend(*operands), got) for _ in range(10))


def launches():
    yield from (matmul_spec(torch.bfloat16, tokens) for tokens in HEIGHTS)
    yield from recurrence_specs(torch.bfloat16, Sizes(True, 32, 16, 128, 128, 4), 131072, 1024)
    yield from recurrence_specs(torch.float16, Sizes(False, 64, 1, 128, 64, 4), 32768, 256)
    yield prefill_spec(torch.bfloat16, 16, 16, 16 * 576, 16 * 192, 192)
    yield Variant(
        torch.bfloat16, False, 16, 1, 192, 128, 0, 128, 3648, 192, 16 * 40960, 40960, 2048
    ).prefill()
    wide = Variant(torch.bfloat16, False, 32, 16, 512, 256, 0, 16, 9216, 512, 163840, 81920, 8192, slices=2)
    yield from (wide.prefill(), wide.decode(256))
    with_sinks = Variant(
        torch.bfloat16, False, 64, 8, 64, 64, 128, 16, 5120, 64, 196608, 24576, 4096, sinks=True
    )
    yield from (with_sinks.prefill(), with_sinks.decode(256), with_sinks.quick_decode(256))
    for dim, page, window, fp8, dtype in VARIANTS[:2] + VARIANTS[-4:-1]:
        strides = 12 * dim, dim, 4 * page * dim, 2 * page * dim, 8 * dim
        variant = Variant(dtype, fp8, 8, 4, dim, dim, window, page, *strides)
        yield from (
            variant.prefill(),
            variant._replace(folds=True).prefill(),
            variant.decode(256),
            variant.quick_decode(256),
        )


@pytest.mark.parametrize("launch", list(launches()), ids=lambda launch: launch.name)
def test_the_hopper_kernels_compile_and_keep_their_products_in_the_background(launch):
    """Where it lacks registers, the assembler waits for each product, and only mentions that in its report."""
    code, report = compile_kernel(launch)
    assert code.startswith(b"\x7fELF")
    assert "registers" in report and "Performance Loss" not in report and "injected" not in report
    assert "decode" not in launch.name or " 0 bytes spill stores" in report
