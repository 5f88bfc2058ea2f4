"""What a worker's step costs say about latency: when a prompt's first token comes, and how many streams fit."""

import math
from typing import NamedTuple

from kvbaton.cluster.step_costs import TPOT_SHARE, Sharing, StepCosts, Streams

from .fleet import Prompt, WorkerView

LEAST_SPEED = 0.05  # prompts advance even on a worker whose streams take all of its time
UNTARGETED_STEP = 2.0  # without a TPOT target, prompts make a step about this many times as long
STEPS_IN_FLIGHT = 1.5  # a new prompt waits for them


class Forecast(NamedTuple):
    """The targets in seconds, and the predictions that depend on them. A worker without step costs meets any."""

    ttft: float = math.inf
    tpot: float = math.inf

    @property
    def has_targets(self) -> bool:
        return min(self) < math.inf

    def step_limit(self, costs: StepCosts) -> float:
        """The longest step that meets the TPOT target. A target that even a lone stream misses is no limit."""
        limit = self.tpot * TPOT_SHARE
        return limit if limit > costs.decode_seconds(Streams(1)) else math.inf

    def share(self, costs: StepCosts, streams: Streams) -> Sharing:
        limit = self.step_limit(costs)
        return costs.share(
            streams, limit if limit < math.inf else UNTARGETED_STEP * costs.decode_seconds(streams)
        )

    def sharing(self, worker: WorkerView) -> Sharing:
        """With the streams that it has or has been promised."""
        streams = Streams(math.ceil(worker.streams / worker.dp), worker.stream_tokens // worker.dp)
        return self.share(worker.step_costs, streams) if worker.step_costs else Sharing(1.0, 0.0)

    def decode_seconds(self, worker: WorkerView) -> float:
        """The time of a decode step for the streams in its last heartbeat.

        Prefill chunks are left out. Otherwise one local prefill would lengthen the step, the next answer would seem
        too short to hand off, and its prompt would be prefilled locally too.
        """
        load, costs = worker.member.load, worker.step_costs
        assert costs
        streams = Streams(math.ceil(load.streams / worker.dp), load.stream_tokens // worker.dp)
        return costs.decode_seconds(streams)

    def first_token(self, worker: WorkerView, prompt: Prompt, overtaken: float = 0.0) -> float:
        """Seconds from now. Cheaper prompts go first; those still to come take `overtaken` of its speed."""
        speed, step, _ = self.sharing(worker)
        work = worker.ahead_of(prompt) / worker.dp + prompt.seconds
        return STEPS_IN_FLIGHT * step + work / max(speed * (1 - overtaken), LEAST_SPEED)

    def takes_stream(self, worker: WorkerView, tokens: int, count: int = 1) -> bool:
        """Whether its streams would still meet the TPOT target with `count` more of this length."""
        if self.tpot == math.inf or not (costs := worker.step_costs) or worker.streams < worker.dp:
            return True
        streams = Streams(
            worker.streams // worker.dp + count, worker.stream_tokens // worker.dp + count * tokens
        )
        return costs.decode_seconds(streams) <= self.step_limit(costs)


NO_TARGETS = Forecast()
