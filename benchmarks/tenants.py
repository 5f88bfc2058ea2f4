"""Measure one tenant's time to first token alone, and while another floods the server."""

import argparse
import multiprocessing
import resource
import secrets
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import uvloop

from kvbaton.loadgen import Lognormal, Workload
from kvbaton.loadgen.report import Run, percentile
from kvbaton.loadgen.run import send
from testing.served import free_port, metrics

from .shapes import SHAPES
from .versus import servers
from .versus.rows import FULL, SMALL, Figures, complete, describe
from .versus.table import MAIN_SHAPE

_API_SERVER = 3  # its metrics port comes after those of the KV store, the scheduler and the worker


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags are passed to `kvbaton serve`.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--shape", choices=SHAPES, default=MAIN_SHAPE, help="`tiny` scales the loads down for a CPU")
    add("--capacity", type=float, help="requests a second that the server completes; by default, measured")
    add("--flood", type=float, default=10, help="the flood's rate, in capacities")
    add("--quiet", type=float, default=0.15, help="the quiet tenant's rate, in capacities")
    add("--requests", type=int, default=200, help="of the quiet tenant, in each run")
    add(
        "--head-start", type=float, default=0, help="seconds for which the flood runs before the quiet tenant"
    )
    add("--one-key", action="store_true", help="add a run in which both use the same key")
    add("--log", type=Path, help="file for the server's log")
    return parser.parse_known_args()


def _send(workload: Workload) -> Run:
    return uvloop.run(send(workload))


@contextmanager
def flooding(workload: Workload) -> Iterator[None]:
    """In a process of its own, so that it delays no measurement at the client."""
    process = multiprocessing.get_context("fork").Process(target=_send, args=(workload,))
    process.start()
    try:
        yield
        if not process.is_alive():
            raise RuntimeError("the flood ended before the measurement did")
    finally:
        process.kill()
        process.join()


def latencies(run: Run, median_prompt: int) -> Figures:
    figures: Figures = {"completed": len(run.answers), "failed": run.errors.total()}
    short = [each for each in run.answers if each.request.input_tokens <= median_prompt]
    for name, answers in (("ttft", run.answers), ("short_ttft", short)):
        for percent in (50, 99) if answers else ():
            figures[f"{name}_p{percent}_ms"] = 1000 * percentile((each.ttft for each in answers), percent)
    if tpots := [each.tpot for each in run.answers if each.tpot]:
        figures["tpot_p50_ms"] = 1000 * percentile(tpots, 50)
    return figures


def main() -> None:
    args, flags = parse()
    sizes, keys = (
        SMALL if args.shape == "tiny" else FULL,
        {name: secrets.token_hex() for name in ("quiet", "flood")},
    )
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.NamedTemporaryFile("w") as file:
        print(
            "tenants:",
            *(f"  {name}: {{keys: [{key}]}}" for name, key in keys.items()),
            sep="\n",
            file=file,
            flush=True,
        )
        flags += ["--api-keys", file.name, "--metrics-port", str(port := free_port())]
        with servers.kvbaton(args.shape, flags=flags, log=args.log) as server:
            mixed = Workload(
                url=server.url,
                api_key=keys["flood"],
                input_tokens=Lognormal(sizes.mixed_prompt, 1.0),
                output_tokens=Lognormal(sizes.mixed_output, 0.6),
                vocab_size=sizes.vocabulary,
                seed=sizes.seed,
                timeout=120,
            )
            measure(args, mixed, keys["quiet"], f"127.0.0.1:{port + _API_SERVER}", sizes.mixed_prompt)


def measure(
    args: argparse.Namespace, mixed: Workload, quiet_key: str, address: str, median_prompt: int
) -> None:
    """The quiet tenant's runs have the same lengths and arrivals, and new prompts."""
    full = complete(replace(mixed, requests=64 if args.capacity else 768, concurrency=320, salt="capacity"))
    capacity = args.capacity or len(full.answers) / full.seconds
    print(f"capacity: {capacity:.1f} requests a second", flush=True)
    quiet = replace(mixed, api_key=quiet_key, requests=args.requests, rate=args.quiet * capacity, seed=1)
    undisturbed = complete(replace(quiet, salt="alone"))
    alone, usual = (
        latencies(undisturbed, median_prompt),
        {each.request.at: each.ttft for each in undisturbed.answers},
    )
    print(f"alone: {describe(alone)}", flush=True)
    runs = {"beside the flood": quiet}
    if args.one_key:
        runs["with the flood's key"] = replace(quiet, api_key=mixed.api_key, timeout=20)
    for name, workload in runs.items():
        rate, seconds = args.flood * capacity, args.head_start + args.requests / (args.quiet * capacity)
        flood = replace(mixed, rate=rate, requests=round(rate * (2 * seconds + 60)), salt=name, timeout=600)
        before, began = metrics(address), time.monotonic()
        with flooding(flood):
            time.sleep(args.head_start)
            figures = latencies(run := _send(replace(workload, salt=name)), median_prompt)
            after, seconds = metrics(address), time.monotonic() - began
        for label, metric in (
            ("served", "kvbaton_request_seconds_count"),
            ("refused", "kvbaton_refusals_total"),
        ):
            figures[f"all_{label}_per_second"] = (after.get(metric, 0) - before.get(metric, 0)) / seconds
        if run.answers:
            delay, at = max((each.ttft - usual[each.request.at], each.request.at) for each in run.answers)
            figures["worst_delay_ms"], figures["worst_at_second"] = 1000 * delay, at
            figures["p99_over_alone"] = figures["ttft_p99_ms"] / alone["ttft_p99_ms"]
        print(f"{name}: {describe(figures)}", flush=True)


if __name__ == "__main__":
    # The server has a session of its own, so a signal to this process must unwind it to stop that.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    main()
