"""Times a few steps at start-up, which gives the costs that pacing, the scheduler and `kvbaton plan` work from."""

import logging
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import accumulate, pairwise

from kvbaton.cluster.step_costs import Curve, Division, StepCosts

from ..protocol.scheduler_output import NewRequestData, PageWrite, Row, Sampling, SchedulerOutput
from ..sampling.output import SamplerOutput
from .warmup import Bounds

log = logging.getLogger(__name__)
# By whether it is a GPU: the tokens of steps of a prompt, those of steps of decode rows, and a position at which
# attention takes long enough to measure.
_CHUNKS = {True: (4096, 1024, 512, 256), False: (48,)}
_ROWS = {True: (128, 32, 1), False: (4, 1)}
_FAR = {True: 16384, False: 2048}
_ROUNDS = {True: 3, False: 2}  # another worker may be starting on the same device, and disturb one
_LONG_ROWS, _LONG_CONTEXT = 16, 8192  # of the step that times decode attention


class StepTimer:
    """All ranks take the same steps, and each times its own."""

    def __init__(
        self,
        launch: Callable[[SchedulerOutput], SamplerOutput],
        bounds: Bounds,
        vocabulary: int,
        *,
        gpu: bool,
    ) -> None:
        self._launch, self._bounds, self._gpu = launch, bounds, gpu
        self._longest = min(bounds.tokens, bounds.context_length // 2)
        self._rows = sorted({min(each, bounds.slot, self._longest) for each in _ROWS[gpu]}, reverse=True)
        self._chunks = sorted(
            {min(each, self._longest) for each in _CHUNKS[gpu]} - {*self._rows}, reverse=True
        )
        # Equal tokens would share their experts.
        self._tokens = random.Random(0).choices(range(vocabulary), k=max(self._chunks + self._rows))
        self._long = self._step([Row(bounds.slot, min(_FAR[gpu], bounds.context_length - 1), 1, True)])
        self._page_writes: list[PageWrite] = []

    def read_from(self, pages: range, page_size: int) -> range:
        """On a GPU, have decode attention read some of these, since one page would stay in L2. Returns which."""
        rows = min(_LONG_ROWS, self._rows[0], len(pages))
        each = min(len(pages) // rows, min(_LONG_CONTEXT, self._bounds.context_length) // page_size)
        if not (self._gpu and each):
            return pages[:0]
        self._long = self._step([Row(slot, each * page_size - 1, 1, True) for slot in range(rows)])
        self._page_writes = [PageWrite(slot, 0, list(pages[slot * each :][:each])) for slot in range(rows)]
        return pages[: rows * each]

    def costs(self) -> StepCosts | None:
        """None if steps are too small to have more than one cost."""
        if not self._chunks:
            return None
        bounds, size = self._bounds, self._chunks[:2][-1]
        requests = [NewRequestData(slot, Sampling(), [0], 1) for slot in (*range(self._rows[0]), bounds.slot)]
        self._launch(replace(self._decode(1), new_requests=requests, page_writes=self._page_writes)).wait()
        far = min(_FAR[self._gpu], bounds.context_length - size)
        steps = [self._chunk(0, each) for each in self._chunks] + [self._decode(each) for each in self._rows]
        steps[1:1] = [self._chunk(far, size), self._long]
        rounds = [self._times(steps) for _ in range(_ROUNDS[self._gpu])]
        largest, far_chunk, long, *others = map(statistics.median_low, zip(*rounds, strict=True))
        seconds = dict(zip(self._chunks + self._rows, [largest, *others], strict=True))
        pair = max(0.0, far_chunk - seconds[size]) / (far * size)
        for each in self._chunks:
            seconds[each] = max(seconds[each] - pair * each**2 / 2, seconds[each] / 2)
        curve = _rising(seconds)
        costs = StepCosts(curve, pair, self._context(curve, long))
        log.info(
            "a step takes at least %.1f ms; a prompt token takes %.1f us, and %.2f us more for each 1,000 before it",
            1e3 * curve[0][1], 1e6 * costs.token, 1e9 * pair,
        )  # fmt: skip
        if not bounds.divisions or len(self._rows) < 2:
            return costs
        return StepCosts(
            curve, pair, costs.context, tuple(self._divide(costs, *each) for each in bounds.divisions)
        )

    def _divide(self, costs: StepCosts, sms: int, tile: int) -> Division:
        size, rows = min(2 * tile, self._chunks[0]), self._rows[:2]
        prompt = replace(self._chunk(0, size), aside=sms)
        *of_rows, long = [self._beside(prompt, each) for each in (*map(self._decode, rows), self._long)]
        curve = _rising({each: seconds for each, (seconds, _) in zip(rows, of_rows, strict=True)})
        # Beside much attention, which is when a GPU is divided.
        speed = costs.prompt_seconds(0, size) / long[1]
        log.info("with %d SMs left to decode, its steps take from %.1f ms, and prefill has %.0f%% of its speed",
                 sms, 1e3 * curve[0][1], 100 * speed)  # fmt: skip
        return Division(sms, curve, self._context(curve, long[0]), speed, tile)

    def _beside(self, prompt: SchedulerOutput, decode: SchedulerOutput) -> tuple[float, float]:
        """The seconds of each, while the other runs."""
        passes, ends = [self._launch(prompt) for _ in range(3)], list[float]()
        with ThreadPoolExecutor(1) as waiter:
            prefill, queued = waiter.submit(lambda: list(map(_ended, passes))), self._launch(decode)
            while len(ends) < 3 or not prefill.done():
                following = self._launch(decode)
                ends.append(_ended(queued))
                queued = following
        for _ in passes:
            self._launch(SchedulerOutput(finishes_aside=True)).wait()
        *_, before, last = prefill.result()
        return statistics.median(later - earlier for earlier, later in pairwise(ends)), last - before

    def _times(self, steps: list[SchedulerOutput]) -> list[float]:
        """As in the engine, a GPU gets each step while the one before it runs."""
        ends, queued = [time.perf_counter()], []
        for step in steps:
            queued.append(self._launch(step))
            if len(queued) > self._gpu:
                ends.append(_ended(queued.pop(0)))
        return [later - earlier for earlier, later in pairwise([*ends, *map(_ended, queued)])]

    def _context(self, curve: Curve, seconds: float) -> float:
        rows = self._long.rows
        return max(0.0, seconds - StepCosts(curve, 0, 0).step_seconds(len(rows))) / sum(
            row.start for row in rows
        )

    def _chunk(self, start: int, size: int) -> SchedulerOutput:
        return self._step([Row(self._bounds.slot, start, size, True)])

    def _decode(self, rows: int) -> SchedulerOutput:
        return self._step([Row(slot, 0, 1, True) for slot in range(rows)])

    def _step(self, rows: list[Row]) -> SchedulerOutput:
        return SchedulerOutput(rows=rows, tokens=self._tokens[: sum(row.size for row in rows)])


def _ended(step: SamplerOutput) -> float:
    step.wait()
    return time.perf_counter()


def _rising(seconds: dict[int, float]) -> Curve:
    """Noise could make a larger step seem quicker."""
    sizes = sorted(seconds)
    return tuple(
        zip(sizes, accumulate(map(seconds.__getitem__, sizes), lambda a, b: max(1.01 * a, b)), strict=True)
    )
