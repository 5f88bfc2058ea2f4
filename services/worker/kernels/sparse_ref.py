"""InfLLM-v2: each query attends to the blocks whose compressed keys score highest. In torch.

A fine window is the mean of `2 * stride` keys, and a coarse one of `8 * stride`. Both overlap by half, and each
lies in the page of its last token, so it depends only on that page's prefix and is shared and moved with it.
means: [page, kv head, fine windows of a page + coarse ones, dim].
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Batch

COARSE = 4  # times the fine windows' size and stride; also the fine windows that start in a block


class Sparsity(NamedTuple):
    """InfLLM-v2's settings."""

    stride: int  # of fine windows
    first_blocks: int  # always kept
    local_blocks: int  # kept before the query's own
    kept_blocks: int  # in all
    dense_below: int  # a query that sees fewer tokens than this sees them all

    @property
    def block(self) -> int:
        return COARSE * self.stride

    def slots(self, page_size: int) -> tuple[int, int]:
        """Fine and coarse windows that end in one page, at most."""
        return max(1, page_size // self.stride), max(1, page_size // self.block)


def compress(pool: Tensor, layer: int, batch: Batch, means: Tensor, sparsity: Sparsity) -> None:
    """Store the windows that end at the step's tokens, whose keys are in the pool."""
    page_size = pool.shape[4]
    for stride, first_slot in ((sparsity.stride, 0), (sparsity.block, sparsity.slots(page_size)[0])):
        seen = batch.positions.long() + 1
        window_ends = torch.where((seen % stride == 0) & (seen >= 2 * stride))[0]
        positions = seen[window_ends, None] - 2 * stride + torch.arange(2 * stride)
        pages = batch.page_table[batch.slots[window_ends, None], positions // page_size].long()
        keys = pool[pages, :, layer, 0, positions % page_size]
        slots = first_slot + positions[:, -1] % page_size // stride
        means[pages[:, -1], :, slots] = keys.float().mean(1).to(means.dtype)


def attend(
    queries: Tensor, pool: Tensor, layer: int, batch: Batch, means: Tensor, sparsity: Sparsity, scale: float
) -> Tensor:
    """queries: [tokens, heads, dim]. Returns [tokens, heads * dim]."""
    page_size, out = pool.shape[4], queries.new_zeros(queries.shape)
    runs = [(row, 1) for row, length in enumerate(batch.lengths.tolist()) if length]
    for first, count in runs + [tile for tile in batch.metadata.tiles.tolist() if tile[1]]:
        own, table = (
            batch.positions[first : first + count].long(),
            batch.page_table[batch.slots[first]].long(),
        )
        q, positions = queries[first : first + count].transpose(0, 1), torch.arange(int(own[-1]) + 1)
        kept = choose(q, own, table, means, sparsity, scale, page_size)
        mask = kept[:, :, positions // sparsity.block] & (positions <= own[:, None])
        keys, values = pool[table[positions // page_size], :, layer, :, positions % page_size].permute(
            2, 1, 0, 3
        )
        mask = mask.repeat_interleave(len(q) // len(keys), 0)
        found = F.scaled_dot_product_attention(
            q[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
        )
        out[first : first + count] = found[0].transpose(0, 1)
    return out.flatten(1)


def choose(
    q: Tensor,
    own: Tensor,
    table: Tensor,
    means: Tensor,
    sparsity: Sparsity,
    scale: float,
    page_size: int,
) -> Tensor:
    """asking: [heads, queries, dim], at the rising positions `own`. Returns [kv head, query, block], bool."""
    kv_heads, seen, current = means.shape[1], int(own[-1]) + 1, own[:, None] // sparsity.block
    blocks = torch.arange(int(current[-1]) + 1)
    dense = (own + 1 < sparsity.dense_below)[:, None] | (current < sparsity.kept_blocks)
    if dense.all():
        return (blocks <= current).expand(kv_heads, -1, -1)

    def scores(stride: int, first_slot: int) -> Tensor:
        ends = torch.arange(2 * stride - 1, seen, stride)
        windows = means[table[ends // page_size], :, first_slot + ends % page_size // stride].float()
        dots = torch.einsum("kgqd,wkd->kgqw", q.float().unflatten(0, (kv_heads, -1)), windows)
        return (dots * scale).masked_fill(ends > own[:, None], -torch.inf)

    coarse = scores(sparsity.block, sparsity.slots(page_size)[0]).logsumexp(-1, keepdim=True)
    shares = (scores(sparsity.stride, 0) - coarse).logsumexp(1).nan_to_num(-torch.inf)
    # A block overlaps the window before its first one too.
    shares = F.pad(shares, (1, COARSE * len(blocks) - shares.shape[-1]), value=-torch.inf)
    best = shares.unfold(-1, COARSE + 1, COARSE).amax(-1)
    forced = (blocks < sparsity.first_blocks) | (blocks >= current - sparsity.local_blocks)
    best = best.masked_fill(forced, torch.inf).masked_fill(blocks > current, -torch.inf)
    offsets = best.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return (dense | (offsets < sparsity.kept_blocks)) & (blocks <= current)
