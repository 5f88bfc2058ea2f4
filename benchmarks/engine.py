"""Times the runner alone, with no batch scheduler and no network, and lists the kernels that take the time.

python -m benchmarks.engine --shape qwen3-8b --profile
python -m benchmarks.engine --shape qwen3-8b --features
"""

import argparse
import json
import logging
import random
import tempfile
import time
from collections import deque
from dataclasses import replace
from itertools import count, islice
from pathlib import Path

import msgspec
import torch
from llguidance import LLMatcher
from torch.profiler import ProfilerActivity, profile

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.kvcache.allocator import FIRST_PAGE, pages_for
from kvbaton.worker.kvcache.spec import FULL_GROUP, KVCacheSpec
from kvbaton.worker.protocol.scheduler_output import (
    PENDING,
    Extras,
    NewRequestData,
    PageWrite,
    Row,
    Sampling,
    SchedulerOutput,
)
from kvbaton.worker.sampling.output import SamplerOutput
from kvbaton.worker.startup.builder import DecoderRunner

from .features import ADAPTERS, SCHEMA, write_adapter
from .shapes import SHAPES, write_model

GREEDY = Sampling()
TYPICAL = Sampling(temperature=0.6, top_k=20, top_p=0.95)
NUCLEUS = Sampling(temperature=1.0, top_p=0.9, repetition_penalty=1.1)
# name: rows, tokens already computed in each, new tokens in each, sampling
CASES = {
    "decode 1 at 256": (1, 256, 1, GREEDY),
    "decode 1 at 256, top-k and top-p": (1, 256, 1, TYPICAL),
    "decode 1 at 256, top-p and penalty": (1, 256, 1, NUCLEUS),
    "decode 1 at 8192": (1, 8192, 1, GREEDY),
    **{f"decode {rows} at 1152": (rows, 1152, 1, GREEDY) for rows in (4, 16, 32, 64, 128, 256)},
    "decode 256 at 1152, top-k and top-p": (256, 1152, 1, TYPICAL),
    "prefill 128": (1, 0, 128, GREEDY),
    "prefill 16 after 4080": (1, 4080, 16, GREEDY),
    "prefill 512": (1, 0, 512, GREEDY),
    "prefill 1024": (1, 0, 1024, GREEDY),
    "prefill 4096": (1, 0, 4096, GREEDY),
    "prefill 8 x 1024": (8, 0, 1024, GREEDY),
}
PROFILED = ("decode 1 at 256", "decode 256 at 1152", "prefill 4096")


def open_runner(folder: Path, shape: str, adapters: int, fp8: bool = False) -> DecoderRunner:
    write_model(folder, shape)
    settings = WorkerSettings(
        model=str(folder), kvstore="unused:1", random_weights=True, device="cuda", max_adapters=adapters
    )
    if fp8:
        settings = replace(settings, weight_dtype="fp8", kv_dtype="fp8")
    runner = DecoderRunner(settings, open_checkpoint(settings, weights=False))
    fill_pool(runner)
    return runner


def fill_pool(runner: DecoderRunner) -> None:
    """Zeros draw less power, and would run faster."""
    for pages in runner.pool.tensor.split(256):
        pages.copy_(torch.randn(pages.shape[1], device="cuda"))


def _groups(kv_spec: KVCacheSpec, start: int, size: int) -> list[tuple[int, int, int]]:
    """What a row needs in each KV cache group of the page table: the group, its first entry and how many."""
    first = kv_spec.first_block(start)
    blocks = pages_for(start + size, kv_spec.page_size) - first
    return [
        (FULL_GROUP, 0, kv_spec.full_pages(start + size)),
        *[(1 + group, first, blocks) for group in range(kv_spec.window_groups)],
        (kv_spec.state_group, 0, kv_spec.state_pages),
    ]


def row_pages(kv_spec: KVCacheSpec, start: int, size: int) -> int:
    return sum(length for _, _, length in _groups(kv_spec, start, size))


def repeatable_step(
    runner: DecoderRunner, rows: int, start: int, size: int, sampling: Sampling, adapters: int = 0
) -> SchedulerOutput:
    """Add the requests, and return a step that can be launched again and again."""
    pages = count(FIRST_PAGE)
    step = SchedulerOutput(
        new_requests=[
            NewRequestData(
                slot,
                msgspec.structs.replace(sampling, seed=slot),
                [0],
                1,
                Extras(adapters and 1 + slot % adapters),
            )
            for slot in range(rows)
        ],
        page_writes=[
            PageWrite(slot, first, list(islice(pages, length)), group)
            for slot in range(rows)
            for group, first, length in _groups(runner.kv_spec, start, size)
        ],
        rows=[Row(slot, start, size, True) for slot in range(rows)],
        tokens=random.choices(range(runner.config.vocabulary), k=rows * size),
    )
    runner.launch(step).wait()
    return SchedulerOutput(rows=step.rows, tokens=[PENDING] * rows if size == 1 else step.tokens)


def time_steps(
    runner: DecoderRunner, step: SchedulerOutput, repeats: int, in_flight: int
) -> tuple[float, float]:
    """Milliseconds a step, and how many of them the host spent launching it."""
    queued: deque[SamplerOutput] = deque()
    began, launching = time.perf_counter(), 0.0
    for _ in range(repeats):
        before = time.perf_counter()
        queued.append(runner.launch(step))
        launching += time.perf_counter() - before
        if len(queued) == in_flight:
            queued.popleft().wait()
    for launched in queued:
        launched.wait()
    return (time.perf_counter() - began) * 1000 / repeats, launching * 1000 / repeats


def print_kernels(runner: DecoderRunner, step: SchedulerOutput) -> None:
    """A kernel that starts early counts its wait for the one before, so the times can overlap."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        runner.launch(step).wait()
    for kernel in sorted(profiler.key_averages(), key=lambda kernel: -kernel.device_time_total)[:10]:
        print(f"    {kernel.device_time_total / 1000:8.3f} ms {kernel.count:4} x {kernel.key[:70]}")


def print_memory(runner: DecoderRunner) -> None:
    free, total = torch.cuda.mem_get_info()
    pool, reserved = runner.pool.tensor.nbytes, torch.cuda.memory_reserved()
    parts = {
        "pool": pool,
        "other tensors": reserved - pool,
        "outside torch": total - free - reserved,
        "free": free,
    }
    print(", ".join(f"{name} {size / 2**30:.2f} GiB" for name, size in parts.items()))


def report(runner: DecoderRunner, with_kernels: bool) -> None:
    for name, (rows, start, size, sampling) in CASES.items():
        if rows * row_pages(runner.kv_spec, start, size) > runner.pool.pages:
            print(f"{name:40} does not fit in the pool")
            continue
        step = repeatable_step(runner, rows, start, size, sampling)
        # Decode steps overlap, as in the engine. Prefill steps do not, so that their time is the TTFT.
        total, host = time_steps(runner, step, *((30, 2) if size == 1 else (6, 1)))
        print(f"{name:40} {total:8.2f} ms a step {host:6.2f} ms to launch")
    print_memory(runner)
    for name in PROFILED if with_kernels else ():
        rows, start, size, sampling = CASES[name]
        if rows * row_pages(runner.kv_spec, start, size) <= runner.pool.pages:
            print(name)
            print_kernels(runner, repeatable_step(runner, rows, start, size, sampling))


def report_features(runner: DecoderRunner, folder: Path, with_kernels: bool) -> None:
    """Steps with LoRA adapters or a JSON schema, each beside the same step without."""
    write_adapter(folder, json.loads((folder / "config.json").read_text()))
    for lora_slot in range(1, ADAPTERS + 1):
        runner.controls.load_adapter(lora_slot, folder)
    schema = LLMatcher.grammar_from_json_schema(SCHEMA)
    constrained = Sampling(
        1.0, grammar=runner.controls.compile_grammar(schema, [runner.config.vocabulary - 1])
    )
    variants = {"plain": (Sampling(1.0), 0), "adapters": (Sampling(1.0), ADAPTERS), "JSON": (constrained, 0)}
    for name in ("decode 1 at 256", "decode 256 at 1152", "prefill 8 x 1024"):
        (rows, start, size, _), totals = CASES[name], []
        if rows * row_pages(runner.kv_spec, start, size) > runner.pool.pages:
            print(f"{name:40} does not fit in the pool")
            continue
        for variant, (sampling, adapters) in variants.items():
            step = repeatable_step(runner, rows, start, size, sampling, adapters)
            totals.append(time_steps(runner, step, *((60, 2) if size == 1 else (6, 2)))[0])
            print(
                f"{name + ', ' + variant:40} {totals[-1]:8.2f} ms a step {totals[0] / totals[-1]:6.1%} of plain"
            )
            if with_kernels and adapters:
                print_kernels(runner, step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--profile", action="store_true", help="list the top kernels of some steps")
    parser.add_argument("--features", action="store_true", help="time adapters and a JSON schema instead")
    parser.add_argument("--fp8", action="store_true", help="with FP8 weights and KV")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(relativeCreated)6d ms  %(message)s")
    with tempfile.TemporaryDirectory() as scratch:
        opened = open_runner(Path(scratch), arguments.shape, ADAPTERS * arguments.features, arguments.fp8)
        if arguments.features:
            report_features(opened, Path(scratch), arguments.profile)
        else:
            report(opened, arguments.profile)
