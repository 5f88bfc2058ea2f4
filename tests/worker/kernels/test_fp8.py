import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import attention, attention_ref, rope, rope_ref
from kvbaton.worker.kernels.fp8_ref import FP8, dequantize, quantize
from kvbaton.worker.kernels.operands import Rope
from tests.worker.kernels.scenes import LAYER, scene


@pytest.mark.parametrize(("width", "group"), [(100, 0), (100, 128), (129, 128), (576, 128), (96, 32)])
def test_rounding_keeps_three_bits_of_each_value_whatever_its_neighbours_scale(width, group):
    x = (1 + torch.rand(5, width, generator=torch.Generator().manual_seed(0))) * torch.logspace(-9, 9, 5)[
        :, None
    ]
    x *= 1e6 ** (torch.arange(width) // (group or width) % 2)
    x[2] = 0
    assert ((dequantize(*quantize(x, group)) - x).abs() <= x / 16).all()


@pytest.mark.parametrize("window", [0, 40])
def test_keys_and_values_saturate_and_are_attended_to(target, window):
    pool, batch, on_target = scene(target, [(2, 1), (70, 1), (0, 7), (29, 20)], 2, 64, 16, window=window)
    qkv, plain, pool = (
        target.random(len(batch.tokens), 8 * 64),
        Rope(None, None, None, kv_scales=(0.25, 2.0)),
        pool.to(FP8),
    )
    qkv[:, -1] = 1e4
    got_pool = target.put(pool)
    got = rope.rotate_and_store(target.put(qkv), plain, got_pool, LAYER, on_target)
    queries = rope_ref.rotate_and_store(qkv, plain, pool, LAYER, batch)
    torch.testing.assert_close(got_pool.float().cpu(), pool.float(), rtol=0, atol=0, equal_nan=True)
    assert (pool.float() == 448).sum() == len(qkv)
    expected = attention_ref.attend(queries, pool, LAYER, batch, None, window)
    target.check(attention.attend(got, got_pool, LAYER, on_target, None, window), expected)
