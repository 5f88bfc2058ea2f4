"""Times steps that draft with a model's MTP head and verify, beside plain steps, on a GPU with random weights.

python -m benchmarks.mtp qwen3.5-9b qwen3.5-35b-a3b
"""

import argparse
import gc
import random
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.checkpoint.draft import open_draft
from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.batching.batch_builder import BatchBuilder, Limits
from kvbaton.worker.batching.scheduler import Scheduler
from kvbaton.worker.engine.engine import result_of
from kvbaton.worker.kvcache.manager import KVCacheManager
from kvbaton.worker.kvcache.radix_cache import RadixCache
from kvbaton.worker.protocol.scheduler_output import SchedulerOutput
from kvbaton.worker.protocol.sequence import Request, Sequence
from kvbaton.worker.sampling.output import SamplerOutput
from kvbaton.worker.speculative.policy import SpeculativeBuilder, propose_on_device
from kvbaton.worker.startup.builder import DecoderRunner

from .shapes import SHAPES, write_config

PROMPT, STREAMS, DRAFTS, STEPS = 256, (1, 8, 32), (1, 3), 50


def open_runner(folder: Path, speculate: str | None, weight_dtype: Any, device: str) -> DecoderRunner:
    settings = WorkerSettings(
        model=str(folder),
        kvstore="unused:1",
        random_weights=True,
        device=device,
        weight_dtype=weight_dtype,
        speculate=speculate,
        context_length=2048,
        chunk_tokens=128,
        max_running=STREAMS[-1],
        pacing=False,
    )
    checkpoint = open_checkpoint(settings, weights=False)
    return DecoderRunner(settings, replace(checkpoint, draft=open_draft(settings, checkpoint)))


def decode_steps(runner: DecoderRunner, streams: int, drafts: int) -> Iterator[SchedulerOutput]:
    """Run requests with the real scheduler, two steps in flight. Yields each step in which all of them decode."""
    cache = RadixCache(runner.pool.pages, runner.kv_spec, keep=False)
    kv = KVCacheManager(cache, [], num_slots=streams, reserve_tokens=0, snapshot_spacing=PROMPT)
    builder = BatchBuilder(kv, Limits(runner.chunk_tokens))
    if drafts:
        builder = SpeculativeBuilder(builder, propose_on_device, drafts, None, chains=True)
    scheduler, launched = Scheduler(kv, builder), deque[tuple[SchedulerOutput, SamplerOutput]]()
    for number in range(streams):
        tokens = random.Random(number).choices(range(runner.config.vocabulary), k=PROMPT)
        scheduler.add(Sequence(Request(str(number), PROMPT, 2048), tokens))
    while True:
        while len(launched) < 2 and (step := scheduler.schedule()):
            launched.append((step, runner.launch(step)))
        step, output = launched.popleft()
        scheduler.update_from_output(result_of(output))
        if len(step.tokens) == len(step.rows) == streams * (1 + drafts):
            yield step


def step_ms(runner: DecoderRunner, streams: int, drafts: int, with_kernels: bool) -> float:
    steps = decode_steps(runner, streams, drafts)
    list(islice(steps, 5))
    began = time.perf_counter()
    list(islice(steps, STEPS))
    elapsed = time.perf_counter() - began
    with profile(activities=[ProfilerActivity.CUDA]) if with_kernels else nullcontext() as profiler:
        list(islice(steps, 10))
    for kernel in sorted(
        profiler.key_averages() if profiler else (), key=lambda each: -each.device_time_total
    ):
        print(f"    {kernel.device_time_total / 10000:8.3f} ms {kernel.count / 10:6.1f} x {kernel.key[:90]}")
    return 1000 * elapsed / STEPS


def report(shape: str, weight_dtype: str, device: str, with_kernels: bool) -> None:
    plain: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), shape)
        for speculate in (None, "mtp"):
            runner = open_runner(Path(folder), speculate, weight_dtype, device)
            for streams in STREAMS:
                for drafts in DRAFTS if speculate else (0,):
                    ms = step_ms(runner, streams, drafts, with_kernels and streams == 1 and drafts < 2)
                    ratio = ms / plain.setdefault(streams, ms)
                    print(
                        f"{shape}, {streams:2} streams, {drafts} draft tokens: {ms:6.2f} ms, {ratio:.2f} plain steps"
                    )
            del runner
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=[name for name in SHAPES if name.startswith("qwen3.5")])
    parser.add_argument("--weight-dtype", default="auto")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--profile", action="store_true", help="list the kernels of one request's step")
    arguments = parser.parse_args()
    for each in arguments.shapes:
        report(each, arguments.weight_dtype, arguments.device, arguments.profile)
