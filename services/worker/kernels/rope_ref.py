"""Rotary positions and the write to the pool, in torch."""

from functools import lru_cache

import torch
from torch import Tensor

from .linear_ref import rms_norm
from .operands import Batch, Rope


def rotate_and_store(qkv: Tensor, rope: Rope, pool: Tensor, layer: int, batch: Batch) -> Tensor:
    """Norm and rotate queries and keys, and store keys and values in their pages.

    qkv: [tokens, (heads + 2 kv heads) * dim], which may be overwritten.
    pool: [page, kv head, layer, 2, token, dim].
    Returns the queries, [tokens, heads, dim].
    """
    _, kv_heads, _, _, page_size, dim = pool.shape
    cos, sin, pages, offsets = _per_token(batch, rope.rotations, page_size)
    heads = qkv.view(len(qkv), -1, dim)
    first_key, first_value = heads.shape[1] - 2 * kv_heads, heads.shape[1] - kv_heads
    if rope.query_norm and rope.key_norm:
        heads[:, :first_key] = rms_norm(heads[:, :first_key], rope.query_norm)
        heads[:, first_key:first_value] = rms_norm(heads[:, first_key:first_value], rope.key_norm)
    turning = heads[:, :first_value]
    torch.add(turning * cos, turning.roll(dim // 2, -1) * sin, out=turning)
    pool[pages, :, layer, :, offsets] = heads[:, first_key:].unflatten(1, (2, kv_heads)).transpose(1, 2)
    return heads[:, :first_key]


@lru_cache(maxsize=1)  # every layer of a step asks for the same
def _per_token(batch: Batch, rotations: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    positions = batch.positions.long()
    cos, sin = rotations[positions].chunk(2, dim=1)
    pages = batch.page_table[batch.slots, positions // page_size].long()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), pages, positions % page_size
