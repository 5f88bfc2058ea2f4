import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from kvbaton.worker.kernels import attention, attention_ref, fp8, linear, linear_ref, rope, rope_ref
from kvbaton.worker.kernels.fp8_ref import FP8, quantise, rounded, widen
from kvbaton.worker.kernels.operands import Linear, Norm, Rope
from tests.worker.kernels.scenes import LAYER, scene


@pytest.mark.parametrize(("width", "group"), [(100, 0), (100, 128), (129, 128), (576, 128), (96, 32)])
def test_rounding_keeps_three_bits_of_each_value_whatever_its_neighbours_scale(width, group):
    x = (1 + torch.rand(5, width, generator=torch.Generator().manual_seed(0))) * torch.logspace(-9, 9, 5)[
        :, None
    ]
    x *= 1e6 ** (torch.arange(width) // (group or width) % 2)
    x[2] = 0
    assert ((widen(*quantise(x, group)) - x).abs() <= x / 16).all()


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "group", "bias"),
    [
        (1, 38, 4120, 0, True),
        (1, 20, 1200, 128, False),
        (3, 140, 512, 0, True),
        (2, 16, 12288, 0, False),
        (40, 76, 300, 128, True),
        (200, 64, 96, 32, False),
        (440, 300, 144, 0, False),
    ],
)
def test_products_match_the_reference_on_rounded_inputs(
    target, monkeypatch, tokens, outputs, inputs, group, bias
):
    if target.device == "cpu":  # the interpreter takes as long for a token as for a tile
        tile = next(tile for most, tile in fp8.TILES.items() if tokens <= most)
        monkeypatch.setattr(fp8, "is_hopper", lambda _: True)
        monkeypatch.setattr(fp8, "TILES", {tokens: tile._replace(tokens=4)})
        tokens = min(tokens, 3 + tokens // 40)
    monkeypatch.setattr(fp8, "_BAND", 3)
    uneven = torch.rand(outputs, 1) * (1 + torch.arange(inputs) // 32 % 5)
    values, scales = quantise(target.random(outputs, inputs) * uneven / inputs**0.5, group)
    layer = Linear(values, target.random(outputs) if bias else None, scales)
    x, norm = target.random(tokens, inputs, scale=3), Norm(target.random(inputs), 0.5, 1.0)
    plain, normed = (each if tokens == 1 else rounded(each) for each in (x, linear_ref.rms_norm(x, norm)))
    residual, (gate, up) = target.random(tokens, outputs), linear_ref.product(normed, layer).chunk(2, 1)
    expected = {
        "product": linear_ref.product(plain, layer),
        "normed": torch.cat([gate, up], 1),
        "silu": F.silu(gate) * up,
        "gelu": F.gelu(gate, approximate="tanh") * up,
        "added": residual + 0.3 * linear_ref.product(plain, layer),
    }
    x, norm, layer, residual = map(target.put, (x, norm, layer, residual))
    linear.add_linear(residual, x, layer, 0.3)
    got = {
        "product": linear.product(x, layer),
        "normed": linear.norm_linear(x, norm, layer),
        "silu": linear.norm_gated_linear(x, norm, layer),
        "gelu": linear.norm_gated_linear(x, norm, layer, "gelu_tanh"),
        "added": residual,
    }
    for name in expected:  # an input that lies between two FP8 values may go either way
        target._replace(tolerance=max(target.tolerance, 1e-3)).check(
            got[name].flatten(), expected[name].flatten()
        )


@pytest.mark.parametrize("window", [0, 40])
def test_keys_and_values_saturate_and_are_attended_to(target, monkeypatch, window):
    monkeypatch.setattr(attention, "_BUSY_PROGRAMS", 16)
    pool, batch, on_target = scene(target, [(2, 1), (70, 1), (0, 7), (29, 20)], 2, 64, 16, window=window)
    qkv, plain, pool = target.random(len(batch.tokens), 8 * 64), Rope(None, None, None), pool.to(FP8)
    qkv[:, -1] = 1e4
    got_pool = target.put(pool)
    got = rope.rotate_and_store(target.put(qkv), plain, got_pool, LAYER, on_target)
    queries = rope_ref.rotate_and_store(qkv, plain, pool, LAYER, batch)
    torch.testing.assert_close(got_pool.float().cpu(), pool.float(), rtol=0, atol=0, equal_nan=True)
    assert (pool.float() == 448).sum() == len(qkv)
    expected = attention_ref.attend(queries, pool, LAYER, batch, None, window)
    target.check(attention.attend(got, got_pool, LAYER, on_target, None, window), expected)
