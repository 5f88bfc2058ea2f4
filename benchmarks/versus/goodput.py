"""Goodput at latency targets: kvbaton with those targets set, and vLLM with the best of several chunk sizes."""

import argparse
import asyncio
import shlex
import signal
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import uvloop

from kvbaton.loadgen import Goodput, Lognormal, Targets, Trial, Workload, find_goodput, read_trace
from kvbaton.loadgen.report import Run
from kvbaton.loadgen.run import send

from ..shapes import SHAPES
from . import servers
from .rows import warm_up

CHUNKS = 512, 768, 1024, 2048, 8192  # the last is vLLM's default
PAUSE_SECONDS = 1.0


class Load(NamedTuple):
    name: str
    workload: Workload  # whose rate is where vLLM's search starts
    targets: Targets
    head_start: float  # kvbaton's starts at so many times that rate


def mixed() -> Load:
    lengths = Workload(input_tokens=Lognormal(1000, 1.0), output_tokens=Lognormal(200, 0.6))
    return Load("mixed", replace(lengths, rate=12.5, requests=400, seed=0), Targets(1000, 25), 1.5)


def conversation(trace: Path) -> Load:
    """Its prompts average 10,000 tokens, and come in bursts that take the GPU up to 5 s. Hence the looser targets."""
    workload = Workload(trace=read_trace(trace), rate=1.8, requests=90, seed=0)
    return Load("conversation", workload, Targets(10_000, 50), 1.5)


def show(name: str, trial: Trial) -> None:
    figures = (f"{each:.1f}" if each else "none" for each in (trial.ttft_p90_ms, trial.tpot_p90_ms))
    print(
        f"{name} at {trial.rate:.2f} a second: {trial.attainment:.1%} met the targets, "
        f"{trial.report.failed} refused or failed, p90 of TTFT and TPOT {' and '.join(figures)} ms",
        flush=True,
    )


async def rested(workload: Workload) -> Run:
    """After a pause, in which vLLM takes up a new chunk size."""
    await asyncio.sleep(PAUSE_SECONDS)
    return await send(workload)


def figure(found: Goodput[Trial]) -> str:
    if not found.requests_per_second:
        return f"under {found.trials[0].rate:.2f}"
    return f"{'at least ' * (not found.bracketed)}{found.requests_per_second:.2f}"


def search(name: str, workload: Workload, targets: Targets, trials: int, first: Run | None = None) -> Goodput:
    """`first` is a run at the workload's rate that has been made already."""
    made = [first] if first else []

    async def sender(each: Workload) -> Run:
        return made.pop() if made else await rested(each)

    found = uvloop.run(
        find_goodput(
            workload, targets, trials=trials, step=1.08, on_trial=lambda each: show(name, each), sender=sender
        )
    )
    print(f"{name}: goodput {figure(found)}", flush=True)
    return found


def measure_kvbaton(args: argparse.Namespace, load: Load, flags: Sequence[str]) -> Goodput:
    flags = ["--ttft-ms", str(load.targets.ttft_ms), "--tpot-ms", str(load.targets.tpot_ms), *flags]
    with servers.kvbaton(args.shape, flags=flags, log=args.logs and args.logs / f"{load.name}.log") as server:
        warm_up(server.url)
        workload = replace(load.workload, url=server.url, rate=(load.workload.rate or 0) * load.head_start)
        return search(f"kvbaton, {load.name}", workload, load.targets, args.trials)


@contextmanager
def serving_vllm(args: argparse.Namespace) -> Iterator[tuple[str, Path]]:
    """Its URL, and the file that sets its chunk size."""
    flags = f"--max-num-batched-tokens {max(args.chunks)} --async-scheduling"
    flags += " --scheduler-cls benchmarks.versus.vllm_scheduler.Scheduler"
    with tempfile.NamedTemporaryFile() as file:
        command, log = ["env", f"CHUNK_FILE={file.name}", *args.vllm], args.logs and args.logs / "vllm.log"
        with servers.vllm(command, args.shape, flags=[*flags.split(), *args.vllm_flags], log=log) as server:
            warm_up(server.url)
            yield server.url, Path(file.name)


def measure_vllm(args: argparse.Namespace, load: Load, url: str, chunk_file: Path) -> tuple[Goodput, int]:
    """Each chunk size gets one trial, and the search goes on with the one at which most requests met the targets."""
    workload, runs = replace(load.workload, url=url), {}

    def use(chunk: int) -> str:
        chunk_file.write_text(str(chunk))
        return f"vLLM with chunks of {chunk}, {load.name}"

    for chunk in args.chunks:
        name, runs[chunk] = use(chunk), uvloop.run(rested(replace(workload, salt=f"chunks of {chunk}")))
        show(name, Trial.of(runs[chunk], load.targets))
    best = max(runs, key=lambda chunk: Trial.of(runs[chunk], load.targets).attainment)
    return search(use(best), workload, load.targets, args.trials, runs[best]), best


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags are passed to `kvbaton serve`.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--vllm", type=shlex.split, metavar="COMMAND", help="what starts vLLM, without `serve`")
    add("--vllm-flags", type=shlex.split, default=[], metavar="FLAGS", help="more flags for `vllm serve`")
    add("--chunks", type=int, nargs="+", default=CHUNKS, help="vLLM's chunk sizes to try")
    add("--trace", type=Path, help="Mooncake's conversation trace, for a second load")
    add("--shape", choices=SHAPES, default="qwen3-8b")
    add("--trials", type=int, default=5, help="the most in one search")
    add("--logs", type=Path, metavar="DIR", help="folder for the log of each server")
    args, flags = parser.parse_known_args(words)
    loads = [mixed(), *([conversation(args.trace)] if args.trace else [])]
    ours = [measure_kvbaton(args, load, flags) for load in loads]
    if args.vllm:
        with serving_vllm(args) as server:
            theirs = [measure_vllm(args, load, *server) for load in loads]
        print("| Goodput, requests/s | vLLM | Its chunks | kvbaton |\n|---|---|---|---|")
        for load, own, (found, chunk) in zip(loads, ours, theirs, strict=True):
            print(f"| {load.name} | {figure(found)} | {chunk} | {figure(own)} |")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # as in __main__.py
    main()
