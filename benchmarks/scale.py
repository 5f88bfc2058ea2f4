"""Measure how time and memory grow at ten times the usual size. The model is tiny, so the mesh is what counts.

python -m benchmarks.scale    # other flags are passed to `kvbaton serve`
"""

import argparse
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvloop

from kvbaton.loadgen import Workload, run_load
from testing.served import Served

from .shapes import SHAPES, write_model

Run = tuple[str, dict[str, Any]]


def prompts() -> Iterator[Run]:
    for length in (4_000, 40_000):
        for again in ("", " again"):
            yield f"a prompt of {length}{again}", {"requests": 1, "input_tokens": length, "seed": length}


def streams() -> Iterator[Run]:
    for count in (256, 2_560):
        yield f"{count} streams", {"requests": count, "concurrency": count, "output_tokens": 64}


def in_a_row() -> Iterator[Run]:
    for name, count in {"first": 1_000, "next": 8_000, "last": 1_000}.items():
        yield f"the {name} {count} in a row", {"requests": count, "concurrency": 1}


# Pools no larger than needed: one that fills would look like a leak.
PARTS = {
    "prompts": (prompts, ("--kv-tokens", 45_000)),
    "streams": (streams, ("--kv-tokens", 260_000, "--max-running", 2_560)),
    "row": (in_a_row, ("--kv-tokens", 4_096)),
}


def peak_mb(mesh: Served) -> dict[str, int]:
    statuses = {name: Path(f"/proc/{pid}/status").read_text() for name, pid in mesh.pids().items()}
    return {
        name: int(re.findall(r"VmHWM:\s*(\d+)", text)[0]) * 1024 // 10**6 for name, text in statuses.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args, flags = parser.parse_known_args()
    usual = {"input_tokens": 32, "output_tokens": 2, "vocab_size": SHAPES["tiny"]["vocab_size"]}
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), "tiny")
        for runs, sizes in map(PARTS.__getitem__, args.parts):
            with Served(folder, "--random-weights", *sizes, *flags) as mesh:
                print("at the start", json.dumps(peak_mb(mesh)), flush=True)
                for name, workload in runs():
                    report = uvloop.run(run_load(Workload(url=mesh.url, **usual | workload)))
                    if report.failed:
                        raise RuntimeError(f"{name}: {report.errors}\n{mesh.log[-3000:]}")
                    print(f"{name}: {report.seconds:.3f} s", json.dumps(peak_mb(mesh)), flush=True)


if __name__ == "__main__":
    main()
