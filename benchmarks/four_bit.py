"""Times a runner's steps with 4-bit weights beside the same steps in bfloat16, or every tile of the 4-bit matmul.

python -m benchmarks.four_bit --shape qwen3-8b --formats int4 mxfp4 nvfp4
python -m benchmarks.four_bit --tiles
"""

import argparse
import gc
import json
import random
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.kernels.hopper import w4a16
from kvbaton.worker.kernels.launch import multiprocessors
from kvbaton.worker.kernels.operands import PLAIN, BatchShape
from kvbaton.worker.kernels.w4a16_ref import Coding, PackedMatrix
from kvbaton.worker.startup.builder import DecoderRunner

from .engine import GREEDY, fill_pool, repeatable_step, time_steps
from .shapes import SHAPES, write_config

CONTEXT, ROWS, PROMPTS = 256, (1, 4, 16, 64, 256), (512, 4096)
MATRICES = (6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288), (5120, 2048), (2048, 4096), (28672, 4096)


def _fp4(group_size: int) -> dict[str, Any]:
    weights = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": group_size}
    config = {
        "quant_method": "compressed-tensors",
        "config_groups": {"": {"weights": weights}},
        "ignore": ["lm_head"],
    }
    return {"config_override": json.dumps({"quantization_config": config})}


FORMATS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "int4": {"weight_dtype": "int4"},
    "mxfp4": _fp4(32),
    "nvfp4": _fp4(16),
}


def open_runner(folder: Path, weights: str) -> DecoderRunner:
    tokens = max(ROWS) * (CONTEXT + 32)
    settings = WorkerSettings(
        model=str(folder),
        kvstore="unused:1",
        random_weights=True,
        device="cuda",
        kv_tokens=tokens,
        **FORMATS[weights],
    )
    graphs = [*(BatchShape(rows, rows, rows, 0) for rows in ROWS), BatchShape(PROMPTS[0], 8, 0, 8)]
    runner = DecoderRunner(settings, open_checkpoint(settings, weights=False), graphs)
    fill_pool(runner)
    return runner


def time_all_steps(runner: DecoderRunner) -> dict[str, float]:
    """Milliseconds, each the median of three runs."""
    times = {}
    for rows in ROWS:
        step = repeatable_step(runner, rows, CONTEXT, 1, GREEDY)
        # Different tokens choose many experts.
        step.tokens[:] = random.choices(range(runner.config.vocabulary), k=rows)
        times[f"decode {rows}"] = median(time_steps(runner, step, 20, 2)[0] for _ in range(3))
    for tokens in PROMPTS:
        step = repeatable_step(runner, 1, 0, tokens, GREEDY)
        times[f"prefill {tokens}"] = median(time_steps(runner, step, 2, 1)[0] for _ in range(3))
    return times


def report_steps(shape: str, formats: list[str]) -> None:
    times = {}
    with tempfile.TemporaryDirectory() as scratch:
        write_config(Path(scratch), shape)
        for weights in ["bfloat16", *formats]:
            times[weights] = time_all_steps(open_runner(Path(scratch), weights))
            gc.collect()
            torch.cuda.empty_cache()
    print(f"{shape} on {torch.cuda.get_device_name()}: ms a step, and how many times as fast as bfloat16")
    print(" " * 14 + "".join(f"{weights:>16}" for weights in times))
    for case, base in times["bfloat16"].items():
        print(f"{case:14}" + "".join(f"{own[case]:10.2f}{base / own[case]:6.2f}" for own in times.values()))


def microseconds(work: Callable[[], None]) -> float:
    """In a CUDA graph."""
    graph, (start, end) = torch.cuda.CUDAGraph(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(torch.cuda.Stream()):
        work()
        graph.capture_begin()
        work()
        graph.capture_end()
        graph.replay()
        start.record()
        graph.replay()
        end.record()
    end.synchronize()
    return 1000 * start.elapsed_time(end)


def time_tiles(tokens: int, copies: list[PackedMatrix]) -> dict[tuple[w4a16.Tile, int], float]:
    """Microseconds, by tile and splits. The copies of the weight take turns, so none is in the L2 cache."""
    rows, inputs = len(copies[0].codes), 2 * copies[0].codes.shape[1]
    x, times = torch.randn(tokens, inputs, dtype=torch.bfloat16, device="cuda"), {}
    out = x.new_empty(tokens, rows)

    def work() -> None:
        for matrix in copies:
            w4a16.matmul(x, matrix, out, PLAIN)

    for tile, splits in product(w4a16.TILES, range(1, 5 if tokens < 1024 else 2)):
        if min(tokens, 512) <= 4 * tile.tokens < 8 * tokens:
            with patch.object(w4a16, "choose_tile", return_value=(tile, splits)):
                times[tile, splits] = microseconds(work) / len(copies)
    return times


def report_tiles() -> None:
    for rows, inputs in MATRICES:
        codes = torch.randint(
            256, ((1 << 28) // (rows * inputs) + 2, rows, inputs // 2), dtype=torch.uint8, device="cuda"
        )
        scales = torch.rand(len(codes), rows, inputs // 64, dtype=torch.bfloat16, device="cuda")
        copies = [PackedMatrix(Coding("int4", 128, True), *each) for each in zip(codes, scales, strict=True)]
        for tokens in (16, 32, 64, 128, 192, 256, 512, 1024):
            times = time_tiles(tokens, copies)
            chosen = w4a16.choose_tile(tokens, rows, inputs, multiprocessors(codes.device))
            best = min(times, key=times.__getitem__)
            print(
                f"{tokens:5} x [{rows:5}, {inputs:5}]: chosen {times.get(chosen, torch.nan):6.1f} us, "
                f"best {times[best]:6.1f} us with {best[0]} in {best[1]} splits"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS)[1:], default=["int4"])
    parser.add_argument("--tiles", action="store_true", help="compare each chosen tile with the best instead")
    arguments = parser.parse_args()
    if arguments.tiles:
        report_tiles()
    else:
        report_steps(arguments.shape, arguments.formats)
