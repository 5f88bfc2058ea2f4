"""The loads. Each is a function of a server's URL that returns its figures."""

import asyncio
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

import aiohttp
import uvloop

from kvbaton.loadgen import Lognormal, Report, Request, Workload
from kvbaton.loadgen.report import Run
from kvbaton.loadgen.run import send

Figures = dict[str, Any]


@dataclass(frozen=True)
class Sizes:
    short_prompt: int = 128
    prompt: int = 4096
    long_prompt: int = 32000
    output: int = 256
    streams: int = 100
    burst_requests: int = 256
    burst_prompt: int = 1024
    mixed_requests: int = 300
    mixed_rate: float = 12.0
    mixed_prompt: int = 1000  # a median, as is the next
    mixed_output: int = 200
    pause: float = 0.2  # before a lone request, and between the long prompts and the short one behind them
    vocabulary: int = 32000
    seed: int = 0


FULL = Sizes()
# For trying the benchmark on a CPU.
SMALL = Sizes(
    short_prompt=16,
    prompt=64,
    long_prompt=600,
    output=24,
    streams=3,
    burst_requests=4,
    burst_prompt=32,
    mixed_requests=8,
    mixed_rate=50.0,
    mixed_prompt=32,
    mixed_output=4,
    pause=0.01,
    vocabulary=1000,
)
_runs: Counter[tuple[str, str]] = Counter()


def _workload(url: str, sizes: Sizes, row: str, **more: Any) -> Workload:
    """Every server gets the same prompts in its nth run of a row, and none of them twice."""
    _runs[url, row] += 1
    salt = f"{row}/{_runs[url, row]}"
    return Workload(url=url, vocab_size=sizes.vocabulary, seed=sizes.seed, salt=salt, timeout=120, **more)


def _mixed(url: str, sizes: Sizes, row: str, **more: Any) -> Workload:
    prompts, answers = Lognormal(sizes.mixed_prompt, 1.0), Lognormal(sizes.mixed_output, 0.6)
    return _workload(url, sizes, row, input_tokens=prompts, output_tokens=answers, **more)


def complete(workload: Workload) -> Run:
    run = uvloop.run(send(workload))
    if run.errors or run.plan.skipped:
        raise RuntimeError(f"requests failed: {dict(run.errors)}; {run.plan.skipped} did not fit the context")
    if short := sum(each.tokens != each.request.output_tokens for each in run.answers):
        raise RuntimeError(f"{short} answers do not have the length that was asked for")
    return run


def _alone(url: str, sizes: Sizes, row: str, repeats: int, prompt: int, output: int) -> Figures:
    answers = []
    for _ in range(repeats):
        time.sleep(sizes.pause)
        answers += complete(_workload(url, sizes, row, trace=[Request(0, prompt, output)])).answers
    if output == 1:
        return {"ttft_ms": 1000 * statistics.median(each.arrivals[0][0] for each in answers)}
    return {"tpot_ms": 1000 * statistics.median(each.tpot or 0 for each in answers)}


def warm_up(url: str, sizes: Sizes = FULL) -> None:
    """Prompts of many lengths, so that kernels which compile on first use do so now."""
    trace = [Request(0, max(1, sizes.long_prompt >> shift), 8) for shift in range(1, 12)]
    trace += [Request(0, sizes.short_prompt, 16)] * (sizes.streams // 3)
    # A server with a TTFT target may refuse the longest.
    if not (run := uvloop.run(send(_workload(url, sizes, "warm-up", trace=trace)))).answers:
        raise RuntimeError(f"requests failed: {dict(run.errors)}")


def single(url: str, sizes: Sizes = FULL) -> Figures:
    return _alone(url, sizes, "single", 2, sizes.short_prompt, sizes.output)


def prompt(url: str, sizes: Sizes = FULL) -> Figures:
    return _alone(url, sizes, "prompt", 5, sizes.prompt, 1)


def long(url: str, sizes: Sizes = FULL) -> Figures:
    return _alone(url, sizes, "long", 3, sizes.long_prompt, 1)


def beside(url: str, sizes: Sizes = FULL) -> Figures:
    """TPOT of the short streams, in the time when they and the long one all decode."""
    # The short answers are longer, because they may begin while the long prompt is still in prefill.
    trace = [Request(0, sizes.long_prompt, sizes.output)]
    trace += [Request(sizes.pause / 2, sizes.short_prompt, 2 * sizes.output)] * sizes.streams
    answers = complete(_workload(url, sizes, "beside", trace=trace)).answers
    begin = max(each.sent + each.arrivals[0][0] for each in answers)
    end = min(each.sent + each.arrivals[-1][0] for each in answers)
    tpots = []
    for each in answers:
        chunks = [(at, tokens) for at, tokens in each.arrivals if begin <= each.sent + at <= end]
        if each.request.input_tokens == sizes.short_prompt and len(chunks) > 1:
            tpots.append((chunks[-1][0] - chunks[0][0]) / sum(tokens for _, tokens in chunks[1:]))
    if len(tpots) < sizes.streams:
        raise RuntimeError("the streams did not all decode at the same time")
    return {"tpot_ms": 1000 * statistics.median(tpots), "seconds_together": end - begin}


def mixed(url: str, sizes: Sizes = FULL) -> Figures:
    workload = _mixed(url, sizes, "mixed", requests=sizes.mixed_requests, rate=sizes.mixed_rate)
    report = Report.of(complete(workload))
    assert report.tpot_ms and report.first_token_ms and report.inter_chunk_ms and report.client_wait_ms
    return {
        "tpot_ms": report.tpot_ms.p50,
        "ttft_ms": report.first_token_ms.p50,
        "gap_p99_ms": report.inter_chunk_ms.p99,
        "tpot_p99_ms": report.tpot_ms.p99,
        "ttft_p99_ms": report.first_token_ms.p99,
        "client_wait_p99_ms": report.client_wait_ms.p99,
        "cached_tokens": report.cached_tokens,
    }


def behind(url: str, sizes: Sizes = FULL) -> Figures:
    """TTFT of a short prompt that arrives just after four long ones."""
    trace = [*[Request(0, sizes.long_prompt, 1)] * 4, Request(sizes.pause, sizes.short_prompt, 1)]
    answers = complete(_workload(url, sizes, "behind", trace=trace)).answers
    *others, short = sorted(answers, key=lambda each: each.request.at)
    return {"ttft_ms": 1000 * short.arrivals[0][0], "last_long_ms": 1000 * max(each.ttft for each in others)}


def agent(url: str, sizes: Sizes = FULL) -> Figures:
    """A turn of a chat whose long history is cached. The response is not streamed, and has one token."""
    chance, size = random.Random(sizes.seed), sizes.long_prompt // 64

    def message(role: str) -> dict[str, str]:
        words = ("".join(chance.choices(ascii_lowercase, k=3)) for _ in range(size // 2))
        return {"role": role, "content": " ".join(words)}

    async def turns() -> list[tuple[float, Any]]:
        messages, timed = [message(role) for role in ("user", "assistant") * 54 + ("user",)], []
        async with aiohttp.ClientSession(url, raise_for_status=True) as session:
            for _ in range(10):
                body, began = {"messages": messages, "max_tokens": 1, "temperature": 0}, time.perf_counter()
                async with session.post("/v1/chat/completions", json=body) as response:
                    usage = (await response.json())["usage"]
                timed.append((time.perf_counter() - began, usage))
                messages += [message("assistant"), message("user")]
                await asyncio.sleep(sizes.pause)
        return timed[1:]

    timed = uvloop.run(turns())
    return {
        "ttft_ms": 1000 * statistics.median(seconds for seconds, _ in timed),
        "prompt_tokens": timed[-1][1]["prompt_tokens"],
        "cached_tokens": timed[-1][1]["prompt_tokens_details"]["cached_tokens"],
    }


def burst(url: str, sizes: Sizes = FULL) -> Figures:
    trace = [Request(0, sizes.burst_prompt, sizes.output)] * sizes.burst_requests
    report = Report.of(complete(_workload(url, sizes, "burst", trace=trace)))
    return {"tokens_per_second": report.output_tokens_per_second}


def describe(figures: Figures) -> str:
    return ", ".join(
        f"{name} {round(value, 2) if isinstance(value, float) else value}" for name, value in figures.items()
    )


ROWS: dict[str, Callable[[str, Sizes], Figures]] = {
    row.__name__: row for row in (single, prompt, long, beside, mixed, behind, agent, burst)
}
