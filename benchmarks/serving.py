"""Measure the whole mesh at a client, beside the roofline bounds ("floors") of the same GPU in the same run."""

import argparse
import json
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import uvloop

from testing.served import Served

from .drain import drain_one
from .features import ADAPTERS, compare, release, used_mib
from .interference import disturb
from .plot import draw
from .shapes import DENSE_SHAPES, write_model, write_weights
from .speculation import step_cost
from .table import table
from .workloads import Figures, Sizes, first_tokens, gpu_idle, standard

Serve = Callable[..., Served]
DISAGGREGATED, COLOCATED = ("--prefill", 1, "--decode", 1), ("--unified", 1)


def in_subprocess(module: str, *arguments: object) -> Figures:
    """Run a benchmark in a process of its own, so that its GPU memory is freed afterwards."""
    return json.loads(subprocess.check_output([sys.executable, "-m", module, *map(str, arguments)]))


def _beside_long_prompts(mesh: Served, sizes: Sizes, output: int = 1) -> Figures:
    streams, prompt = sizes.disturbed_streams, sizes.disturbing_prompt
    return uvloop.run(
        disturb(mesh, streams, prompt, prompts=5, interval=sizes.disturbing_seconds, output=output)
    )


def split(serve: Serve, sizes: Sizes) -> Figures:
    with serve(*DISAGGREGATED) as mesh:
        return standard(mesh, sizes, sizes.split_requests) | {
            "disturbed": _beside_long_prompts(mesh, sizes),
            "handed_off": _beside_long_prompts(mesh, sizes, output=2),
        }


def unified(serve: Serve, sizes: Sizes) -> Figures:
    with serve(*COLOCATED) as mesh:
        return standard(mesh, sizes, sizes.unified_requests) | {"gpu_idle": uvloop.run(gpu_idle(mesh, sizes))}


def chunked(serve: Serve, sizes: Sizes) -> Figures:
    with serve(*COLOCATED, "--no-pacing", "--chunk-tokens", sizes.disturbing_prompt // 4) as mesh:
        return {"disturbed": _beside_long_prompts(mesh, sizes)}


def fp8(serve: Serve, sizes: Sizes) -> Figures:
    figures, sizes = {}, replace(sizes, curve=False)
    for name, layout, requests in (
        ("split", DISAGGREGATED, sizes.split_requests),
        ("unified", COLOCATED, sizes.unified_requests),
    ):
        with serve(*layout, "--weight-dtype", "fp8", "--kv-dtype", "fp8") as mesh:
            figures[name] = standard(mesh, sizes, requests)
    return figures


def start(serve: Serve, _: Sizes) -> Figures:
    """Time from start to ready. Run it after another part, which has compiled the kernels."""
    with serve(*COLOCATED, stored=True) as mesh:
        return {"start_s": mesh.start_seconds}


def tokenizer(_: Serve, sizes: Sizes) -> Figures:
    """The API server over a scripted engine, because one GPU's workers cannot keep it busy. Downloads a tokenizer."""
    return in_subprocess("benchmarks.api_server", sizes.offered_tokens_per_second)


def unchecked(serve: Serve, sizes: Sizes) -> Figures:
    with serve(*DISAGGREGATED, "--no-checksums") as mesh:
        first, second = first_tokens(mesh, sizes, sizes.long_prompt)
        return {"first_token_ms": first, "second_token_ms": second}


def features(serve: Serve, sizes: Sizes) -> Figures:
    unused = used_mib()
    with serve(*COLOCATED, "--max-adapters", ADAPTERS, "--load-roots", tempfile.gettempdir()) as mesh:
        figures = uvloop.run(
            compare(mesh, sizes.unified_requests, sizes.prompt, sizes.output, sizes.vocabulary)
        )
        return figures | release(mesh, unused) | {"start_s": mesh.start_seconds}


def speculation(serve: Serve, sizes: Sizes) -> Figures:
    return step_cost(serve, sizes.short_prompt, sizes.output)


def drain(serve: Serve, sizes: Sizes) -> Figures:
    with serve("--prefill", 0, "--decode", 2, "--peer-timeout", 2) as mesh:
        return uvloop.run(drain_one(mesh, sizes))


USUAL = split, unified, chunked, fp8, start, tokenizer
PARTS = {part.__name__: part for part in (*USUAL, unchecked, drain, features, speculation)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `kvbaton serve`.")
    parser.add_argument("--shape", choices=DENSE_SHAPES, default="qwen3-8b")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[part.__name__ for part in USUAL])
    parser.add_argument("--transformers", action="store_true", help="measure it too, which takes minutes")
    parser.add_argument("--plot", type=Path, help="draw throughput against latency to this file")
    parser.add_argument("--logs", type=Path, help="folder for the log of each mesh")
    args, flags = parser.parse_known_args()
    if args.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install '.[bench]'")
    if args.plot and not {"split", "unified"} & {*args.parts}:
        parser.error("--plot needs the part split or unified")
    if args.logs:
        args.logs.mkdir(parents=True, exist_ok=True)
    results, failed, meshes = (
        {"floors": in_subprocess("benchmarks.floors", "--shape", args.shape)},
        [],
        count(1),
    )
    print("floors", json.dumps(results["floors"]), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), args.shape)

        def serve(*layout: object, stored: bool = False) -> Served:
            if stored:
                write_weights(Path(folder))
            log_path = args.logs and args.logs / f"{next(meshes)}.log"
            weights = ["--dtype", "bfloat16", *["--random-weights"] * (not stored)]
            return Served(folder, *weights, *layout, *flags, log_path=log_path)

        parts = {name: partial(PARTS[name], serve, Sizes(curve=bool(args.plot))) for name in args.parts}
        if args.transformers:
            parts["transformers"] = partial(in_subprocess, "benchmarks.baseline", "--shape", args.shape)
        for name, measure in parts.items():
            try:
                results[name] = measure()
                print(name, json.dumps(results[name]), flush=True)
            except Exception:  # the other parts are still worth their minutes
                traceback.print_exc()
                failed.append(name)
    print(table(results))
    if curves := {name: each["curve"] for name, each in results.items() if "curve" in each}:
        draw(curves, f"{args.shape} on {results['floors']['gpu']}", args.plot)
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
