import pytest

pytest.importorskip("triton")

from kvbaton.worker.kernels import elementwise, gated_matmul, linear, linear_ref
from kvbaton.worker.kernels.operands import Linear, Norm

# Tokens, outputs, inputs and bias: for the matvec, for cuBLAS, and for the fused gate.
CASES = [(1, 64, 2048, False), (1, 38, 4102, True), (3, 76, 2120, True), (3, 96, 64, False)]
CASES.append((linear.FUSED_GATE_TOKENS + 40, 416, 208, False))


@pytest.fixture(autouse=True)
def fused_gate_on_small_inputs(target, monkeypatch):
    if target.device == "cpu":
        monkeypatch.setattr(linear, "_has_tma", lambda x: True)
    monkeypatch.setattr(gated_matmul, "_BAND", 3)  # so that a few tiles make a whole band and a part


@pytest.fixture(params=CASES, ids=str)
def case(request, target):
    tokens, outputs, inputs, bias = request.param
    weight = target.random(outputs, inputs, scale=inputs**-0.5)
    return tokens, Linear(weight, target.random(outputs) if bias else None)


@pytest.mark.parametrize("operation", ["norm_linear", "norm_gated_linear"])
def test_normed_product_matches_reference(target, case, operation):
    tokens, layer = case
    inputs = layer.weight.shape[1]
    arguments = target.random(tokens, inputs, scale=3), Norm(target.random(inputs), 0.5), layer
    got = getattr(linear, operation)(*map(target.put, arguments))
    target.check(got.flatten(), getattr(linear_ref, operation)(*arguments).flatten())


@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_norm_offsets_gelu_and_scales_match_reference(target, monkeypatch, tokens):
    monkeypatch.setattr(linear, "FUSED_GATE_TOKENS", 20)
    x, norm = target.random(tokens, 64), Norm(target.random(64, scale=0.3), 0.5, 1.0)
    layer = Linear(target.random(64, 64, scale=0.2), None)
    for operation, rest in (("norm_linear", ()), ("norm_gated_linear", ("gelu_tanh",))):
        got = getattr(linear, operation)(*map(target.put, (x, norm, layer)), *rest)
        target.check(got.flatten(), getattr(linear_ref, operation)(x, norm, layer, *rest).flatten())
    expected = target.random(tokens, 64)
    got, layer = target.put(expected), layer._replace(bias=target.random(64))
    linear.add_linear(got, target.put(x), target.put(layer), 0.3)
    linear_ref.add_linear(expected, x, layer, 0.3)
    elementwise.add_norm(got, target.put(x), target.put(norm), 0.7)
    linear_ref.add_norm(expected, x, norm, 0.7)
    target.check(got, expected)


def test_product_is_added_to_the_residual(target, case):
    tokens, layer = case
    expected, x = (target.random(tokens, width) for width in layer.weight.shape)
    got = target.put(expected)
    linear.add_linear(got, target.put(x), target.put(layer))
    linear_ref.add_linear(expected, x, layer)
    target.check(got, expected)
