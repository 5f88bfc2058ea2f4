"""Steps that make a GPU compile and load all that serving can need, and reach its peak memory."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from kvbaton.checkpoint.audio import Audio
from kvbaton.checkpoint.vision import Vision

from ..kernels.operands import BatchShape
from ..kvcache.allocator import SPARE_PAGE
from ..protocol.scheduler_output import (
    Encode,
    Extras,
    LogprobsParams,
    MultimodalInput,
    NewRequestData,
    PageWrite,
    Row,
    Sampling,
    ScheduledLogprobs,
    SchedulerOutput,
    TowerStep,
)
from ..protocol.tower import TowerSpec

_SAMPLINGS = [
    Sampling(temperature=1.0, top_k=2, top_p=0.5, presence_penalty=1.0),
    Sampling(presence_penalty=1.0),
    Sampling(temperature=1.0, top_k=2, top_p=0.5),
    Sampling(logit_bias=((0, 1.0),)),
    Sampling(),
]


class Bounds(NamedTuple):
    """The limits of the steps that a worker may get."""

    slot: int  # one that has only spare pages
    rows: int
    tokens: int
    context_length: int
    generates: bool
    adapters: bool
    # Later pipeline stages have no tower, and must take the same steps.
    media: Vision | Audio | None = None
    tower: TowerSpec | None = None
    divisions: tuple[tuple[int, int], ...] = ()  # decode's SMs in each, and the tile of its prefill


def largest_steps(bounds: Bounds) -> Iterator[SchedulerOutput]:
    """The steps with the most tokens, rows, logprobs and pixels."""
    slot, rows, tokens, context_length = bounds[:4]
    rows, size = min(rows, tokens), min(tokens, context_length)
    for adapter in range(1 + bounds.adapters):
        yield _step(slot, _chunks(tokens, context_length)[:rows], Sampling(), adapter)
    yield _step(slot, [1] * (rows - 1) + _chunks(tokens - rows + 1, context_length)[:1], _SAMPLINGS[0])
    for wanted in (LogprobsParams(2, (0,), "each", not bounds.generates), LogprobsParams(states="sum")):
        yield replace(
            _step(slot, [size], Sampling()),
            logprobs=[ScheduledLogprobs(0, 0, [0] * (size - 1), True, wanted)],
        )
    if bounds.media and bounds.tower:
        step = _step(slot, _chunks(tokens, context_length)[:rows], Sampling())
        yield _with_media(step, bounds.media, bounds.tower)
        yield SchedulerOutput(tower=TowerStep(frozenset(), ()))


def _with_media(step: SchedulerOutput, media: Vision | Audio, tower: TowerSpec) -> SchedulerOutput:
    """The tower pauses in the largest input, and encodes a full batch of small ones, of which the step has one."""

    def blank(number: int, tokens: int) -> MultimodalInput:
        size, digest = media.sample_size(tokens), b"%d" % number
        if isinstance(media, Audio):
            return MultimodalInput(0, tokens, "spectrogram", bytearray(4 * math.prod(size)), digest, size)
        return MultimodalInput(0, tokens, "pixels", bytearray(3 * math.prod(size)), digest, size)

    tokens = min(tower.most_tokens, tower.batch_tokens)
    small = [blank(number, tokens) for number in range(tower.batch_tokens // tokens)]
    encodes = Encode(blank(-1, tower.most_tokens), 1.0), *(Encode(each, math.inf) for each in small)
    return replace(
        step,
        new_requests=[step.new_requests[0]._replace(extras=Extras(mm_inputs=(small[0],)))],
        tower=TowerStep(frozenset(each.image.digest for each in encodes), encodes),
    )


def fullest_step(bounds: Bounds, shape: BatchShape) -> SchedulerOutput:
    """As many decode rows as the shape has, and the rest of its tokens as one chunk."""
    tokens = min(shape.tokens, bounds.tokens)
    chunks = min(shape.prefills, 1)
    decodes = max(0, min(shape.decodes, bounds.rows - chunks, tokens - 2 * chunks))
    return _step(
        bounds.slot, [1] * decodes + _chunks(tokens - decodes, bounds.context_length)[:1], Sampling()
    )


def varied_steps(bounds: Bounds) -> Iterator[SchedulerOutput]:
    """Every variant of our kernels, and sizes across the range for cuBLAS, which loads its own lazily."""
    slot, rows, tokens, context_length = bounds[:4]
    for sampling in _SAMPLINGS:
        yield _step(slot, [1], sampling)
    for adapter in range(1 + bounds.adapters):
        for size in _ladder(min(rows, tokens)):
            yield _step(slot, [1] * size, Sampling(), adapter)
        for size in _ladder(tokens):
            yield _step(slot, _chunks(size, context_length)[:rows], Sampling(), adapter)


def rehearsal_steps(bounds: Bounds) -> Iterator[SchedulerOutput]:
    """A few steps that need most variants of our kernels, the slowest to compile first."""
    slot, rows, tokens, context_length = bounds[:4]
    for sms, tile in bounds.divisions[:1]:
        yield replace(_step(slot, _chunks(tile, context_length), Sampling()), aside=sms)
    for sampling in _SAMPLINGS:
        yield _step(slot, [1], sampling)
    for size in _ladder(tokens):
        if size.bit_count() == 1 and 16 <= size <= 1024:
            yield _step(slot, _chunks(size, context_length)[:rows], Sampling())


def _ladder(most: int) -> list[int]:
    rungs = {step << power >> 1 for power in range(most.bit_length()) for step in (2, 3)}
    return sorted({min(rung, most) for rung in rungs}, reverse=True)


def _chunks(tokens: int, longest: int) -> list[int]:
    return [min(longest, tokens - at) for at in range(0, tokens, longest)]


def _step(slot: int, sizes: list[int], sampling: Sampling, adapter: int = 0) -> SchedulerOutput:
    return SchedulerOutput(
        new_requests=[NewRequestData(slot, sampling, [0], 1, Extras(adapter))],
        page_writes=[PageWrite(slot, 0, [SPARE_PAGE])],
        rows=[Row(slot, 0, size, True) for size in sizes],
        tokens=[0] * sum(sizes),
    )
