"""Low-rank adapters, several in one batch, in torch."""

from functools import lru_cache

import torch.nn.functional as F
from torch import Tensor

from .operands import Groups, Lora


def adapt(out: Tensor, x: Tensor, lora: Lora, groups: Groups) -> None:
    """out [tokens, outputs] += B A x [tokens, inputs], by each token's own adapter"""
    for adapter, tokens in _members(groups):
        own, start = x.index_select(0, tokens), 0
        for part, (width, rank) in enumerate(zip(lora.widths, lora.ranks[adapter].tolist(), strict=False)):
            if rank:
                low = F.linear(own, lora.a[adapter, part, :rank])
                out[:, start : start + width].index_add_(
                    0, tokens, low @ lora.b[adapter, :rank, start : start + width]
                )
            start += width


def adapt_and_gate(both: Tensor, x: Tensor, lora: Lora, groups: Groups) -> Tensor:
    """Adapt `both`, which may be overwritten. Its first half then gates the second: [tokens, outputs / 2]."""
    adapt(both, x, lora, groups)
    gate, up = both.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


@lru_cache(maxsize=1)  # every product of a step asks for the same
def _members(groups: Groups) -> list[tuple[int, Tensor]]:
    """The tokens of each adapter, by its index in a Lora."""
    tiles = {place: groups.order[groups.places == place] for place in groups.places.unique().tolist()}
    return [(place - 1, tokens[tokens >= 0].long()) for place, tokens in tiles.items() if place > 0]
