"""The indexer of DeepSeek sparse attention, which chooses the tokens that each query attends to, in torch."""

import torch
from torch import Tensor

from .mla_ref import runs
from .operands import Batch


def choose(queries: Tensor, weights: Tensor, pool: Tensor, layer: int, batch: Batch, count: int) -> Tensor:
    """The `count` positions of each token's context with the best scores, in ascending order.

    A position scores the sum over the heads of weight * relu(query . key). Returns int32 [tokens, count], of which a
    token with a shorter context has only that many. Of equal scores the later position wins.
    queries: [tokens, heads, dim]. weights: [tokens, heads]. pool: the keys, as an MLA pool holds its latents.
    """
    chosen, page_size = torch.arange(count, dtype=torch.int32).repeat(len(queries), 1), pool.shape[4]
    for slot, first, start, size in batch.shared(runs):
        if start + size > count:
            positions, own = torch.arange(start + size), slice(first, first + size)
            keys = pool[batch.page_table[slot, positions // page_size], 0, layer, 0, positions % page_size]
            scores = ((queries[own].float() @ keys.float().T).relu_() * weights[own, :, None]).sum(1)
            # Later positions lose, and of those the earliest fill a short context's list.
            scores = torch.where(positions > positions[start:, None], -1e30 * positions, scores)
            chosen[own] = scores.argsort(dim=1, stable=True)[:, -count:].sort(1).values
    return chosen
