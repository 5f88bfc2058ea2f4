"""Measure a small real model on a CPU in float32: `kvbaton serve` beside `transformers`' generate, and an idle mesh.

python -m benchmarks.cpu    # other flags are passed to `kvbaton serve`
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from kvbaton.checkpoint import open_checkpoint
from kvbaton.client import request
from kvbaton.settings import ModelSettings

from . import llama_cpp
from .plot import draw
from .served import Served

PROMPT, OUTPUT, BATCHES, IDLE_SECONDS = 32, 128, (1, 4, 16), 20


def rates(generate: Callable[[list[list[int]]], object], repeats: int) -> dict[int, float]:
    """Output tokens a second, over the whole time, by the number of requests at once."""
    rng = random.Random(0)

    def rate(count: int) -> float:
        prompts, began = [rng.choices(range(100, 30000), k=PROMPT) for _ in range(count)], time.perf_counter()
        generate(prompts)
        return count * OUTPUT / (time.perf_counter() - began)

    rate(1)
    return {count: round(statistics.median(rate(count) for _ in range(repeats)), 1) for count in BATCHES}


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
    curves = {}

    def measure(name: str, generate: Callable[[list[list[int]]], object]) -> None:
        found = rates(generate, args.repeats)
        curves[name] = {count: (1000 * count / rate, rate) for count, rate in found.items()}
        print(name, json.dumps(found), flush=True)

    for name, layout in {"split": (), "unified": ("--unified", 1)}.items():
        with Served(args.model, "--device", "cpu", "--dtype", "float32", *layout, *flags) as mesh:

            def ours(prompts: list[list[int]]) -> object:
                return mesh.client.generate_batch(
                    request(each, max_tokens=OUTPUT, temperature=0, ignore_eos=True) for each in prompts
                )

            measure(f"kvbaton, {name}", ours)
            print("idle", json.dumps(idle(mesh)), flush=True)

    if args.llama_server:
        checkpoint = open_checkpoint(ModelSettings(model=args.model), weights=True)
        with llama_cpp.serving(args.llama_server, checkpoint, max(BATCHES), OUTPUT) as generate:
            measure("llama.cpp", generate)

    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    def theirs(prompts: list[list[int]]) -> object:
        tokens, lengths = torch.tensor(prompts), {"min_new_tokens": OUTPUT, "max_new_tokens": OUTPUT}
        return model.generate(tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **lengths)

    measure("transformers", theirs)
    if args.plot:
        draw(curves, f"{args.model}, float32, {torch.get_num_threads()} cores", args.plot)


if __name__ == "__main__":
    main()
