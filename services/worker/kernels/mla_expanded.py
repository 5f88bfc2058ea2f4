"""Prefill of MLA in its expanded form, for Hopper GPUs and DeepSeek's sizes.

The absorbed form takes 3.4 times the operations for each pair of a query and a key. So where a chunk has enough
queries, its context is first expanded to each head's keys and values, in a workspace that prefill.cu reads as pages.
The rows are chosen on the device, so one CUDA graph serves all batches of a shape.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .hopper import attention as hopper
from .hopper.attention_variant import Variant
from .hopper.nvrtc import TYPES, aligned
from .launch import await_inputs, early_start, is_hopper, multiprocessors
from .mla_up import UpProjection
from .operands import Batch
from .tiles import TileMetadata

PAGE = 128  # positions in a page of the workspace
BREAK_EVEN = 256  # queries for each position, on average, from which expanding it is quicker
_LONG = 1536  # positions, from which a context may stand out; at about 1,200 the two forms are equally quick
_KEY_DIM, _ROPE_DIM, _VALUE_DIM, _RANK = 128, 64, 128, 512
_HEAD_VALUES = PAGE * (_KEY_DIM + _ROPE_DIM + _VALUE_DIM)  # of one head in a page
# The workspace holds the longest context, and these positions at least. Heads take turns to keep it within its size.
_LEAST_POSITIONS, _WORKSPACE_BYTES = 65536, 1280 << 20


class Plan(NamedTuple):
    """A step's division between the two forms. Rows that the workspace has no room for stay absorbed."""

    absorbed: Batch  # without the tiles of the expanded rows
    expanded: Batch  # with only those, and with a page table of the workspace
    sources: Tensor  # [pages, 3]: each page's slot, its first position, and the end of its context
    used: Tensor  # the number of pages


def suits(queries: Tensor, up: UpProjection, pool: Tensor, batch: Batch) -> bool:
    sizes = (up.key_dim, queries.shape[2] - up.key_dim, *up.weight.shape[1:])
    return (
        batch.has_prefill
        and not up.lora
        and sizes == (_KEY_DIM, _ROPE_DIM, _KEY_DIM + _VALUE_DIM, _RANK)
        and is_hopper(pool.device)
        and pool.dtype in TYPES
        and aligned(queries)
    )


def workspace_pages(batch: Batch, page_size: int) -> int:
    longest = triton.cdiv(batch.page_table.shape[1] * page_size, PAGE)
    return max(longest, min(_LEAST_POSITIONS // PAGE, longest * len(batch.page_table)))


def plan(batch: Batch, pages: int) -> Plan:
    sizes, stops = batch.row_chunks, batch.row_starts + batch.row_chunks
    contexts = stops * (sizes > 0)
    # The absorbed kernel does not divide a context, so one that stands out would leave most of the GPU idle.
    stands_out = 2 * contexts >= contexts.sum().clamp(min=2 * _LONG)
    pays = stands_out | (sizes * (stops - sizes / 2) > BREAK_EVEN * stops)
    counts = pays * ((stops + PAGE - 1) // PAGE)
    ends = counts.cumsum(0, dtype=torch.int32)
    chosen, firsts = pays & (ends <= pages), ends - counts

    page = torch.arange(pages, dtype=torch.int32, device=ends.device)
    row = torch.searchsorted(ends[:-1], page, right=True)
    sources = torch.stack([batch.row_slots[row], (page - firsts[row]) * PAGE, stops[row]], 1)

    within = torch.arange(len(batch.tokens), device=ends.device)[:, None] - batch.row_firsts
    inside = (within >= 0) & (within < sizes * chosen)  # [tokens, rows]
    tiles = batch.metadata.tiles
    taken = inside.any(1)[tiles[:, 0], None]
    # The page table has one page in each line, so a token's "slot" is its row's first page, and the others follow.
    expanded = replace(
        batch,
        slots=(inside * firsts).sum(1, dtype=torch.int32),
        page_table=page[:, None],
        metadata=TileMetadata((tiles * taken)[(~taken[:, 0]).argsort(stable=True)]),
    )
    return Plan(
        replace(batch, metadata=TileMetadata(tiles * ~taken)), expanded, sources, (counts * chosen).sum()
    )


def attend(
    queries: Tensor, up: UpProjection, pool: Tensor, layer: int, plan: Plan, scale: float, out: Tensor
) -> None:
    """Write the expanded rows of `out` [tokens, heads, value dim]."""
    heads, pages = queries.shape[1], len(plan.sources)
    room = max(1, _WORKSPACE_BYTES // (pages * _HEAD_VALUES * pool.itemsize))
    at_once = max(count for count in range(1, room + 1) if heads % count == 0)
    workspace = pool.new_empty(pages, at_once, _HEAD_VALUES)
    variant = Variant(
        pool.dtype, False, at_once, 1, _KEY_DIM + _ROPE_DIM, _VALUE_DIM, 0, PAGE,
        queries.stride(0), queries.stride(1), workspace.stride(0), workspace.stride(1), out.stride(0),
    )  # fmt: skip
    parts = hopper.empty_parts(variant, pool.device)
    for first in range(0, heads, at_once):
        expand(up.weight[first : first + at_once], pool, layer, plan, workspace)
        pointers = queries[:, first].data_ptr(), workspace.data_ptr(), out[:, first].data_ptr()
        hopper.prefill(variant, pointers, plan.expanded, parts, math.log2(math.e) * scale)


def expand(weight: Tensor, pool: Tensor, layer: int, plan: Plan, workspace: Tensor) -> None:
    """For each page and head, the workspace gets [PAGE, key dim + rope dim], and then [PAGE, value dim]."""
    table = plan.absorbed.page_table
    _expand[(2 * multiprocessors(pool.device),)](
        weight, pool, table, table.shape[1], layer, plan.sources, plan.used, workspace,
        len(weight), _KEY_DIM, _ROPE_DIM, _RANK, pool.shape[4], pool.stride(0), PAGE,
        num_warps=8, num_stages=3, **early_start(pool.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["table_width", "layer"])
def _expand(
    weight: tl.tensor, pool: tl.tensor, table: tl.tensor, table_width: int, layer: int,
    sources: tl.tensor, used: tl.tensor, workspace: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, ROPE_DIM: tl.constexpr, RANK: tl.constexpr,
    POOL_PAGE: tl.constexpr, POOL_STRIDE: tl.constexpr, PAGE: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One item: one head's keys, or its values, for one page of the workspace.

    The latent is read ROPE_DIM values at a time, so the same pointers then reach the rotary key after it.
    """
    members, dims, ks = tl.arange(0, PAGE)[:, None], tl.arange(0, DIM)[None, :], tl.arange(0, ROPE_DIM)
    await_inputs(EARLY)
    for item in range(tl.program_id(0), tl.load(used).to(tl.int32) * 2 * HEADS, tl.num_programs(0)):
        source, is_values = sources + item // (2 * HEADS) * 3, item % 2
        at = tl.minimum(tl.load(source + 1) + members, tl.load(source + 2) - 1)
        page = tl.load(table + tl.load(source) * table_width + at // POOL_PAGE).to(tl.int64)
        latents = (
            pool + page * POOL_STRIDE + (layer * POOL_PAGE + at % POOL_PAGE) * (RANK + ROPE_DIM) + ks[None, :]
        )
        matrix = weight + (item % (2 * HEADS) * DIM + dims) * RANK + ks[:, None]
        sums = tl.zeros([PAGE, DIM], tl.float32)
        for start in range(0, RANK, ROPE_DIM):
            sums = tl.dot(tl.load(latents + start), tl.load(matrix + start), sums, input_precision="ieee")
        keys = workspace + tl.cast(item // 2, tl.int64) * (PAGE * (2 * DIM + ROPE_DIM))
        if is_values:
            tl.store(keys + PAGE * (DIM + ROPE_DIM) + members * DIM + dims, sums)
        else:
            tl.store(keys + members * (DIM + ROPE_DIM) + dims, sums)
            tl.store(keys + members * (DIM + ROPE_DIM) + DIM + ks[None, :], tl.load(latents + RANK))
