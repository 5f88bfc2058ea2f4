"""Steps that make a GPU compile and load all that serving can need, and reach its peak memory."""

from collections.abc import Iterator
from dataclasses import replace

from ..batching.step import Logprobs, PageWrite, Row, Sampling, Scoring, Seat, Step
from ..cache.pages import SPARE_PAGE

_FILTERED = Sampling(temperature=1.0, top_k=2, top_p=0.5)
_SAMPLINGS = [
    replace(_FILTERED, presence_penalty=1.0),
    Sampling(presence_penalty=1.0),
    _FILTERED,
    Sampling(),
]


def largest_steps(slot: int, rows: int, tokens: int, context_length: int) -> Iterator[Step]:
    """The most tokens, rows and scores. `slot` must have only spare pages."""
    rows = min(rows, tokens)
    yield _step(slot, _chunks(tokens, context_length)[:rows], Sampling())
    yield _step(slot, [1] * (rows - 1) + _chunks(tokens - rows + 1, context_length)[:1], _SAMPLINGS[0])
    size = min(tokens, context_length)
    scoring = Scoring(0, 0, [0] * (size - 1), True, Logprobs(2, (0,)))
    yield replace(_step(slot, [size], Sampling()), scorings=[scoring])


def varied_steps(slot: int, rows: int, tokens: int, context_length: int) -> Iterator[Step]:
    """Every variant of our kernels, and sizes across the range for cuBLAS, which loads its own lazily."""
    for sampling in _SAMPLINGS:
        yield _step(slot, [1], sampling)
    for size in _ladder(min(rows, tokens)):
        yield _step(slot, [1] * size, Sampling())
    for size in _ladder(tokens):
        yield _step(slot, _chunks(size, context_length)[:rows], Sampling())


def _ladder(most: int) -> list[int]:
    rungs = {step << power >> 1 for power in range(most.bit_length()) for step in (2, 3)}
    return sorted({min(rung, most) for rung in rungs}, reverse=True)


def _chunks(tokens: int, longest: int) -> list[int]:
    return [min(longest, tokens - at) for at in range(0, tokens, longest)]


def _step(slot: int, sizes: list[int], sampling: Sampling) -> Step:
    return Step(
        seats=[Seat(slot, sampling, [0], 1)],
        page_writes=[PageWrite(slot, 0, [SPARE_PAGE])],
        rows=[Row(slot, 0, size, True) for size in sizes],
        tokens=[0] * sum(sizes),
    )
