import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import experts, experts_ref
from kvbaton.worker.kernels.experts_ref import Routing
from kvbaton.worker.kernels.fp8_ref import quantize
from kvbaton.worker.kernels.operands import Matrix

HIDDEN, WIDTH, EXPERTS = 256, 80, 6
ROUTINGS = {
    "softmax": Routing(3, False),
    "normalized": Routing(8, True),
    "scaled": Routing(4, True, logit_scale=0.25, expert_scales=torch.linspace(0.5, 2, 30)),
    "grouped": Routing(5, True, 2.5, torch.linspace(-0.2, 0.2, 30).roll(7), groups=5, top_groups=2),
}


def distinct_logits(tokens, count):
    """Without ties, and exact in any dtype."""
    return (torch.rand(tokens, count).argsort(1) - count // 2) / 8


def moved(rule, target):
    """Unlike `target.put`, it leaves the bias in float32."""
    return Routing(*(each.to(target.device) if torch.is_tensor(each) else each for each in rule))


@pytest.mark.parametrize("name", ROUTINGS)
def test_routes_match_reference_and_survive_padding(target, name):
    rule, logits = ROUTINGS[name], distinct_logits(7, 30)
    logits[5], logits[6, ::2] = torch.nan, torch.inf
    routes = experts.route(
        target.put(torch.zeros(7, 8)), target.put(logits), moved(rule, target), None, range(30), True
    )
    listed = [
        pairs[:count].tolist()
        for pairs, count in zip(routes.pairs.cpu(), routes.counts.tolist(), strict=True)
    ]
    owners = {pair: expert for expert, pairs in enumerate(listed) for pair in pairs}
    chosen = [[owners[token * rule.top + rank] for rank in range(rule.top)] for token in range(7)]
    weights, expected = experts_ref.top_experts(logits[:5], rule)
    assert chosen[:5] == expected.tolist()
    assert routes.experts.view(7, -1).tolist() == chosen
    assert all(len(set(each)) == rule.top for each in chosen)
    target.check(routes.weights[:5, :-1], weights)


@pytest.mark.parametrize("name", ["softmax", "grouped"])
def test_a_lone_token_sets_every_count(target, monkeypatch, name):
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: torch.full(shape, 7, **options))
    rule, logits, x = ROUTINGS[name], distinct_logits(1, 30), torch.zeros(1, 8)
    routes = experts.route(target.put(x), target.put(logits), moved(rule, target), None, range(30), False)
    expected = experts_ref.route(x, logits, rule, None, range(30), False)
    assert torch.equal(routes.counts.cpu(), expected.counts)
    assert torch.equal(routes.pairs.cpu()[expected.counts > 0], expected.pairs[expected.counts > 0])


def test_the_clamped_gate_and_the_biases_match_reference(target):
    logits, residual, width = distinct_logits(5, EXPERTS), target.random(5, HIDDEN), 1100
    both, outputs = target.random(10, 2 * width, scale=3), target.random(10, HIDDEN)
    biases = target.random(EXPERTS, 2 * width), target.random(EXPERTS, HIDDEN)

    def run(kernels, put):
        routes = kernels.route(put(residual), put(logits), Routing(2, True), None, range(EXPERTS), True)
        kernels.add_weighted(total := put(residual.clone()), put(outputs), routes, None, 1.0, put(biases[1]))
        return kernels.clamped_gate(put(both), put(biases[0]), routes, 2.0), total

    for got, expected in zip(run(experts, target.put), run(experts_ref, lambda value: value), strict=True):
        target.check(got, expected)


@pytest.mark.parametrize(
    ("most", "tokens", "shared", "group"),
    [
        (8, 20, "gated", None),
        (64, 70, "plain", None),
        (1 << 30, 140, None, None),
        (64, 70, None, 0),
        (8, 20, "plain", 64),
    ],
)
def test_experts_match_reference(target, monkeypatch, most, tokens, shared, group):
    monkeypatch.setattr(experts, "choose_config", lambda *_: experts.CONFIGS[most])
    if target.device == "cpu":  # the interpreter takes as long for a token as for a tile
        monkeypatch.setitem(experts.CONFIGS, most, experts.CONFIGS[most]._replace(pairs=16))
        tokens = 20
    logits = distinct_logits(tokens, EXPERTS)
    logits[:, 1], logits[:, 2] = -4, 1  # one expert has no token, and one has more than a tile
    own = range(1, 4) if shared == "plain" else range(EXPERTS)  # as on one of several ranks

    def stack(*shape):
        weight = target.random(len(own), *shape, scale=0.1)
        values, scales = (weight, None) if group is None else quantize(weight, group)
        return Matrix(values, None, scales)

    gate = target.random(1, HIDDEN, scale=0.1) if shared == "gated" else None
    gate_up, down = stack(2 * WIDTH, HIDDEN), stack(HIDDEN, WIDTH)
    residual, x, extra = (target.random(tokens, HIDDEN) for _ in range(3))

    def run(kernels, put):
        routes = kernels.route(put(x), put(logits), Routing(2, True), put(gate), own, False)
        inner = kernels.grouped_matmul(put(x), put(gate_up), routes, True, "silu" if shared else "gelu_tanh")
        outputs = kernels.grouped_matmul(inner, put(down), routes, False, None)
        kernels.add_weighted(
            total := put(residual.clone()), outputs, routes, put(extra if shared else None), 0.7
        )
        return total

    target.check(run(experts, target.put), run(experts_ref, lambda value: value))
