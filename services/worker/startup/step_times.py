"""Times a few steps of prefill, from which the batch scheduler gets its cost model."""

import logging
import random
import time
from collections.abc import Callable

from ..batching.pacing import StepTimes
from ..protocol.scheduler_output import NewRequestData, Row, Sampling, SchedulerOutput
from ..sampling.output import SamplerOutput
from .warmup import Bounds

log = logging.getLogger(__name__)
_SHORT, _MEDIUM, _LARGE = 128, 1024, 4096  # tokens in a step
_FAR = 16384  # a position at which attention takes long enough to measure
_REPEATS = 3  # the quickest counts, since another worker may be starting on the same GPU


def time_steps(
    launch: Callable[[SchedulerOutput], SamplerOutput], bounds: Bounds, vocabulary: int
) -> StepTimes | None:
    """All ranks take the same steps. Returns None if the largest step is too small to need pacing."""
    large = min(_LARGE, bounds.tokens, bounds.context_length // 2)
    if large < 2 * _SHORT:
        return None
    tokens = random.Random(0).choices(range(vocabulary), k=large)  # equal ones would share their experts

    def seconds(start: int, size: int) -> float:
        step = SchedulerOutput(
            new_requests=[NewRequestData(bounds.slot, Sampling(), [0], 1)],
            rows=[Row(bounds.slot, start, size, True)],
            tokens=tokens[:size],
        )
        began = time.perf_counter()
        launch(step).wait()
        return time.perf_counter() - began

    medium = min(_MEDIUM, large)
    far = min(_FAR, bounds.context_length - medium)
    steps = (0, _SHORT), (0, medium), (far, medium), (0, large)
    rounds = [[seconds(*step) for step in steps] for _ in range(_REPEATS)]
    shortest, near_seconds, far_seconds, large_seconds = map(min, zip(*rounds, strict=True))
    pair = max(0.0, far_seconds - near_seconds) / (far * medium)
    token = max(large_seconds / large - pair * large / 2, large_seconds / large / 2)
    log.info(
        "a step takes at least %.1f ms; a prompt token takes %.1f us, and %.2f us more for each 1,000 before it",
        1e3 * shortest, 1e6 * token, 1e9 * pair,
    )  # fmt: skip
    return StepTimes(shortest, token, pair)
