"""The loads that `benchmarks.serving` puts on a mesh."""

import asyncio
import random
import statistics
import time
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml
import uvloop

from kvbaton.client import AsyncClient
from kvbaton.loadgen import Report, Spread, Workload, run_load
from testing.served import Served

Figures = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    """The prompt lengths, output lengths and request counts of every workload."""

    short_prompt: int = 128
    prompt: int = 1024
    long_prompt: int = 4096
    output: int = 256
    split_requests: int = 128
    unified_requests: int = 256
    drained_streams: int = 32
    drained_length: int = 2048
    disturbed_streams: int = 32
    disturbing_prompt: int = 8192
    disturbing_seconds: float = 2.0
    repeats: int = 15
    vocabulary: int = 32000
    offered_tokens_per_second: int = 60_000
    curve: bool = False  # whether to measure throughput with fewer requests too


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
    """Median TTFT and time to the second token, in ms, on an idle fleet. The pause keeps the GPU at its usual clock."""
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
    if sizes.curve:
        counts = sorted({1, *(max(1, requests >> shift) for shift in range(1, 4))})
        reports = {count: load(mesh, sizes, count, count, sizes.prompt, sizes.output) for count in counts}
        figures["curve"] = {count: _point(each) for count, each in (reports | {requests: report}).items()}
    workers = mesh.workers().values()
    figures["transport"] = " ".join(sorted({worker.transport for worker in workers}))
    figures["pages"] = {worker.id: worker.pages for worker in workers}
    figures["pages_received"] = sum(worker.pages_received for worker in workers)
    return figures


def _point(report: Report) -> tuple[float, float]:
    assert report.inter_token_ms
    return report.inter_token_ms.mean, report.output_tokens_per_second


@cache
def nvml_gpus() -> list[Any]:
    pynvml.nvmlInit()
    return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]


def gpu_busy() -> float:
    """The share of the driver's last sampling period in which a kernel ran."""
    return max(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu for gpu in nvml_gpus()) / 100


async def gpu_idle(mesh: Served, sizes: Sizes) -> float:
    """The share of time in which the GPU runs no kernel while a full batch decodes."""
    started: set[int] = set()

    async def stream(client: AsyncClient, index: int) -> None:
        prompt = random.choices(range(sizes.vocabulary), k=sizes.short_prompt)
        async for _ in client.stream(prompt, temperature=0, ignore_eos=True):
            started.add(index)

    async with AsyncClient(mesh.address) as client:
        streams = [asyncio.create_task(stream(client, index)) for index in range(sizes.unified_requests)]
        samples: list[float] = []
        while len(samples) < sizes.repeats:
            await asyncio.sleep(0.2)
            if any(each.done() for each in streams):
                raise RuntimeError("a stream ended before the GPU had been sampled")
            if len(started) == len(streams):
                samples.append(await asyncio.to_thread(gpu_busy))
        for each in streams:
            each.cancel()
        await asyncio.wait(streams)
    return 1 - statistics.mean(samples[len(samples) // 3 :])  # the first samples include the prefill
