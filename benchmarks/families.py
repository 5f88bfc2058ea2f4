"""Times a decode step of each model shape, with random weights, beside the time to read what it touches.

python -m benchmarks.families qwen3-30b-a3b qwen3.5-9b gemma-3-12b
python -m benchmarks.families attention kernels
"""

import argparse
import gc
import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.kernels.experts_ref import Routes
from kvbaton.worker.kernels.operands import BatchShape
from kvbaton.worker.kvcache.allocator import pages_for
from kvbaton.worker.layers.linear import ExpertLinear
from kvbaton.worker.model_loader.sharded_loader import LoadOptions
from kvbaton.worker.models.build import dry_run
from kvbaton.worker.protocol.scheduler_output import LogprobsParams, ScheduledLogprobs, SchedulerOutput
from kvbaton.worker.startup.builder import DecoderRunner

from . import family_kernels
from .engine import GREEDY, print_kernels, repeatable_step, row_pages, time_steps
from .floors import read_bytes_per_ms
from .planning import prefill
from .shapes import SHAPES, write_config

_LONG_REQUEST = 32768


def open_runner(folder: Path, rows: int, context: int, device: str = "cuda") -> tuple[DecoderRunner, int]:
    """A runner with one graph and just enough pages, and the bytes of weights that a step could touch."""
    settings = WorkerSettings(
        model=str(folder), kvstore="unused:1", random_weights=True, device=device, dtype="bfloat16"
    )
    checkpoint = open_checkpoint(settings, weights=False)
    options = LoadOptions(settings.page_size)
    loader = dry_run(checkpoint, torch.bfloat16, options, checkpoint.quant_configs).ctx.loader
    kv_spec, params = loader.kv_layout.kv_spec, loader.params
    blocks = pages_for(rows * row_pages(kv_spec, context - 1, 1), kv_spec.full + kv_spec.window_groups)
    settings = replace(settings, kv_tokens=blocks * settings.page_size, max_running=rows, swap_gib=0)
    runner = DecoderRunner(settings, checkpoint, [BatchShape(rows, rows, rows, 0)])
    for pages in runner.pool.tensor.split(256):
        pages.normal_()  # zeros draw less power, and would run faster than real data
    embedding = next(each for name, each in params.named.items() if name.endswith("embed_tokens.weight"))
    return runner, params.nbytes - (0 if params.tied else embedding.nbytes)


def idle_expert_bytes(runner: DecoderRunner, step: SchedulerOutput) -> int:
    """Of the experts that no token of this step chooses."""
    idle, project = [], ExpertLinear.__call__

    def counting(linear: ExpertLinear, x: Tensor, routes: Routes, *rest: Any) -> Tensor:
        matrix = getattr(linear.weights, "matrix", linear.weights)
        held = sum(each[0].nbytes for each in matrix if isinstance(each, Tensor))
        idle.append(int((routes.counts == 0).sum()) * held)
        return project(linear, x, routes, *rest)

    with patch.object(ExpertLinear, "__call__", counting):  # a step with prompt logprobs uses no graph
        runner.launch(replace(step, logprobs=[ScheduledLogprobs(0, 0, [0], False, LogprobsParams())])).wait()
    return sum(idle)


def read_by_step(runner: DecoderRunner, step: SchedulerOutput, weights: int) -> dict[str, int]:
    """In bytes. Mamba state is written as well, which is not counted."""
    kv_layout, lengths = runner.kv_layout, [row.start + 1 for row in step.rows]
    seen = sum(kv.unit_bytes * min(length, kv.window or length) for kv in kv_layout.kvs for length in lengths)
    return {
        "weights": weights - idle_expert_bytes(runner, step),
        "KV": seen // kv_layout.page_size,
        "state": len(lengths) * sum(state.rows * state.unit_bytes for state in kv_layout.states),
    }


def decode_step(runner: DecoderRunner, rows: int, context: int) -> SchedulerOutput:
    """With fixed tokens, so that the same experts are touched every time."""
    tokens = random.Random(0).choices(range(runner.config.vocabulary), k=rows)
    return replace(repeatable_step(runner, rows, context - 1, 1, GREEDY), tokens=tokens)


def report(shape: str, rows: int, context: int, speed: float, with_kernels: bool) -> None:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), shape)
        runner, weights = open_runner(Path(folder), rows, context)
    step = decode_step(runner, rows, context)
    time_steps(runner, step, 5, 2)
    total, _ = time_steps(runner, step, 40, 2)
    read = read_by_step(runner, step, weights)
    floor = sum(read.values()) / speed
    print(
        f"{shape}, {rows} requests at {context}: {total:.2f} ms a step, floor {floor:.2f} ms, {floor / total:.1%}"
    )
    print("    reads " + ", ".join(f"{size / 1e9:.2f} GB of {name}" for name, size in read.items() if size))
    if runner.kv_spec.window_groups:
        held = runner.kv_spec.pages(_LONG_REQUEST) * runner.pool.page_bytes
        full = pages_for(_LONG_REQUEST, runner.pool.page_size) * sum(
            kv.unit_bytes for kv in runner.kv_layout.kvs
        )
        print(f"    {_LONG_REQUEST} tokens hold {held / 1e9:.2f} GB, {held / full:.1%} of full attention's")
        peak = prefill(runner.kv_spec, 10**6, [_LONG_REQUEST]).most_held * runner.pool.page_bytes
        print(f"    and at most {peak / full:.1%} while they are computed")
    logits = runner.logits(step)
    assert logits is not None
    print(f"    logits are finite: {bool(logits.isfinite().all())}")
    if with_kernels:
        print_kernels(runner, step)
    print(f"    took {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    kernels = {"attention": family_kernels.ATTENTION, "kernels": family_kernels.OTHERS}
    parser.add_argument("shapes", nargs="+", choices=[*SHAPES, *kernels])
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--context", type=int, default=1152, help="tokens of each request")
    parser.add_argument("--profile", action="store_true", help="list the top kernels of the step")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this is measured on a GPU, and there is none\n")
    bytes_per_ms = read_bytes_per_ms()
    print(f"{torch.cuda.get_device_name()} reads {bytes_per_ms / 1e9:.2f} TB/s")
    for each in arguments.shapes:
        gc.collect()
        torch.cuda.empty_cache()
        if each in kernels:
            family_kernels.report(bytes_per_ms, kernels[each])
        else:
            report(each, arguments.requests, arguments.context, bytes_per_ms, arguments.profile)
