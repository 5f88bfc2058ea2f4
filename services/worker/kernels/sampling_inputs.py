"""How the sampling kernels read their inputs."""

import triton
import triton.language as tl

from .operands import SAMPLING_ROW, SAMPLING_WORDS
from .sampling_ref import HUGE


def _field(name: str) -> tl.constexpr:
    assert SAMPLING_ROW.fields
    return tl.constexpr(SAMPLING_ROW.fields[name][1] // 4)


KEY, SLOT, TEMPERATURE = _field("key"), _field("slot"), _field("temperature")
TOP_K, TOP_P, MIN_P = _field("top_k"), _field("top_p"), _field("min_p")
PENALISED, BANS_STOPS = _field("penalised"), _field("bans_stops")
REPETITION, FREQUENCY, PRESENCE = _field("repetition"), _field("frequency"), _field("presence")
_WORDS, _HUGE = tl.constexpr(SAMPLING_WORDS), tl.constexpr(HUGE)


@triton.jit
def word(metadata: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return tl.load(metadata + row * _WORDS + FIELD)


@triton.jit
def number(metadata: tl.tensor, row: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return word(metadata, row, FIELD).to(tl.float32, bitcast=True)


@triton.jit
def load_logits(row: tl.tensor, ids: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Finite float32, in which NaN counts as the lowest; -inf from `count` on."""
    x = tl.load(row + ids, ids < count, 0.0).to(tl.float32)
    return tl.where(ids < count, tl.where(x > -_HUGE, tl.minimum(x, _HUGE), -_HUGE), -float("inf"))
