"""Rotary positions and attention of a vision tower, whose sequences are packed one after another, in torch."""

from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Spans(NamedTuple):
    """The sequences within which tokens attend to each other: images, or windows of them."""

    sizes: list[int]
    bounds: Tensor  # [sequences + 1], int32: where each starts, and where the last ends
    are_windows: bool  # all are short


def rotate(qkv: Tensor, rotations: Tensor) -> None:
    """Turn queries and keys in place. qkv: [tokens, 3, heads, dim]. rotations: [tokens, 2 (cos, sin), dim / 2]."""
    cos, sin = rotations[:, None, None].unbind(3)
    low, high = qkv[:, :2].float().chunk(2, -1)
    qkv[:, :2] = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def attend(qkv: Tensor, spans: Spans, queries: range, out: Tensor) -> None:
    """Fill `out` [tokens, heads, dim] for the tokens at the indices `queries` of each sequence."""
    start, part = 0, slice(queries.start, queries.stop)
    for size, alike in groupby(spans.sizes):
        tokens = slice(start, start := start + size * len(list(alike)))
        if size > queries.start:
            q, k, v = qkv[tokens].unflatten(0, (-1, size)).permute(2, 0, 3, 1, 4)
            found = F.scaled_dot_product_attention(q[:, :, part], k, v)
            out[tokens].unflatten(0, (-1, size))[:, part] = found.transpose(1, 2)
