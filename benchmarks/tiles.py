"""Chooses the kernel configs of the matmuls, one table entry at a time, by the time of whole steps.

python -m benchmarks.tiles --fp8    # prints the entries for kernels/linear.py
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.forward.cuda_graphs import graph_shapes, padded_shape
from kvbaton.worker.kernels import linear
from kvbaton.worker.kernels.matmul import MatmulConfig
from kvbaton.worker.kernels.matmul_tma import TmaConfig
from kvbaton.worker.kernels.matvec import MatvecConfig
from kvbaton.worker.kernels.operands import BatchShape
from kvbaton.worker.startup.builder import DecoderRunner

from .engine import GREEDY, fill_pool, repeatable_step, time_steps
from .shapes import DENSE_SHAPES, write_model

_EPILOGUES = "added", "gated", "plain"
_GRAPHS = graph_shapes(256, 1024)


class Entry(NamedTuple):
    """One entry of a table of kernel configs, with the step that times it and the configs to try."""

    name: str
    table: dict[Any, Any]
    key: object
    step: tuple[int, int, int]  # rows, tokens already computed in each, and new tokens in each
    choices: list[Any]


def candidates(tokens: int, fp8: bool) -> list[Any]:
    """The configs to try. A tile reads as many bytes along K in FP8 as in 16 bits."""
    factor, cublas = 1 + fp8, [None] * (not fp8)
    if tokens == 1:
        configs = (MatvecConfig(*each) for each in product((2, 4, 8, 16), (512, 1024, 2048, 4096), (2, 4, 8)))
        return [*cublas, *(each for each in configs if 512 <= each.rows * each.step // each.warps <= 4096)]
    many = [(128, 256, 8, 3), (128, 256, 8, 4), (256, 128, 8, 3), (128, 128, 8, 5), (128, 128, 4, 5)]
    many += [(128, 64, 4, 6), (128, 64, 4, 8), (64, 64, 4, 8)]
    persistent = [TmaConfig(down, rows, 64 * factor, *rest) for down, rows, *rest in many]
    shapes = [
        (64, 128, 4, 4),
        (64, 128, 4, 6),
        (64, 128, 4, 9),
        (64, 256, 4, 5),
        (64, 64, 4, 5),
        (128, 64, 8, 5),
    ]
    tiles = [
        MatmulConfig(down, rows, inputs * factor, warps, stages)
        for down in sorted({min(tokens, 128), max(16, tokens // 2)})
        for rows, inputs, warps, stages in shapes
    ]
    return [*cublas, *tiles * (tokens <= 256), *persistent * (tokens >= 64)]


def entries(fp8: bool) -> Iterator[Entry]:
    for most, kind in product((1, 16, 32, 64, 128, 256, 384, 512, linear.ANY), _EPILOGUES):
        if most in (table := linear.CONFIGS[fp8, kind]):
            step = (most, 256, 1) if most <= 256 else (1, 0, min(most, 4096))
            yield Entry(f"{kind} up to {most}", table, most, step, candidates(most, fp8))


def open_runner(folder: Path, shape: str, fp8: bool, layers: int) -> DecoderRunner:
    write_model(folder, shape, layers)
    dtypes: dict[str, Any] = {"weight_dtype": "fp8", "kv_dtype": "fp8"} if fp8 else {}
    settings = WorkerSettings(
        model=str(folder),
        kvstore="unused:1",
        random_weights=True,
        device="cuda",
        kv_tokens=310_000,
        deterministic=False,
        **dtypes,
    )
    runner = DecoderRunner(settings, open_checkpoint(settings, weights=False), only=_GRAPHS[:1])
    fill_pool(runner)
    gc.freeze()  # every capture collects garbage
    return runner


def step_ms(runner: DecoderRunner, entry: Entry, choice: object, repeats: int) -> float:
    entry.table[entry.key], (rows, _, size) = choice, entry.step
    runner.steps.drop_graphs()
    try:
        if (shape := padded_shape(BatchShape.of([size] * rows), _GRAPHS)) in _GRAPHS:
            runner.steps.capture([shape], False)
        return time_steps(runner, repeatable_step(runner, *entry.step, GREEDY), repeats, 2)[0]
    except OutOfResources:
        return float("inf")


def tune(runner: DecoderRunner, fp8: bool) -> None:
    for entry in entries(fp8):
        present, repeats = entry.table[entry.key], 3 if entry.step[2] > 512 else 8
        times = {choice: step_ms(runner, entry, choice, repeats) for choice in [present, *entry.choices]}
        best = sorted(times, key=times.__getitem__)[:3]
        times |= {choice: step_ms(runner, entry, choice, 4 * repeats) for choice in {present, *best}}
        best.sort(key=times.__getitem__)
        entry.table[entry.key] = best[0]
        found = ", ".join(
            f"{choice and (type(choice).__name__, *choice)} {times[choice]:.3f}" for choice in best
        )
        print(f"{entry.name}: was {times[present]:.3f} ms; {found}", flush=True)


def compile_share(runner: DecoderRunner, fp8: bool, share: int, shares: int) -> None:
    """Fills Triton's cache, which would take minutes in one process."""
    trials = [(entry, choice) for entry in entries(fp8) for choice in entry.choices]
    for entry, choice in trials[share::shares]:
        present = entry.table[entry.key]
        step_ms(runner, entry, choice, 1)
        entry.table[entry.key] = present


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=DENSE_SHAPES, default="qwen3-8b")
    parser.add_argument("--fp8", action="store_true", help="for FP8 weights and KV")
    parser.add_argument("--layers", type=int, default=18, help="fewer than the model's save time")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="that compile first")
    parser.add_argument("--share", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "tiles are tuned on a GPU, and there is none\n")
    with tempfile.TemporaryDirectory() as folder:
        if args.share is not None:
            compile_share(open_runner(Path(folder), args.shape, args.fp8, 2), args.fp8, args.share, args.jobs)
            return
        command = [sys.executable, "-m", "benchmarks.tiles", *sys.argv[1:], "--share"]
        jobs = [subprocess.Popen([*command, str(share)]) for share in range(args.jobs)]
        runner = open_runner(Path(folder), args.shape, args.fp8, args.layers)
        if {job.wait() for job in jobs} - {0}:
            sys.exit("compiling failed")
        tune(runner, args.fp8)


if __name__ == "__main__":
    main()
