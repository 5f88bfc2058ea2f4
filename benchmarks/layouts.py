"""Simulate the goodput of all unified workers, of the best fixed split and of the adaptive layout.

Every fleet is simulated at its full size, with the scheduler's real policy and the H100 profile's step costs. The
adaptive layout starts from the best fixed split. The trace is read from $KVBATON_TEST_DATA.
"""

import argparse
import gc
import os
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kvbaton.loadgen import Goodput, Lognormal, Request, Targets, Workload, read_trace
from kvbaton.loadgen.plan import plan
from kvbaton.planner.deployment import Deployment, Layout, WorkerSpec
from kvbaton.planner.goodput import Simulated, find_goodput, run_trial
from kvbaton.planner.layouts import best_split, split_of
from kvbaton.planner.profile import read_profile
from kvbaton.planner.traffic import overlay
from kvbaton.planner.workers import measured_worker

FAST, SLOW = 25e9, 0.4e9  # bytes a second: RDMA at 200 Gb/s, and TCP
PRECISION = 1.06  # the most between the two trials from which a goodput is interpolated
LARGE = 100  # a fleet of more GPUs has shorter trials, and the ratio of roles that the one before it had


class Case(NamedTuple):
    load: Callable[[int, int], Workload]  # for so many GPUs and requests
    targets: Targets
    rate: float  # for each GPU, from which the search starts
    prefill_share: float  # from which the search for the best split starts
    seconds: tuple[float, float]  # of a trial at that rate, in a small fleet and in a large one
    link_speed: float = FAST
    model: str = "Qwen3-8B"
    split_rate: float = 0  # in place of `rate`, for a fixed split that is far behind

    def seconds_for(self, gpus: int) -> float:
        """The smallest fleet has twice as long, since its trials have the fewest requests."""
        return self.seconds[gpus > LARGE] * (2 if gpus <= 8 else 1)


def drawn(prompts: Lognormal, answers: Lognormal) -> Callable[[int, int], Workload]:
    return lambda *_: Workload(input_tokens=prompts, output_tokens=answers)


@cache
def conversations() -> Sequence[Request]:
    trace = read_trace(Path(os.environ["KVBATON_TEST_DATA"], "traces/mooncake-conversation.jsonl.xz"))
    return plan(Workload(trace=trace), WorkerSpec.context_length).requests


def conversation(gpus: int, requests: int) -> Workload:
    """Another part of the trace for every eight GPUs."""
    copies = max(1, gpus // 8)
    return Workload(trace=overlay(conversations(), copies, round(requests / copies)))


def shifting(_: int, requests: int) -> Workload:
    """Long prompts with short answers, and from half time on short prompts with long answers."""
    chance, trace, at = random.Random(0), [], 0.0
    for index in range(requests):
        medians = (8000, 100) if index < requests // 2 else (3000, 700)
        prompt, answer = (Lognormal(median, 0.4).draw(chance) for median in medians)
        trace.append(Request(at := at + chance.expovariate(1), prompt, answer))
    return Workload(trace=trace)


MIXED = drawn(Lognormal(1000, 1.0), Lognormal(200, 0.6))
CASES = {
    "mixed": Case(MIXED, Targets(1000, 25), 22, 0.5, (15, 8)),
    "slow link": Case(MIXED, Targets(1000, 25), 22, 0.5, (15, 8), SLOW, split_rate=0.65),
    "conversation": Case(conversation, Targets(3000, 25), 2.2, 0.5, (45, 15)),
    "tight TPOT": Case(
        drawn(Lognormal(6000, 0.5), Lognormal(200, 0.6)), Targets(2000, 10), 2.4, 0.4, (45, 15)
    ),
    "short answers": Case(
        drawn(Lognormal(10_000, 0.4), Lognormal(50, 0.4)), Targets(2000, 10), 2.2, 0.6, (45, 15)
    ),
    "32B": Case(MIXED, Targets(2000, 40), 3.5, 0.4, (40, 20), model="Qwen3-32B", split_rate=2.6),
    "shifting": Case(shifting, Targets(2000, 10), 2.4, 0.4, (120, 50), split_rate=1.9),
    "shifting, 8 ms": Case(shifting, Targets(2000, 8), 1.9, 0.4, (120, 50), split_rate=1.5),
}


def compare(name: str, sizes: list[int], seed: int, longer: float, verbose: bool) -> None:
    """Prints a row for each size. Its searches start from what the size before it found."""
    case, card = CASES[name], read_profile("h100")
    case = case._replace(seconds=(longer * case.seconds[0], longer * case.seconds[1]))
    worker = measured_worker(next(each for each in card.measurements if each.model == case.model), card)
    rates, share = (
        {"unified": case.rate, "split": case.split_rate or case.rate, "adaptive": case.rate},
        case.prefill_share,
    )

    starts: dict[Layout, float] = {}

    @cache
    def workload_for(gpus: int) -> Workload:
        return case.load(gpus, round(case.rate * gpus * case.seconds_for(gpus)))

    def load(gpus: int, rate: float) -> Workload:
        """A trace has the same requests in every trial. Drawn ones arrive for the same time."""
        seconds, workload = case.seconds_for(gpus), workload_for(gpus)
        requests = None if workload.trace else round(rate * seconds)
        return replace(workload, rate=rate, requests=requests, seed=seed)

    def deployed(layout: Layout) -> Deployment:
        return Deployment(worker, layout, case.targets, case.link_speed)

    @cache
    def goodput(layout: Layout) -> Goodput[Simulated]:
        gpus, start = layout.workers, starts.setdefault(layout, rates[layout.kind] * layout.workers)
        seconds, step = case.seconds_for(gpus), 1.059 if gpus > LARGE else 1.12
        first = load(gpus, start)
        found = find_goodput(
            deployed(layout),
            replace(first, requests=None),
            trials=16,
            seconds=seconds,
            step=step,
            precision=PRECISION,
        )
        rates[layout.kind] = found.requests_per_second / gpus or rates[layout.kind]
        for trial in found.trials if verbose else ():
            print(f"  {layout}: {trial}", file=sys.stderr, flush=True)
        return found

    def passes(layout: Layout, rate: float) -> bool:
        return run_trial(deployed(layout), load(layout.workers, rate)).passed

    for gpus in sizes:
        split = split_of(gpus, share)
        if gpus <= LARGE:
            split = best_split(split, goodput, passes, stride=max(1, gpus // 32))
        share = split.prefill / gpus
        fixed, adaptive = (Layout(unified=gpus), split), replace(split, adaptive=True)
        # Trials at the same rates have the same requests, which takes much of the noise out of a comparison.
        starts[adaptive] = starts[max(fixed, key=lambda each: goodput(each).requests_per_second)]
        found = [goodput(each) for each in (*fixed, adaptive)]
        each_gpu = [each.requests_per_second / gpus for each in found]
        cells = [
            f"{'' if each.bracketed or not rate else '≥ '}{rate:.2f}"
            for each, rate in zip(found, each_gpu, strict=True)
        ]
        gain = each_gpu[2] / max(each_gpu[:2]) - 1
        row = (
            name,
            f"{gpus:,}",
            cells[0],
            f"{cells[1]} ({split.prefill} + {split.decode})",
            cells[2],
            f"{gain:+.1%}",
        )
        print("|", " | ".join(row), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--gpus", nargs="+", type=int, default=[8, 64, 1000])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--longer", type=float, default=1, help="multiply the time of every trial by this")
    parser.add_argument("--verbose", action="store_true", help="print every trial")
    args = parser.parse_args()
    gc.set_threshold(100_000)  # a large fleet has millions of live objects
    print("| Load | GPUs | Unified | Fixed split (prefill + decode) | Adaptive | Against the better |")
    print("|---|---|---|---|---|---|")
    for name in args.cases:
        compare(name, args.gpus, args.seed, args.longer, args.verbose)


if __name__ == "__main__":
    main()
