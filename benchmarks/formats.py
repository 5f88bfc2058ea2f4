"""Times a runner's steps with quantized weights beside the same steps in bfloat16.

python -m benchmarks.formats --shape qwen3-8b --formats int4 mxfp4 nvfp4 fp8 fp8-blocks
"""

import argparse
import gc
import json
import random
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

import torch

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.config.settings import WorkerSettings
from kvbaton.worker.kernels.operands import BatchShape
from kvbaton.worker.startup.builder import DecoderRunner

from .engine import GREEDY, fill_pool, repeatable_step, time_steps
from .shapes import SHAPES, write_config

CONTEXT, ROWS, PROMPTS = 256, (1, 4, 16, 64, 256), (512, 4096)


def _stored(method: str, **config: Any) -> dict[str, Any]:
    return {"config_override": json.dumps({"quantization_config": {"quant_method": method, **config}})}


def _fp4(group_size: int) -> dict[str, Any]:
    weights = {"type": "float", "num_bits": 4, "strategy": "group", "group_size": group_size}
    return _stored("compressed-tensors", config_groups={"": {"weights": weights}}, ignore=["lm_head"])


FORMATS: dict[str, dict[str, Any]] = {
    "bfloat16": {},
    "int4": {"weight_dtype": "int4"},
    "mxfp4": _fp4(32),
    "nvfp4": _fp4(16),
    "fp8": {"weight_dtype": "fp8"},
    "fp8-blocks": _stored("fp8", weight_block_size=[128, 128], modules_to_not_convert=["lm_head"]),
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--formats", nargs="+", choices=list(FORMATS)[1:], default=["int4"])
    arguments = parser.parse_args()
    report_steps(arguments.shape, arguments.formats)
