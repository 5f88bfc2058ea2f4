"""Causal attention over the paged KV cache, in torch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import Batch

_GROUP_POSITIONS = 8192  # bounds the keys and values that are gathered at once


class _Group(NamedTuple):
    """Sequences with as many queries each, which attend in one call."""

    tokens: Tensor  # [sequences * queries]
    vectors: Tensor  # [2 * sequences * kv heads * positions], offsets in the pool for layer 0
    mask: Tensor  # [sequences, 1, queries, positions], added to the scores


class _Pool(NamedTuple):
    kv_heads: int
    page_size: int
    strides: tuple[int, ...]
    dtype: torch.dtype  # of the queries


def attend(
    queries: Tensor,
    pool: Tensor,
    layer: int,
    batch: Batch,
    scale: float | None = None,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Each token attends to its sequence up to itself, or to the last `window` positions of that.

    Nothing else is read from the pool.

    queries: [tokens, heads, dim]. pool: [page, kv head, layer, 2, token, dim].
    sinks: [heads], float32. Each is the score of one more position, whose value is zero.
    Returns [tokens, heads * dim].
    """
    _, kv_heads, _, _, page_size, dim = pool.shape
    skipped = layer * 2 * page_size * dim
    span = (len(pool) - 1) * pool.stride(0) + kv_heads * pool.stride(1) - skipped
    vectors = pool.as_strided((span - dim + 1, dim), (1, 1), pool.storage_offset() + skipped)
    groups = batch.shared(_groups, _Pool(kv_heads, page_size, pool.stride(), queries.dtype), window)
    alone = len(groups) == 1 and len(queries) == 1  # one decode row, where each torch call's overhead shows
    out = queries if alone else queries.new_zeros(queries.shape)
    for group in groups:
        sequences, _, count, positions = group.mask.shape
        both = vectors.index_select(0, group.vectors).to(queries.dtype)
        keys, values = both.view(2, sequences, kv_heads, positions, dim)
        q = queries if alone else queries.index_select(0, group.tokens)
        if sinks is not None:
            found = _attend_with_sinks(
                q.unflatten(0, (sequences, count)), keys, values, group.mask, scale, sinks
            )
        elif count == 1:  # the query heads of a KV head are treated as its queries
            q = q.view(sequences, kv_heads, -1, dim)
            found = F.scaled_dot_product_attention(q, keys, values, group.mask, scale=scale)
            found = found.flatten(1, 2)
        else:
            q = q.transpose(0, 1)[None]
            found = F.scaled_dot_product_attention(q, keys, values, group.mask, scale=scale, enable_gqa=True)
            found = found[0].transpose(0, 1)
        out = found if alone else out.index_copy_(0, group.tokens, found)
    return out.flatten(1)


def _attend_with_sinks(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None, sinks: Tensor
) -> Tensor:
    """queries: [sequences, queries, heads, dim]. The sink is a key and a value of zeros, scored by the mask."""
    keys, values = F.pad(keys, (0, 0, 0, 1)), F.pad(values, (0, 0, 0, 1))
    mask = F.pad(mask.expand(-1, len(sinks), -1, -1), (0, 1))
    mask[..., -1] = sinks[:, None]
    found = F.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
    )
    return found.transpose(1, 2).flatten(0, 1)


def _groups(batch: Batch, pool: _Pool, window: int) -> list[_Group]:
    lengths = [min(length, window or length) for length in batch.lengths.tolist() if length]
    alike: list[list[int]] = []  # groups of decode rows whose lengths waste little padding
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        longest = lengths[alike[-1][0]] if alike else 0
        if alike and longest <= 2 * lengths[row] + 64 and longest * len(alike[-1]) < _GROUP_POSITIONS:
            alike[-1].append(row)
        else:
            alike.append([row])
    members = [torch.tensor(rows)[:, None] for rows in alike]
    members += [
        torch.arange(first, first + count)[None] for first, count in batch.metadata.tiles.tolist() if count
    ]
    return [_group(tokens, batch, pool, window) for tokens in members]


def _group(tokens: Tensor, batch: Batch, pool: _Pool, window: int) -> _Group:
    """tokens: [sequences, queries]"""
    own = batch.positions[tokens].long()
    lowest = (own[:, :1] - window + 1).clamp(min=0) if window else torch.zeros_like(own[:, :1])
    positions = lowest + torch.arange(int((own - lowest).max()) + 1)
    behind = own[:, None, :, None] - positions[:, None, None]
    seen = (behind >= 0) & (behind < window) if window else behind >= 0
    # A mask does not hide a stale NaN, so padding repeats the sequence's last position.
    read = torch.minimum(positions, own[:, -1:])
    pages = batch.page_table[batch.slots[tokens[:, :1]], read // pool.page_size].long()
    of_page, of_head, _, of_plane, of_token, _ = pool.strides
    offsets = pages * of_page + read % pool.page_size * of_token
    keys = offsets[:, None] + torch.arange(pool.kv_heads)[:, None] * of_head
    mask = torch.where(seen, 0.0, -torch.inf).to(pool.dtype)
    return _Group(tokens.flatten(), torch.stack([keys, keys + of_plane]).flatten(), mask)
