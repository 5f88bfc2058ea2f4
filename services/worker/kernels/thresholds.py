"""Top-k, top-p and min-p as one threshold on the logits, found by bisection and not by a sort.

Bisecting a whole vocabulary would read it 32 times. So a cheap lower bound comes first, the few
logits above it are copied aside, and only those are searched.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .elementwise import pairwise_sum
from .sampling_inputs import MIN_P, TEMPERATURE, TOP_K, TOP_P, load_logits, number, word

_BLOCK = 8192  # of a pass over the vocabulary
_SEARCH_BLOCK = tl.constexpr(2048)


def thresholds(logits: Tensor, metadata: Tensor) -> Tensor:
    rows, vocabulary = logits.shape
    aside, least = torch.empty_like(logits, dtype=torch.float32), logits.new_empty(rows, dtype=torch.float32)
    block = min(_BLOCK, max(8, triton.next_power_of_2(vocabulary)))
    _thresholds[(rows,)](logits, metadata, aside, least, vocabulary, block, num_warps=16)
    return least


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """Maps a float's bits to an int32 that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _weight_from(
    least: tl.tensor, values: tl.tensor, count: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    BY_MASS: tl.constexpr, BLOCK: tl.constexpr, ANY_TYPE: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """The number, or the mass, of the values that are at least `least`.

    Logits are float32 or not by what other rows of the step ask for, and with ANY_TYPE that changes no bit.
    """
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, count, BLOCK):
        x = load_logits(values, start + tl.arange(0, BLOCK), count)
        total += tl.where(x >= least, tl.exp((x - top) / temperature) if BY_MASS else 1.0, 0.0)
    return tl.sum(pairwise_sum(total[None, :]) if ANY_TYPE else total)


@triton.jit
def _bisect(
    low: tl.tensor, values: tl.tensor, count: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    wanted: tl.tensor, BY_MASS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The highest threshold, from `low` to `top`, that keeps the wanted number or mass."""
    enough = _ordered(low.to(tl.int32, bitcast=True)).to(tl.int64)
    beyond = _ordered(top.to(tl.int32, bitcast=True)).to(tl.int64) + 1
    while beyond - enough > 1:
        middle = (enough + beyond) >> 1
        least = _ordered(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        holds = _weight_from(least, values, count, top, temperature, BY_MASS, _SEARCH_BLOCK) >= wanted
        enough, beyond = tl.where(holds, middle, enough), tl.where(holds, beyond, middle)
    return _ordered(enough.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _thresholds(
    logits: tl.tensor, metadata: tl.tensor, aside: tl.tensor, out: tl.tensor,
    VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, groups = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    logits += row * VOCABULARY
    aside += row * VOCABULARY
    top_k, top_p, min_p = (
        word(metadata, row, TOP_K),
        number(metadata, row, TOP_P),
        number(metadata, row, MIN_P),
    )
    temperature = number(metadata, row, TEMPERATURE)
    least = tl.full([], -float("inf"), tl.float32)
    if (top_k == 0) & (top_p >= 1) & (min_p == 0):
        tl.store(out + row, least)
        return

    peaks = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        peaks = tl.maximum(peaks, load_logits(logits, start + groups, VOCABULARY))
    top = tl.max(peaks)

    if (top_k > 0) | (top_p < 1):
        mass = tl.full([], 0.0, tl.float32)
        if top_k == 0:
            mass = _weight_from(least, logits, VOCABULARY, top, temperature, True, BLOCK, True)
            # All logits below this hold less than 1 - top_p of the mass together.
            least = tl.minimum(top + temperature * tl.log((1 - top_p) * mass / VOCABULARY), top)
        elif top_k <= BLOCK // 8:
            # The k-th highest among the peaks of disjoint groups is at most the k-th highest of all.
            tl.store(aside + tl.arange(0, BLOCK // 8), tl.max(tl.reshape(peaks, BLOCK // 8, 8), 1))
            tl.debug_barrier()
            least = _bisect(least, aside, BLOCK // 8, top, temperature, top_k, False)
            tl.debug_barrier()

        count = tl.full([], 0, tl.int32)
        for start in range(0, VOCABULARY, BLOCK):
            x = load_logits(logits, start + groups, VOCABULARY)
            kept = ((x >= least) & (start + groups < VOCABULARY)).to(tl.int32)
            tl.store(aside + count + tl.cumsum(kept, 0) - 1, x, kept != 0)
            count += tl.sum(kept)
        tl.debug_barrier()

        if top_k > 0:
            least = _bisect(least, aside, count, top, temperature, top_k, False)
            mass = _weight_from(least, aside, count, top, temperature, True, _SEARCH_BLOCK)
        if top_p < 1:
            least = _bisect(least, aside, count, top, temperature, top_p * mass, True)
    if min_p > 0:
        least = tl.maximum(least, tl.minimum(top + temperature * tl.log(min_p), top))
    tl.store(out + row, least)
