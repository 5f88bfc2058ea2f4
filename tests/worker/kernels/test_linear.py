import pytest

pytest.importorskip("triton")

from kvbaton.worker.kernels import linear, linear_ref
from kvbaton.worker.kernels.operands import Linear, Norm

# Each tuned entry at its limit and below it, and a size that is left to cuBLAS.
LIMITS = sorted({most for table in linear.TUNED.values() for most in table})
TOKENS = sorted({*LIMITS, 3, LIMITS[-1] + 1})


@pytest.fixture(autouse=True)
def tuned_tiles_in_the_interpreter(target, monkeypatch):
    if target.device == "cpu":
        monkeypatch.setattr(linear, "_fits", lambda x: True)


@pytest.fixture(params=[(1, False), (0, True)], ids=["even", "ragged with bias"])
def layer(request, target):
    even, bias = request.param
    outputs, inputs = (128, 2048) if even else (76, 1096)
    weight = target.random(outputs, inputs, scale=inputs**-0.5)
    return Linear(weight, target.random(outputs) if bias else None)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("operation", ["norm_linear", "norm_gated_linear"])
def test_normed_product_matches_reference(target, layer, operation, tokens):
    inputs = layer.weight.shape[1]
    arguments = target.random(tokens, inputs, scale=3), Norm(target.random(inputs), 0.5), layer
    got = getattr(linear, operation)(*map(target.put, arguments))
    target.check(got.flatten(), getattr(linear_ref, operation)(*arguments).flatten())


@pytest.mark.parametrize("tokens", TOKENS)
def test_product_is_added_to_the_residual(target, layer, tokens):
    expected, x = (target.random(tokens, width) for width in layer.weight.shape)
    got = target.put(expected)
    linear.add_linear(got, target.put(x), target.put(layer))
    linear_ref.add_linear(expected, x, layer)
    target.check(got, expected)
