import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import experts, experts_ref, lora, lora_ref
from kvbaton.worker.kernels.experts_ref import Routing
from kvbaton.worker.kernels.lora_operands import LORA_TILINGS, LoraBatch, LoraWeights
from kvbaton.worker.kernels.operands import Matrix

TOKENS = 90
RANKS = torch.tensor([[16, 0, 32, 5], [3, 20, 0, 7]]).int()


@pytest.fixture(params=LORA_TILINGS)
def tiling(request):
    return LORA_TILINGS[request.param]


def batch_on(device, tiling, counts=(70, 7, 13)):
    """Scattered tokens in full, partial and empty tiles."""
    tokens = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).split(counts)
    members = [
        (slot, tile) for slot, own in zip((2, 0, 1), tokens, strict=True) for tile in own.split(tiling.tokens)
    ]
    slots, order = torch.full([len(members) + 1], -1), torch.full([len(members) + 1, tiling.tokens], -1)
    token_slots = torch.empty(sum(counts))
    for index, (slot, tile) in enumerate(members):
        slots[index], order[index, : len(tile)], token_slots[tile] = slot, tile, slot
    return LoraBatch(*(each.int().to(device) for each in (slots, order, token_slots)), tiling)


def operands(target, widths, inputs):
    """What lies beyond the block that a rank ends in is NaN, and must not be read."""
    a = target.random(2, len(widths), 32, inputs, scale=inputs**-0.5)
    b = target.random(2, 32, sum(widths), scale=0.3)
    for adapter, ranks in enumerate(RANKS.tolist()):
        for module, columns in enumerate(b[adapter].split(widths, 1)):
            for side in (a[adapter, module], columns):
                side[ranks[module] :] = 0
                side[ranks[module] + -ranks[module] % 16 :] = torch.nan
    weights = LoraWeights(a, b, RANKS, widths)
    on_target = LoraWeights(*map(target.put, weights[:3]), widths)
    return target.random(TOKENS, sum(widths)), target.random(TOKENS, inputs), weights, on_target


@pytest.mark.parametrize(
    ("widths", "inputs", "scale"),
    [((272, 24, 24), 1100, 1.0), ((256,), 128, 0.6), ((40, 264, 4, 1), 24, 1.0)],
)
def test_lora_matches_reference(target, tiling, widths, inputs, scale):
    expected, x, weights, on_target = operands(target, widths, inputs)
    lora.add_lora(
        got := target.put(expected), target.put(x), on_target, batch_on(target.device, tiling), scale
    )
    lora_ref.add_lora(expected, x, weights, batch_on("cpu", tiling), scale)
    target.check(got, expected)


@pytest.mark.parametrize(("widths", "activation"), [((112, 112), "silu"), ((224,), "gelu_tanh")])
def test_gated_lora_matches_reference(target, tiling, widths, activation):
    both, x, weights, on_target = operands(target, widths, 64)
    batch = batch_on(target.device, tiling)
    got = lora.add_lora_and_gate(target.put(both), target.put(x), on_target, batch, activation)
    target.check(got, lora_ref.add_lora_and_gate(both, x, weights, batch_on("cpu", tiling), activation))


@pytest.mark.parametrize("per_token", [True, False])
def test_lora_on_the_local_experts_matches_reference(target, per_token):
    local, inputs, outputs = range(1, 4), 300, 520
    logits, x = torch.rand(9, 5).argsort(1) / 2, target.random(9 if per_token else 18, inputs)
    base = Matrix(target.random(3, outputs, inputs, scale=0.05), None)
    a, b = target.random(2, 3, 20, inputs, scale=0.05), target.random(2, 3, 20, outputs, scale=0.3)
    a[1, :, 3:] = b[1, :, 3:] = torch.nan

    def run(moe, kernels, put, device):
        routes = moe.route(put(x[:9]), put(logits), Routing(2, True), None, local, True)
        out = moe.grouped_matmul(put(x), put(base), routes, per_token, None)
        weights = LoraWeights(put(a), put(b), put(RANKS), (outputs,))
        batch = batch_on(device, LORA_TILINGS["few"], (4, 2, 3))
        kernels.add_expert_lora(out, put(x), weights, batch, routes, per_token)
        return out[(routes.experts >= local.start) & (routes.experts < local.stop)]

    expected = run(experts_ref, lora_ref, lambda value: value, "cpu")
    target.check(run(experts, lora, target.put, target.device), expected)
