"""Measure the whole mesh at a client, beside the floors of the same card in the same run."""

import argparse
import asyncio
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import uvloop

from kvbaton.client import AsyncClient
from kvbaton.loadgen import Report, Spread, Workload, run_load

from .features import ADAPTERS, compare, release, used_mib
from .served import Served, wait_until
from .shapes import DENSE_SHAPES, write_model
from .speculation import step_cost

Figures = dict[str, Any]
Serve = Callable[..., Served]


@dataclass(frozen=True)
class Sizes:
    short_prompt: int = 128
    prompt: int = 1024
    long_prompt: int = 4096
    output: int = 256
    split_requests: int = 128
    unified_requests: int = 256
    drained_streams: int = 32
    drained_length: int = 2048
    repeats: int = 15
    vocabulary: int = 32000


def load(
    mesh: Served, sizes: Sizes, requests: int, concurrency: int, prompt: int, output: int, **more: Any
) -> Report:
    workload = Workload(
        url=mesh.url,
        requests=requests,
        concurrency=concurrency,
        input_tokens=prompt,
        output_tokens=output,
        vocab_size=sizes.vocabulary,
        **more,
    )
    report = uvloop.run(run_load(workload))
    if report.failed or report.output_tokens != requests * output:
        raise RuntimeError(f"the workload did not complete: {report}")
    return report


def median(spread: Spread | None) -> float:
    assert spread is not None
    return spread.p50


def first_tokens(mesh: Served, sizes: Sizes, length: int, **more: Any) -> tuple[float, float]:
    """Median ms to the first and second token on an idle fleet. The pause also keeps the card at its usual clock."""
    reports = []
    for _ in range(sizes.repeats + 1):
        time.sleep(0.1)
        reports.append(load(mesh, sizes, 1, 1, length, 4, **more))
    return (
        statistics.median(median(report.first_token_ms) for report in reports[1:]),
        statistics.median(median(report.second_token_ms) for report in reports[1:]),
    )


def standard(mesh: Served, sizes: Sizes, requests: int) -> Figures:
    latency = load(mesh, sizes, 3, 1, sizes.short_prompt, sizes.output).inter_token_ms
    assert latency is not None
    figures: Figures = {"start_s": mesh.start_seconds, "token_ms": latency.mean}
    figures["short_first_token_ms"], _ = first_tokens(mesh, sizes, sizes.short_prompt)
    figures["first_token_ms"], figures["second_token_ms"] = first_tokens(mesh, sizes, sizes.long_prompt)
    figures["repeated_first_token_ms"], _ = first_tokens(mesh, sizes, sizes.long_prompt, seed=1)
    report = load(mesh, sizes, requests, requests, sizes.prompt, sizes.output)
    figures["tokens_per_second"] = report.output_tokens_per_second
    workers = mesh.workers().values()
    figures["transport"] = " ".join(sorted({worker.transport for worker in workers}))
    figures["pages"] = {worker.id: worker.pages for worker in workers}
    figures["pages_received"] = sum(worker.pages_received for worker in workers)
    return figures


def split(serve: Serve, sizes: Sizes) -> Figures:
    with serve("--prefill", 1, "--decode", 1) as mesh:
        return standard(mesh, sizes, sizes.split_requests)


def unified(serve: Serve, sizes: Sizes) -> Figures:
    with serve("--unified", 1) as mesh:
        return standard(mesh, sizes, sizes.unified_requests)


def unchecked(serve: Serve, sizes: Sizes) -> Figures:
    with serve("--prefill", 1, "--decode", 1, "--no-checksums") as mesh:
        first, second = first_tokens(mesh, sizes, sizes.long_prompt)
        return {"first_token_ms": first, "second_token_ms": second}


def features(serve: Serve, sizes: Sizes) -> Figures:
    unused = used_mib()
    with serve("--unified", 1, "--max-adapters", ADAPTERS, "--load-roots", tempfile.gettempdir()) as mesh:
        figures = uvloop.run(
            compare(mesh, sizes.unified_requests, sizes.prompt, sizes.output, sizes.vocabulary)
        )
        return figures | release(mesh, unused) | {"start_s": mesh.start_seconds}


def speculation(serve: Serve, sizes: Sizes) -> Figures:
    return step_cost(serve, sizes.short_prompt, sizes.output)


def drain(serve: Serve, sizes: Sizes) -> Figures:
    with serve("--prefill", 0, "--decode", 2, "--peer-timeout", 2) as mesh:
        return uvloop.run(_drain(mesh, sizes))


async def _drain(mesh: Served, sizes: Sizes) -> Figures:
    """The heir is frozen while the streams start, so that all of them land on the worker to be drained."""
    leaver, heir = (mesh.pids()[name] for name in ("decode-0", "decode-1"))
    arrivals: list[list[float]] = [[] for _ in range(sizes.drained_streams)]

    async def stream(client: AsyncClient, times: list[float]) -> None:
        prompt = random.choices(range(sizes.vocabulary), k=sizes.drained_length)
        async for _ in client.stream(prompt, ignore_eos=True, temperature=0):
            times.append(time.perf_counter())

    async def until(condition: Callable[[], object]) -> None:
        await asyncio.to_thread(wait_until, condition)

    os.kill(heir, signal.SIGSTOP)
    try:
        await until(lambda: list(mesh.workers()) == ["decode-0"])
        async with AsyncClient(mesh.address) as client:
            streams = [asyncio.create_task(stream(client, times)) for times in arrivals]
            await until(lambda: all(arrivals))
            os.kill(heir, signal.SIGCONT)
            await until(lambda: len(mesh.ready()) == 2)
            await asyncio.sleep(0.5)
            began = time.perf_counter()
            os.kill(leaver, signal.SIGTERM)
            await until(lambda: "decode-0 exited" in mesh.log)
            seconds = time.perf_counter() - began
            await asyncio.sleep(0.3)
            worker = (await asyncio.to_thread(mesh.workers))["decode-1"]
            if worker.running != len(streams) or any(each.done() for each in streams):
                raise RuntimeError(f"not every stream is running on the heir: {worker}")
            for each in streams:
                each.cancel()
            await asyncio.wait(streams)
    finally:
        os.kill(heir, signal.SIGCONT)
    pauses = [max(after - before for before, after in pairwise(times) if after > began) for times in arrivals]
    return {
        "longest_pause_ms": 1000 * max(pauses),
        "median_pause_ms": 1000 * statistics.median(pauses),
        "exit_s": seconds,
        "pages_moved": worker.pages_received,
        "transport": worker.transport,
    }


PARTS = {part.__name__: part for part in (split, unified, unchecked, drain, features, speculation)}


def summary(results: dict[str, Figures]) -> str:
    floors, lines = results["floors"], []
    for name, floor in (("split", "throughput_128"), ("unified", "throughput_256")):
        if part := results.get(name):
            rate = part["tokens_per_second"]
            lines += [
                f"{name}: {part['token_ms']:.2f} ms a token (floor {floors['latency_ms']:.2f})",
                f"{name}: first of 4,096 in {part['first_token_ms']:.1f} ms (floor {floors['first_token_ms']:.1f})",
                f"{name}: {rate:.0f} output tokens/s, {rate / floors[floor]:.0%} of the floor of {floors[floor]:.0f}",
            ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `kvbaton serve`.")
    parser.add_argument("--shape", choices=DENSE_SHAPES, default="qwen3-8b")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--logs", type=Path, help="folder for the log of each part")
    args, flags = parser.parse_known_args()
    floors = subprocess.check_output([sys.executable, "-m", "benchmarks.floors", "--shape", args.shape])
    results = {"floors": json.loads(floors)}
    print("floors", json.dumps(results["floors"]), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), args.shape)
        for name in args.parts:
            log_path = args.logs and args.logs / f"{name}.log"

            def serve(*layout: object, log_path: Path | None = log_path) -> Served:
                return Served(
                    folder, "--random-weights", "--dtype", "bfloat16", *layout, *flags, log_path=log_path
                )

            results[name] = PARTS[name](serve, Sizes())
            print(name, json.dumps(results[name]), flush=True)
    print(summary(results))


if __name__ == "__main__":
    main()
