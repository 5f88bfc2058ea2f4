"""Measure the whole mesh at a client, beside the floors of the same card in the same run."""

import argparse
import json
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import uvloop

from .drain import drain_one
from .features import ADAPTERS, compare, release, used_mib
from .interference import disturb
from .plot import draw
from .served import Served
from .shapes import DENSE_SHAPES, write_model
from .speculation import step_cost
from .table import table
from .workloads import Figures, Sizes, curve, first_tokens, gpu_idle, standard

Serve = Callable[..., Served]
SPLIT, UNIFIED = ("--prefill", 1, "--decode", 1), ("--unified", 1)


def split(serve: Serve, sizes: Sizes) -> Figures:
    with serve(*SPLIT) as mesh:
        return standard(mesh, sizes, sizes.split_requests)


def unified(serve: Serve, sizes: Sizes) -> Figures:
    with serve(*UNIFIED) as mesh:
        return standard(mesh, sizes, sizes.unified_requests) | {"gpu_idle": uvloop.run(gpu_idle(mesh, sizes))}


def fp8(serve: Serve, sizes: Sizes) -> Figures:
    narrow = partial(serve, "--weight-dtype", "fp8", "--kv-dtype", "fp8")
    return {"split": split(narrow, sizes), "unified": unified(narrow, sizes)}


def disturbed(serve: Serve, sizes: Sizes) -> Figures:
    figures, prompt = {}, sizes.disturbing_prompt
    for name, layout in {"split": SPLIT, "unified": (*UNIFIED, "--chunk-tokens", prompt // 4)}.items():
        with serve(*layout) as mesh:
            figures[name] = uvloop.run(disturb(mesh, sizes.disturbed_streams, prompt, prompts=6, interval=2))
    return figures


def curves(serve: Serve, sizes: Sizes) -> Figures:
    with serve(*SPLIT) as mesh:
        figures = {"split": curve(mesh, sizes, sizes.split_requests)}
    with serve(*UNIFIED) as mesh:
        return figures | {"unified": curve(mesh, sizes, sizes.unified_requests)}


def unchecked(serve: Serve, sizes: Sizes) -> Figures:
    with serve(*SPLIT, "--no-checksums") as mesh:
        first, second = first_tokens(mesh, sizes, sizes.long_prompt)
        return {"first_token_ms": first, "second_token_ms": second}


def features(serve: Serve, sizes: Sizes) -> Figures:
    unused = used_mib()
    with serve(*UNIFIED, "--max-adapters", ADAPTERS, "--load-roots", tempfile.gettempdir()) as mesh:
        figures = uvloop.run(
            compare(mesh, sizes.unified_requests, sizes.prompt, sizes.output, sizes.vocabulary)
        )
        return figures | release(mesh, unused) | {"start_s": mesh.start_seconds}


def speculation(serve: Serve, sizes: Sizes) -> Figures:
    return step_cost(serve, sizes.short_prompt, sizes.output)


def drain(serve: Serve, sizes: Sizes) -> Figures:
    with serve("--prefill", 0, "--decode", 2, "--peer-timeout", 2) as mesh:
        return uvloop.run(drain_one(mesh, sizes))


USUAL = split, unified, disturbed, fp8
PARTS = {part.__name__: part for part in (*USUAL, curves, unchecked, drain, features, speculation)}


def apart(module: str, shape: str) -> Figures:
    """In a process of its own, which gives the card back."""
    return json.loads(
        subprocess.check_output([sys.executable, "-m", f"benchmarks.{module}", "--shape", shape])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `kvbaton serve`.")
    parser.add_argument("--shape", choices=DENSE_SHAPES, default="qwen3-8b")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[part.__name__ for part in USUAL])
    parser.add_argument("--transformers", action="store_true", help="measure it too, which takes minutes")
    parser.add_argument("--plot", type=Path, help="add the part `curves`, and draw it to this file")
    parser.add_argument("--logs", type=Path, help="folder for the log of each mesh")
    args, flags = parser.parse_known_args()
    if args.plot and not find_spec("matplotlib"):
        parser.error("--plot needs matplotlib: pip install '.[bench]'")
    if args.logs:
        args.logs.mkdir(parents=True, exist_ok=True)
    results, failed, meshes = {"floors": apart("floors", args.shape)}, [], count(1)
    print("floors", json.dumps(results["floors"]), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), args.shape)

        def serve(*layout: object) -> Served:
            log_path = args.logs and args.logs / f"{next(meshes)}.log"
            return Served(
                folder, "--random-weights", "--dtype", "bfloat16", *layout, *flags, log_path=log_path
            )

        parts = {
            name: partial(PARTS[name], serve, Sizes()) for name in args.parts + ["curves"] * bool(args.plot)
        }
        if args.transformers:
            parts["transformers"] = partial(apart, "baseline", args.shape)
        for name, measure in parts.items():
            try:
                results[name] = measure()
                print(name, json.dumps(results[name]), flush=True)
            except Exception:  # the other parts are still worth their minutes
                traceback.print_exc()
                failed.append(name)
    print(table(results))
    if args.plot and "curves" in results:
        draw(results["curves"], f"{args.shape} on {results['floors']['gpu']}", args.plot)
    if failed:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
