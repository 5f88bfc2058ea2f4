"""Rotary positions and the write to the pool, in torch."""

import torch
from torch import Tensor

from .fp8_ref import FP8, saturate
from .linear_ref import rms_norm
from .operands import Batch, Rope


def rotate_and_store(qkv: Tensor, rope: Rope, pool: Tensor, layer: int, batch: Batch) -> Tensor:
    """Norm and rotate queries and keys, and store keys and values in their pages.

    qkv: [tokens, (heads + projections * kv heads) * dim], or wider by the gates; it may be overwritten.
    pool: [page, kv head, layer, 2, token, dim].
    Returns the queries, [tokens, heads, dim].
    """
    _, kv_heads, _, _, page_size, dim = pool.shape
    heads = qkv.view(len(qkv), -1, dim)
    if rope.projections < 2:  # a copy, in which the keys are repeated, or made up and not stored
        more = heads[:, -kv_heads:] if rope.projections else heads.new_zeros(len(qkv), 2 * kv_heads, dim)
        heads = torch.cat([heads, more], 1)
    first_key, first_value = heads.shape[1] - 2 * kv_heads, heads.shape[1] - kv_heads
    queries, keys = heads[:, : first_key : 1 + rope.gated], heads[:, first_key:first_value]
    if rope.query_norm and rope.key_norm:
        queries.copy_(rms_norm(queries, rope.query_norm))
        keys.copy_(rms_norm(keys, rope.key_norm))
        if rope.normed_values:
            heads[:, first_value:] = torch.rms_norm(
                heads[:, first_value:].float(), [dim], eps=rope.key_norm.eps
            )
    if rope.rotations is not None:
        cos, sin = batch.shared(_cos_sin, rope.rotations, rope.axes)
        for part in (queries, keys) if rope.gated else (heads[:, :first_value],):
            rotating = part[..., : cos.shape[2]]
            torch.add(rotating * cos, rotating.roll(cos.shape[2] // 2, -1) * sin, out=rotating)
    if not rope.projections:
        return queries
    pages, offsets = batch.shared(token_locations, page_size)
    stored = heads[:, first_key:].unflatten(1, (2, kv_heads)).transpose(1, 2)
    if pool.dtype == FP8:
        stored = saturate(stored / torch.tensor(rope.kv_scales)[:, None])
    pool[pages, :, layer, :, offsets] = stored
    return queries


def token_locations(batch: Batch, page_size: int) -> tuple[Tensor, Tensor]:
    """Each token's page, and its offset in that."""
    positions = batch.positions.long()
    return batch.page_table[batch.slots, positions // page_size].long(), positions % page_size


def _cos_sin(batch: Batch, rotations: Tensor, axes: Tensor | None) -> tuple[Tensor, Tensor]:
    if axes is None or batch.rope_offsets is None:
        cos, sin = rotations[batch.positions].chunk(2, dim=1)
    else:
        positions = batch.positions[:, None] + batch.rope_offsets[:, axes]
        cos, sin = rotations.gather(0, positions.long()[:, None].expand(-1, 2, -1)).chunk(2, dim=1)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
