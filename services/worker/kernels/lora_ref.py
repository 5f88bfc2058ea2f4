"""LoRA with several adapters in one batch, in torch."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from .experts_ref import Routes
from .linear_ref import gate
from .lora_operands import LoraBatch, LoraWeights


def add_lora(out: Tensor, x: Tensor, lora: LoraWeights, batch: LoraBatch, scale: float = 1.0) -> None:
    """out [tokens, outputs] += scale * B A x [tokens, inputs], by each token's own adapter"""
    for index, tokens in _tokens_by_adapter(batch):
        own, start = x.index_select(0, tokens), 0
        for module, (width, rank) in enumerate(zip(lora.widths, lora.ranks[index].tolist(), strict=False)):
            if rank:
                delta = (
                    F.linear(own, lora.a[index, module, :rank]) @ lora.b[index, :rank, start : start + width]
                )
                out[:, start : start + width].index_add_(0, tokens, delta.to(out.dtype), alpha=scale)
            start += width


def add_lora_and_gate(
    both: Tensor, x: Tensor, lora: LoraWeights, batch: LoraBatch, activation: str = "silu"
) -> Tensor:
    """`add_lora` on `both`, which may be overwritten. Its first half then gates the second: [tokens, outputs / 2]."""
    add_lora(both, x, lora, batch)
    return gate(both, activation)


def add_expert_lora(
    out: Tensor, x: Tensor, lora: LoraWeights, batch: LoraBatch, routes: Routes, per_token: bool
) -> None:
    """Add B A x to the ungated result of `grouped_matmul`, by each pair's own adapter and expert."""
    assert routes.experts is not None
    pair_slots, experts = batch.token_slots.repeat_interleave(routes.top), routes.experts - routes.local.start
    for index, _ in _tokens_by_adapter(batch):
        if rank := int(lora.ranks[index, 0]):
            wanted = (pair_slots == index + 1) & (experts >= 0) & (experts < len(routes.local))
            for expert in experts[wanted].unique().tolist():
                (pairs,) = torch.where(wanted & (experts == expert))
                low = F.linear(x[pairs // routes.top if per_token else pairs], lora.a[index, expert, :rank])
                out.index_add_(0, pairs, low @ lora.b[index, expert, :rank])


@lru_cache(maxsize=1)  # every layer of a step asks for the same
def _tokens_by_adapter(batch: LoraBatch) -> list[tuple[int, Tensor]]:
    """Each adapter's index in a `LoraWeights`, and its tokens."""
    slots = batch.token_slots
    return [(slot - 1, torch.where(slots == slot)[0]) for slot in slots.unique().tolist() if slot]
