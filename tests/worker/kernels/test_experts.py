import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import experts, experts_ref, routing
from kvbaton.worker.kernels.experts_ref import Mixture, Routing
from kvbaton.worker.kernels.fp8_ref import quantise
from kvbaton.worker.kernels.operands import Linear

HIDDEN, WIDTH, EXPERTS = 256, 80, 6
ROUTINGS = {
    "softmax": Routing(3, False),
    "normalised": Routing(8, True),
    "grouped": Routing(5, True, 2.5, torch.linspace(-0.2, 0.2, 30).roll(7), groups=5, top_groups=2),
}


def distinct_logits(tokens, count):
    """Without ties, and exact in any number type."""
    return (torch.rand(tokens, count).argsort(1) - count // 2) / 8


@pytest.mark.parametrize("name", ROUTINGS)
def test_routes_match_reference_and_survive_padding(target, name):
    rule, logits = ROUTINGS[name], distinct_logits(7, 30)
    logits[5], logits[6, ::2] = torch.nan, torch.inf
    on_target = rule if rule.bias is None else rule._replace(bias=rule.bias.to(target.device))
    routes = routing.route(
        target.put(torch.zeros(7, 8)), target.put(logits), Mixture(on_target, None, None, None)
    )
    listed = [
        pairs[:count].tolist()
        for pairs, count in zip(routes.pairs.cpu(), routes.counts.tolist(), strict=True)
    ]
    owners = {pair: expert for expert, pairs in enumerate(listed) for pair in pairs}
    chosen = [[owners[token * rule.top + rank] for rank in range(rule.top)] for token in range(7)]
    weights, expected = experts_ref.route(logits[:5], rule)
    assert chosen[:5] == expected.tolist()
    assert all(len(set(each)) == rule.top for each in chosen)
    target.check(routes.weights[:5, :-1], weights)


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
    monkeypatch.setattr(experts, "choose_tile", lambda *_: experts.TILES[most])
    if target.device == "cpu":  # the interpreter takes as long for a token as for a tile
        monkeypatch.setitem(experts.TILES, most, experts.TILES[most]._replace(pairs=16))
        tokens = 20
    logits = distinct_logits(tokens, EXPERTS)
    logits[:, 1], logits[:, 2] = -4, 1  # one expert has no token, and one has more than a tile
    own = range(1, 4) if shared == "plain" else range(EXPERTS)  # as on one of several ranks

    def stack(*shape):
        weight = target.random(len(own), *shape, scale=0.1)
        values, scales = (weight, None) if group is None else quantise(weight, group)
        return Linear(values, None, scales)

    gate = target.random(1, HIDDEN, scale=0.1) if shared == "gated" else None
    mixture = Mixture(Routing(2, True), stack(2 * WIDTH, HIDDEN), stack(HIDDEN, WIDTH), gate, own.start)
    residual, x, extra = (target.random(tokens, HIDDEN) for _ in range(3))
    operands = x, logits, mixture, extra if shared else None, 0.7
    got = target.put(residual)
    experts.add_experts(got, *map(target.put, operands))
    experts_ref.add_experts(residual, *operands)
    target.check(got, residual)
