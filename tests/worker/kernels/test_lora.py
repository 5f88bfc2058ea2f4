import pytest
import torch

pytest.importorskip("triton")

from kvbaton.worker.kernels import lora, lora_ref
from kvbaton.worker.kernels.operands import LORA_TILES, Groups, Lora

TOKENS = 90
RANKS = torch.tensor([[16, 0, 32, 0], [3, 20, 0, 0]]).int()


@pytest.fixture(params=LORA_TILES)
def tiles(request):
    return LORA_TILES[request.param]


def groups_on(device, tiles):
    """Scattered tokens in full, part and empty tiles."""
    tokens = torch.randperm(TOKENS, generator=torch.Generator().manual_seed(0)).split([70, 7, 13])
    members = [
        (place, tile)
        for place, own in zip((2, 0, 1), tokens, strict=True)
        for tile in own.split(tiles.tokens)
    ]
    places, order = torch.full([len(members) + 1], -1), torch.full([len(members) + 1, tiles.tokens], -1)
    for index, (place, tile) in enumerate(members):
        places[index], order[index, : len(tile)] = place, tile
    return Groups(places.int().to(device), order.int().to(device), tiles)


def operands(target, widths, inputs):
    """What lies beyond the block that a rank ends in is NaN, and must not be read."""
    a = target.random(2, len(widths), 32, inputs, scale=inputs**-0.5)
    b = target.random(2, 32, sum(widths), scale=0.3)
    for adapter, ranks in enumerate(RANKS.tolist()):
        for part, columns in enumerate(b[adapter].split(widths, 1)):
            for side in (a[adapter, part], columns):
                side[ranks[part] :] = 0
                side[ranks[part] + -ranks[part] % 16 :] = torch.nan
    return target.random(TOKENS, sum(widths)), target.random(TOKENS, inputs), a, b


@pytest.mark.parametrize(("widths", "inputs"), [((272, 24, 24), 1100), ((256,), 128)])
def test_adapted_product_matches_reference(target, tiles, widths, inputs):
    expected, x, a, b = operands(target, widths, inputs)
    got, on_target = target.put(expected), Lora(*map(target.put, (a, b, RANKS)), widths)
    lora.adapt(got, target.put(x), on_target, groups_on(target.device, tiles))
    lora_ref.adapt(expected, x, Lora(a, b, RANKS, widths), groups_on("cpu", tiles))
    target.check(got, expected)


def test_adapted_gate_matches_reference(target, tiles):
    both, x, a, b = operands(target, (112, 112), 64)
    on_target = Lora(*map(target.put, (a, b, RANKS)), (112, 112))
    got = lora.adapt_and_gate(target.put(both), target.put(x), on_target, groups_on(target.device, tiles))
    target.check(
        got, lora_ref.adapt_and_gate(both, x, Lora(a, b, RANKS, (112, 112)), groups_on("cpu", tiles))
    )
