"""MLA in torch: all heads share one latent vector and one rotary key for each token.

The pool is [page, 1, layer, 1, token, rank + rope dim].
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .linear_ref import rms_norm
from .operands import Batch, Norm
from .rope_ref import token_locations


class LatentRope(NamedTuple):
    """What happens to MLA's rotary dims and latent before they are stored."""

    rotations: Tensor  # [position, 2 (cos, sin), rope dim / 2], float32
    interleaved: bool  # whether neighbouring dims make a pair, or else dims half the size apart
    norm: Norm | None  # of the latent


def rotate_and_store(
    rotary: Tensor, compressed: Tensor, rope: LatentRope, pool: Tensor, layer: int, batch: Batch
) -> None:
    """Rotate the queries' `rotary` [tokens, heads, rope dim] in place, and store `compressed`.

    compressed: [tokens, rank + rope dim]. Both may be strided.
    """
    rank = compressed.shape[1] - rotary.shape[2]
    latent = rms_norm(compressed[:, :rank], rope.norm) if rope.norm else compressed[:, :rank]
    rotary.copy_(_rotated(rotary, rope, batch))
    key = _rotated(compressed[:, None, rank:], rope, batch)[:, 0].to(pool.dtype)
    pages, offsets = batch.shared(token_locations, pool.shape[4])
    pool[pages, 0, layer, 0, offsets] = torch.cat([latent, key], 1)


def attend(
    absorbed: Tensor,
    rotary: Tensor,
    pool: Tensor,
    layer: int,
    batch: Batch,
    scale: float,
    chosen: Tensor | None = None,
) -> Tensor:
    """absorbed: [tokens, heads, rank], strided. Returns each head's weighted mean of latents, in that shape.

    With `chosen`, from indexer_ref.py, a token attends only to those positions.
    """
    rank, page_size = absorbed.shape[2], pool.shape[4]
    queries, out = torch.cat([absorbed, rotary], 2), absorbed.new_zeros(absorbed.shape)
    for slot, first, start, size in batch.shared(runs):
        positions = torch.arange(start + size)
        keys = pool[batch.page_table[slot, positions // page_size], 0, layer, 0, positions % page_size]
        scores = (queries[first : first + size] @ keys.T).float() * scale
        scores.masked_fill_(positions > positions[start:, None, None], -torch.inf)
        if chosen is not None and start + size > chosen.shape[1]:
            kept = torch.zeros(size, start + size, dtype=torch.bool).scatter_(
                1, chosen[first:][:size].long(), True
            )
            scores.masked_fill_(~kept[:, None], -torch.inf)
        out[first : first + size] = scores.softmax(2).to(keys.dtype) @ keys[:, :rank]
    return out


def runs(batch: Batch) -> list[tuple[int, int, int, int]]:
    """The slot, first token, first position and size of each decode row and of each prefill tile."""
    slots, positions = batch.slots.tolist(), batch.positions.tolist()
    found = [
        (row, 1) for row, length in enumerate(batch.lengths.tolist()) if length
    ] + batch.metadata.tiles.tolist()
    return [(slots[first], first, positions[first], size) for first, size in found if size]


def _rotated(x: Tensor, rope: LatentRope, batch: Batch) -> Tensor:
    cos, sin = rope.rotations[batch.positions].chunk(2, dim=1)
    low, high = (x[..., 0::2], x[..., 1::2]) if rope.interleaved else x.chunk(2, dim=2)
    pair = low * cos - high * sin, high * cos + low * sin
    return torch.stack(pair, 3 if rope.interleaved else 2).flatten(2)
