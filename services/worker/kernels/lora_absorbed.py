"""LoRA on MLA's `kv_b_proj`, in torch on any device. All shapes are fixed, so it runs in a CUDA graph.

That projection is never applied to the cached latents. Its key rows multiply the queries, and its value rows the
attention's output. An adapter's B A is absorbed in the same way, for each token with its own adapter.
"""

import torch
from torch import Tensor

from .lora_operands import LoraBatch, LoraWeights


def add_to_queries(absorbed: Tensor, queries: Tensor, lora: LoraWeights, batch: LoraBatch) -> None:
    """absorbed [tokens, heads, latent] += queries [tokens, heads, key dim] B_keys A"""
    a, b = _tile_weights(lora, batch, queries.shape[1])
    low = torch.einsum("sthk,srhk->sthr", queries[batch.order], b[..., : queries.shape[2]])
    _scatter_add(absorbed, torch.einsum("sthr,srl->sthl", low, a), lora, batch)


def add_to_values(values: Tensor, latents: Tensor, lora: LoraWeights, batch: LoraBatch) -> None:
    """values [tokens, heads, value dim] += B_values A latents [tokens, heads, latent]"""
    a, b = _tile_weights(lora, batch, values.shape[1])
    low = torch.einsum("sthl,srl->sthr", latents[batch.order], a)
    _scatter_add(values, torch.einsum("sthr,srhv->sthv", low, b[..., -values.shape[2] :]), lora, batch)


def _tile_weights(lora: LoraWeights, batch: LoraBatch, heads: int) -> tuple[Tensor, Tensor]:
    """A [tiles, rank, latent], and B [tiles, rank, heads, key dim + value dim]."""
    index = (batch.slots - 1).clamp(min=0)
    return lora.a[index, 0], lora.b[index].unflatten(2, (heads, -1))


def _scatter_add(out: Tensor, delta: Tensor, lora: LoraWeights, batch: LoraBatch) -> None:
    """delta: [tiles, tokens of a tile, heads, dim]. It may be NaN in padding, and in tiles without an adapter."""
    adapted = (batch.slots > 0) & (lora.ranks[(batch.slots - 1).clamp(min=0), 0] > 0)
    unused = ~adapted[:, None] | (batch.order < 0)
    delta = delta.masked_fill_(unused[..., None, None], 0).flatten(0, 1)
    out.index_add_(0, batch.order.flatten().clamp(min=0), delta)
