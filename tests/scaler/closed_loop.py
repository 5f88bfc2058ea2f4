"""A fleet of colocated workers, simulated step by step, under the scaler's sizing and a model of an HPA."""

import math
import random
from collections import Counter, deque
from dataclasses import dataclass, field
from heapq import heappop, heappush

from kvbaton.cluster.step_costs import TPOT_SHARE, StepCosts, Streams
from kvbaton.config.settings import ScalerSettings
from kvbaton.scaler.demand import WORKERS, Demand
from kvbaton.scaler.sizing import Sizing, Snapshot
from kvbaton.scaler.sources import POLL_SECONDS, WINDOW_SAMPLES
from kvbaton.scaler.traffic import Traffic
from kvbaton.v1.mesh_pb2 import Member

# About those of an 8B model on an H100.
STEPS = (
    (1, 0.0052),
    (32, 0.0058),
    (128, 0.0064),
    (256, 0.0078),
    (512, 0.0125),
    (1024, 0.0232),
    (4096, 0.087),
)
COSTS = StepCosts(STEPS, pair=1.05e-9, context=4.9e-8)
TTFT, TPOT = 1.0, 0.025
START_SECONDS, SCALE_DOWN_SECONDS = 45, 60


def settings(**changes):
    usual = {
        "scheduler": "",
        "tokenizer_metrics": "",
        "release": "",
        "ttft_ms": 1000 * TTFT,
        "tpot_ms": 1000 * TPOT,
    }
    return ScalerSettings(**usual | changes)


def member(costs=COSTS, role="unified", deployed=None, **load):
    return Member(
        role=f"ROLE_{role.upper()}",
        deployed_role=f"ROLE_{(deployed or role).upper()}",
        state="WORKER_STATE_READY",
        pages=23_000,
        page_size=16,
        max_running=256,
        step_costs=costs.encode() if costs else b"",
        load=load,
    )


@dataclass
class Worker:
    now: float  # it is ready from then on
    steps: int = 0
    context: int = 0
    backlog: int = 0
    done: int = 0  # of the first prompt
    speed: float = 1 / COSTS.token  # in prompt tokens a second
    prompts: deque = field(default_factory=deque)
    streams: list = field(default_factory=list)  # a heap, by the step at which each ends

    def run(self, until, counts):
        while self.now < until and (self.prompts or self.streams):
            self.step(counts)
        self.now = max(self.now, until)

    def step(self, counts):
        streams = Streams(len(self.streams), self.context)
        room = int(COSTS.tokens_within(streams, TPOT_SHARE * TPOT)) if self.streams else 4096
        self.speed = max(1, room) / (TPOT_SHARE * TPOT if self.streams else 0.087)
        tokens, pairs, finished = 0, 0, []
        while self.prompts and tokens < room:
            size = min(room - tokens, self.prompts[0][1] - self.done)
            tokens, pairs, self.done = tokens + size, pairs + size * (self.done + size / 2), self.done + size
            if self.done == self.prompts[0][1]:
                finished.append(self.prompts.popleft())
                self.done = 0
        self.now += COSTS.step_seconds(tokens + streams.rows, pairs, streams.context)
        self.steps, self.backlog, self.context = (
            self.steps + 1,
            self.backlog - tokens,
            self.context + streams.rows,
        )
        counts["output_tokens"] += streams.rows + len(finished)
        for arrival, prompt, answer in finished:
            counts["prompt_tokens"] += prompt
            self.context += prompt
            heappush(self.streams, (self.steps + answer - 1, arrival, self.now, prompt, answer))
        while self.streams and self.streams[0][0] <= self.steps:
            _, arrival, first, prompt, answer = heappop(self.streams)
            self.context -= prompt + answer - 1
            met = first - arrival <= TTFT and self.now - first <= TPOT * (answer - 1)
            counts.update({"answers": 1, "answer_tokens": answer, "met" if met else "missed": 1})

    def report(self, costs):
        rows = len(self.streams)
        held = {"running": rows, "waiting": len(self.prompts), "kv_tokens": self.context + self.backlog}
        return member(costs, streams=rows, stream_tokens=self.context, prefill_tokens=self.backlog, **held)


def simulate(rate, seconds, *, pods=1, most=100, prompt=2000, answer=200, reported=COSTS):
    """For each 15 s: the HPA's pods, the signal, and counts. `rate` gives the requests a second at a time."""
    sizing, demand, rng = Sizing(settings(), WINDOW_SAMPLES), Demand("", WINDOW_SAMPLES), random.Random(0)
    workers, leaving, history = [Worker(0) for _ in range(pods)], [], []
    least = most if pods == most else 1
    advice, now = deque(maxlen=SCALE_DOWN_SECONDS // 15), 0.0
    while now < seconds:
        period = Counter()
        for _ in range(WINDOW_SAMPLES):
            counts, ready, end = (
                Counter(),
                [each for each in workers if each.now < now + 1],
                now + POLL_SECONDS,
            )
            while (now := now + rng.expovariate(rate(now) or 1e-9)) < end:
                length = rng.randint(prompt // 2, 3 * prompt // 2)
                counts.update(offered=1, offered_tokens=length, offered_pairs=length * length / 2)
                for each in ready:
                    each.run(now, counts)
                best = min(ready, key=lambda each: (each.backlog + length) / each.speed)
                if (best.backlog + length) / best.speed > 0.9 * TTFT:
                    counts.update(shed=1, missed=1)
                else:
                    best.prompts.append((now, length, rng.randint(answer // 2, 3 * answer // 2)))
                    best.backlog += length
            now = end
            for each in ready + leaving:
                each.run(now, counts)
            fleet = Snapshot([each.report(reported) for each in ready])
            traffic = Traffic(*(counts[name] for name in Traffic._fields))
            demand.add({WORKERS: sizing.workers(fleet, traffic, POLL_SECONDS).total})
            period.update(counts)
        # As an HPA does: it ignores a tenth, goes down only to its highest recent advice, and at most doubles.
        signal, pods = demand.mean(WORKERS), len(workers)
        advice.append(pods if abs(signal / pods - 1) <= 0.1 else math.ceil(signal))
        pods = max(least, min(most, max(2 * pods, pods + 4), max(advice[-1], min(pods, max(advice)))))
        leaving = [each for each in leaving + workers[pods:] if each.streams or each.prompts]
        workers = workers[:pods] + [Worker(now + START_SECONDS) for _ in range(pods - len(workers))]
        history.append(period + Counter(pods=pods, signal=signal))
    return history


def attainment(history):
    total = sum(history, Counter())
    return total["met"] / (total["met"] + total["missed"])
