"""The indexer of DeepSeek sparse attention: one kernel scores each token's context, and one keeps the best.

Both stop at a token's real context, so a CUDA graph that is sized for the longest costs no more on a short one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import await_inputs, early_start
from .mla import within_choice
from .operands import Batch

_SCORE_BYTES = 256 << 20  # tokens take turns to keep their scores within this
_PROGRAMS = 1024  # that score, if there are fewer tokens
_KEYS, _SCORES = 128, 4096  # at a time


def choose(queries: Tensor, weights: Tensor, pool: Tensor, layer: int, batch: Batch, count: int) -> Tensor:
    (tokens, heads, dim), table, early = queries.shape, batch.page_table, early_start(pool.device)
    batch.shared(within_choice, count)  # now, so that it is there when attention starts early
    longest = table.shape[1] * pool.shape[4]
    at_once = min(tokens, max(16, _SCORE_BYTES // (4 * longest)))
    scores = torch.empty(at_once, longest, dtype=torch.int32, device=pool.device)
    chosen, keys = scores.new_empty(tokens, count), _KEYS * 2 // max(2, pool.itemsize)
    for first in range(0, tokens, at_once):
        some = min(at_once, tokens - first)
        _score[(some, min(triton.cdiv(_PROGRAMS, some), triton.cdiv(longest, keys)))](
            queries, weights, pool, scores, batch.positions, batch.slots, table, table.shape[1], layer, first,
            count, heads, max(16, triton.next_power_of_2(heads)), dim, pool.shape[4], pool.stride(0), keys, **early,
        )  # fmt: skip
        _keep_best[(some,)](
            scores, chosen, batch.positions, longest, first, count, _SCORES, num_warps=16, **early
        )
    return chosen


@triton.jit(do_not_specialize=["table_width", "layer", "first"])
def _score(
    queries: tl.tensor, weights: tl.tensor, pool: tl.tensor, scores: tl.tensor, positions: tl.tensor,
    slots: tl.tensor, table: tl.tensor, table_width: int, layer: int, first: int, COUNT: tl.constexpr,
    HEADS: tl.constexpr, HEADS_BLOCK: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    PAGE_STRIDE: tl.constexpr, KEYS: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one token, and every n-th block of its context. Scores are stored as 30-bit ranks."""
    row = tl.program_id(0).to(tl.int64)
    token, head, dims = first + row, tl.arange(0, HEADS_BLOCK), tl.arange(0, DIM)
    length, pages = tl.load(positions + token) + 1, table + tl.load(slots + token) * table_width
    await_inputs(EARLY)
    if length <= COUNT:
        return
    own = tl.load(queries + (token * HEADS + head)[None, :] * DIM + dims[:, None], head[None, :] < HEADS, 0.0)
    weight = tl.load(weights + token * HEADS + head, head < HEADS, 0.0).to(tl.float32)
    for begin in range(tl.program_id(1) * KEYS, length, tl.num_programs(1) * KEYS):
        at = begin + tl.arange(0, KEYS)
        read = tl.minimum(at, length - 1)
        page = tl.load(pages + read // PAGE).to(tl.int64)
        keys = tl.load(
            pool + (page * PAGE_STRIDE + (layer * PAGE + read % PAGE) * DIM)[:, None] + dims[None, :]
        )
        score = tl.sum(tl.maximum(tl.dot(keys, own, input_precision="ieee"), 0.0) * weight[None, :], 1)
        bits = score.to(tl.int32, bitcast=True)
        ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)  # as integers, negative floats are in reverse order
        tl.store(scores + row * (table_width * PAGE) + at, (ordered >> 2) + (1 << 29), at < length)


@triton.jit(do_not_specialize=["first"])
def _keep_best(
    scores: tl.tensor, chosen: tl.tensor, positions: tl.tensor, longest: int, first: int,
    COUNT: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr,
) -> None:  # fmt: skip
    """One program: one token. Each pass over its scores settles two more bits of the least rank that is kept."""
    row, within = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    length, own, out = (
        tl.load(positions + first + row) + 1,
        scores + row * longest,
        chosen + (first + row) * COUNT,
    )
    await_inputs(EARLY)
    if length <= COUNT:
        for begin in range(0, length, BLOCK):
            tl.store(out + begin + within, begin + within, begin + within < length)
        return
    least, reaching, step = 0 * length, length, 0 * length + (1 << 28)
    while (step > 0) & (reaching > COUNT):
        one, two, three = (
            tl.zeros([BLOCK], tl.int32),
            tl.zeros([BLOCK], tl.int32),
            tl.zeros([BLOCK], tl.int32),
        )
        for begin in range(0, length, BLOCK):
            above = tl.load(own + begin + within, begin + within < length, -1) - least
            one += (above >= step).to(tl.int32)
            two += (above >= 2 * step).to(tl.int32)
            three += (above >= 3 * step).to(tl.int32)
        least, reaching = _raised(least, reaching, tl.sum(one), step, COUNT)
        least, reaching = _raised(least, reaching, tl.sum(two), step, COUNT)
        least, reaching = _raised(least, reaching, tl.sum(three), step, COUNT)
        step >>= 2
    surplus, kept = reaching - COUNT, 0 * length  # the surplus are ties at the least rank
    for begin in range(0, length, BLOCK):
        ranks = tl.load(own + begin + within, begin + within < length, -1)
        ties = (ranks == least).to(tl.int32)
        keeps = (ranks > least).to(tl.int32) + tl.where(tl.cumsum(ties, 0) > surplus, ties, 0)
        tl.store(out + kept + tl.cumsum(keeps, 0) - 1, begin + within, keeps > 0)
        surplus, kept = surplus - tl.sum(ties), kept + tl.sum(keeps)


@triton.jit
def _raised(
    least: tl.tensor, reaching: tl.tensor, higher: tl.tensor, step: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """One step more, if enough scores reach that."""
    return tl.where(higher >= COUNT, least + step, least), tl.where(higher >= COUNT, higher, reaching)
