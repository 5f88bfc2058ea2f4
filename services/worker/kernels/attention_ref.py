"""Causal attention over pages, in torch."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Batch

_GROUP_POSITIONS = 8192  # bounds the keys and values that are gathered at once


class _Group(NamedTuple):
    """Sequences with as many queries each, which attend in one call."""

    tokens: Tensor  # [sequences * queries]
    vectors: Tensor  # [2 * sequences * kv heads * positions], rows of pool.view(-1, dim) in layer 0
    mask: Tensor  # [sequences, 1, queries, positions], added to the scores


def attend(queries: Tensor, pool: Tensor, layer: int, batch: Batch) -> Tensor:
    """Each token attends to its sequence up to itself. Nothing beyond that is read from the pool.

    queries: [tokens, heads, dim]. pool: [page, kv head, layer, 2, token, dim].
    Returns [tokens, heads * dim].
    """
    _, kv_heads, _, _, page_size, dim = pool.shape
    vectors = pool.view(-1, dim)[layer * 2 * page_size :]
    out = queries.new_zeros(queries.shape)
    for group in _groups(batch, pool.shape, pool.dtype):
        sequences, _, count, positions = group.mask.shape
        keys, values = vectors.index_select(0, group.vectors).view(2, sequences, kv_heads, positions, dim)
        asking = queries.index_select(0, group.tokens)
        if count == 1:  # the heads that share a key stand in for a run of queries
            asking = asking.view(sequences, kv_heads, -1, dim)
            found = F.scaled_dot_product_attention(asking, keys, values, group.mask).flatten(1, 2)
        else:
            asking = asking.transpose(0, 1)[None]
            found = F.scaled_dot_product_attention(asking, keys, values, group.mask, enable_gqa=True)
            found = found[0].transpose(0, 1)
        out.index_copy_(0, group.tokens, found)
    return out.flatten(1)


@lru_cache(maxsize=1)  # every layer of a step asks for the same
def _groups(batch: Batch, pool_shape: torch.Size, dtype: torch.dtype) -> list[_Group]:
    lengths = [length for length in batch.lengths.tolist() if length]
    alike: list[list[int]] = []  # rows of one token, of lengths that waste little padding
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        longest = lengths[alike[-1][0]] if alike else 0
        if alike and longest <= 2 * lengths[row] + 64 and longest * len(alike[-1]) < _GROUP_POSITIONS:
            alike[-1].append(row)
        else:
            alike.append([row])
    members = [torch.tensor(rows)[:, None] for rows in alike]
    members += [torch.arange(first, first + count)[None] for first, count in batch.tiles.tolist() if count]
    return [_group(tokens, batch, pool_shape, dtype) for tokens in members]


def _group(tokens: Tensor, batch: Batch, pool_shape: torch.Size, dtype: torch.dtype) -> _Group:
    """tokens: [sequences, queries]"""
    _, kv_heads, layers, _, page_size, _ = pool_shape
    own = batch.positions[tokens].long()
    positions = torch.arange(int(own.max()) + 1)
    mask = torch.where(positions <= own[:, None, :, None], 0.0, -torch.inf).to(dtype)
    # A mask does not hide a stale NaN, so padding repeats the sequence's last position.
    read = torch.minimum(positions, own[:, -1:])
    pages = batch.page_table[batch.slots[tokens[:, :1]], read // page_size].long()
    heads = pages[:, None] * kv_heads + torch.arange(kv_heads)[:, None]
    keys = heads * (layers * 2 * page_size) + read[:, None] % page_size
    return _Group(tokens.flatten(), torch.stack([keys, keys + page_size]).flatten(), mask)
