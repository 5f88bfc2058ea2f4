"""Measure one unified kvbaton worker at a client, and then vLLM with the same requests."""

import argparse
import json
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import product
from pathlib import Path

from ..shapes import SHAPES
from . import servers
from .rows import FULL, ROWS, SMALL, Figures, Sizes, describe, warm_up
from .servers import SETUPS, Server
from .table import COMMON_ROWS, MAIN_SHAPE, Results, rows_of, table

ALL_ROWS = "start", *ROWS


def parse(words: Sequence[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags are passed to `kvbaton serve`.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--vllm", type=shlex.split, metavar="COMMAND", help="what starts vLLM, without `serve`")
    add("--vllm-flags", type=shlex.split, default=[], metavar="FLAGS", help="more flags for `vllm serve`")
    add("--shape", choices=SHAPES, default=MAIN_SHAPE, help="`tiny` scales the loads down for a CPU")
    add("--servers", nargs="+", choices=("kvbaton", "vllm"), help="default: kvbaton, and vllm with --vllm")
    add("--setups", nargs="+", choices=SETUPS, help=f"default: all for {MAIN_SHAPE}, otherwise `default`")
    add(
        "--rows",
        nargs="+",
        choices=ALL_ROWS,
        help=f"default: all for {MAIN_SHAPE}, otherwise those with targets",
    )
    add("--logs", type=Path, metavar="DIR", help="folder for the log of each server")
    add(
        "--json",
        type=Path,
        metavar="FILE",
        help="add the figures to this file, and tabulate all that it holds",
    )
    args, flags = parser.parse_known_args(words)
    args.servers = args.servers or ["kvbaton", *["vllm"] * bool(args.vllm)]
    args.setups = args.setups or (list(SETUPS) if args.shape == MAIN_SHAPE else ["default"])
    args.rows = args.rows or (ALL_ROWS if args.shape in (MAIN_SHAPE, "tiny") else ("start", *COMMON_ROWS))
    if "vllm" in args.servers and not (args.vllm and shutil.which(args.vllm[0])):
        parser.error("measuring vLLM needs --vllm with a command that is installed")
    try:
        args.results = json.loads(args.json.read_text()) if args.json and args.json.exists() else {}
        for folder in filter(None, (args.logs, args.json and args.json.parent)):
            folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use --json or --logs: {error}")
    return args, flags


def measure(
    serving: AbstractContextManager[Server],
    rows: list[str],
    sizes: Sizes,
    record: Callable[[str, Figures | Exception], None],
) -> None:
    """Record each row's figures, or why it has none."""
    left = list(rows)
    try:
        with serving as server:
            if left[0] == "start":
                record(left.pop(0), {"seconds": server.start_seconds})
            if left:
                warm_up(server.url, sizes)
            while left:
                row = left.pop(0)
                try:
                    record(row, ROWS[row](server.url, sizes))
                except Exception as error:
                    record(row, error)
    except Exception as error:
        for index, row in enumerate(left or ["stop"]):
            record(row, RuntimeError("see above") if index else error)


def main(words: Sequence[str] | None = None) -> None:
    args, flags = parse(words)
    results: Results = args.results.setdefault(args.shape, {})
    failed = []

    def record(server: str, setup: str, row: str, outcome: Figures | Exception) -> None:
        name, figures = f"{server} {setup} {row}", results.setdefault(server, {}).setdefault(setup, {})
        if isinstance(outcome, Exception):
            print(f"{name} FAILED: {type(outcome).__name__}: {outcome}", flush=True)
            failed.append(name)
            figures.pop(row, None)  # or an earlier run's figure would pass for this one's
        else:
            print(f"{name}: {describe(outcome)}", flush=True)
            figures[row] = outcome
        if args.json:
            args.json.write_text(json.dumps(args.results, indent=1))

    for setup, server in product(args.setups, args.servers):
        if rows := [row for row in ALL_ROWS if row in args.rows and row in rows_of(setup)]:
            log = args.logs and args.logs / f"{args.shape}-{server}-{setup}.log"
            serving = (
                servers.kvbaton(args.shape, setup, flags, log)
                if server == "kvbaton"
                else servers.vllm(args.vllm, args.shape, setup, args.vllm_flags, log)
            )
            measure(serving, rows, SMALL if args.shape == "tiny" else FULL, partial(record, server, setup))
    for shape, figures in args.results.items():
        print(f"\n{table(shape, figures)}", flush=True)
    if failed:
        sys.exit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    # The servers have sessions of their own, so a signal to this process must unwind it to stop them.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
