"""Measure a small real model on a CPU: `kvbaton serve` beside llama.cpp and `transformers`, and an idle mesh.

On x86, kvbaton reads float16 copies of its float32 matrices, so llama.cpp gets F16 weights.
Build llama.cpp for this CPU: conda-forge's x86 build has no AVX or F16C, and is much slower.

python -m benchmarks.cpu    # other flags are passed to `kvbaton serve`
"""

import argparse
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.client import request
from kvbaton.config.settings import ModelSettings
from testing.served import Served

from . import llama_cpp
from .plot import draw

PROMPT, OUTPUT, BATCHES, IDLE_SECONDS = 32, 128, (1, 4, 16), 20
Generate = Callable[[list[list[int]]], object]


def rates(servers: dict[str, Generate], repeats: int) -> dict[str, dict[int, float]]:
    """Output tokens a second over the whole time, by concurrency. The servers alternate, to even out host drift."""
    rng = random.Random(0)

    def rate(generate: Generate, count: int) -> float:
        prompts, began = [rng.choices(range(100, 30000), k=PROMPT) for _ in range(count)], time.perf_counter()
        generate(prompts)
        return count * OUTPUT / (time.perf_counter() - began)

    found = defaultdict(list)
    for generate in servers.values():
        rate(generate, 1)
    for count, _, name in product(BATCHES, range(repeats), servers):
        found[name, count].append(rate(servers[name], count))
    return {
        name: {count: round(statistics.median(found[name, count]), 1) for count in BATCHES}
        for name in servers
    }


def ours(mesh: Served, prompts: list[list[int]]) -> object:
    return mesh.client.generate_batch(
        request(each, max_tokens=OUTPUT, temperature=0, ignore_eos=True) for each in prompts
    )


def theirs(model: Any, prompts: list[list[int]]) -> object:
    tokens, lengths = torch.tensor(prompts), {"min_new_tokens": OUTPUT, "max_new_tokens": OUTPUT}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths)


def idle(mesh: Served) -> dict[str, dict[str, float]]:
    processes = {name: psutil.Process(pid) for name, pid in mesh.pids().items()}
    for process in processes.values():
        process.cpu_percent()
    time.sleep(IDLE_SECONDS)
    return {
        "percent_of_a_core": {name: process.cpu_percent() for name, process in processes.items()},
        "resident_mb": {name: round(process.memory_info().rss / 1e6) for name, process in processes.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--llama-server", help="llama.cpp's program, to measure it too")
    parser.add_argument("--plot", type=Path, help="draw the rates to this file")
    args, flags = parser.parse_known_args()
    with ExitStack() as stack:
        meshes = {
            f"kvbaton, {name}": stack.enter_context(
                Served(args.model, "--device", "cpu", "--dtype", "float32", *layout, *flags)
            )
            for name, layout in {"split": (), "unified": ("--unified", 1)}.items()
        }
        servers: dict[str, Generate] = {name: partial(ours, mesh) for name, mesh in meshes.items()}
        if args.llama_server:
            checkpoint = open_checkpoint(ModelSettings(model=args.model), weights=True)
            servers["llama.cpp, F16"] = stack.enter_context(
                llama_cpp.serving(
                    args.llama_server, checkpoint, max(BATCHES), OUTPUT, torch.get_num_threads()
                )
            )
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        found = rates(servers | {"transformers, float32": partial(theirs, model)}, args.repeats)
        for name, figures in found.items():
            print(name, json.dumps(figures), flush=True)
        for name, mesh in meshes.items():
            print(name, "idle", json.dumps(idle(mesh)), flush=True)
    if args.plot:
        curves = {
            name: {count: (1000 * count / rate, rate) for count, rate in figures.items()}
            for name, figures in found.items()
        }
        draw(curves, f"{args.model}, {torch.get_num_threads()} cores", args.plot)


if __name__ == "__main__":
    main()
