"""Load an OpenAI-compatible endpoint, and report throughput and latency."""

import argparse
import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..errors import StartupError

if TYPE_CHECKING:
    from ..loadgen import Report


def _positive(kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    add("--model", help="default: the first that the endpoint lists")
    add("--api-key", default=os.environ.get("KVBATON_API_KEY"), help="default: $KVBATON_API_KEY")
    for flag, default, text in (
        ("--requests", 64, "requests to send"),
        ("--concurrency", 16, "most requests in flight"),
        ("--input-tokens", 128, "length of each prompt; for text, in words of about one token"),
        ("--output-tokens", 128, "length of each answer"),
        ("--vocab-size", 32000, "random token ids are below this"),
    ):
        add(flag, type=_positive(int), default=default, metavar="N", help=f"{text} (default: {default})")
    add("--rate", type=_positive(float), metavar="X", help="Poisson arrivals a second (default: no limit)")
    add(
        "--prompts",
        choices=("tokens", "text", "chat"),
        default="tokens",
        help="random token ids, random words, or those words as a chat (default: %(default)s)",
    )
    add("--temperature", type=float, default=0.0, metavar="X", help="default: %(default)s")
    add(
        "--no-extensions",
        dest="extensions",
        action="store_false",
        help="for endpoints that refuse ignore_eos and continuous_usage_stats; answers may then end early",
    )
    add("--seed", type=int, metavar="N", help="repeat a run's prompts and arrivals (default: new ones)")
    add("--timeout", type=_positive(float), default=600.0, metavar="SECONDS", help="for one request")
    add("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> int:
    import uvloop
    from rich.console import Console
    from rich.progress import Progress

    from ..loadgen import Workload, run_load

    workload = Workload(
        **{
            field.name: getattr(args, field.name)
            for field in dataclasses.fields(Workload)
            if field.name in args
        }
    )
    hidden = not sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2, disable=hidden) as bar:
        task = bar.add_task("requests", total=workload.requests)
        report = uvloop.run(run_load(workload, lambda: bar.advance(task)))
    if args.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    elif report.completed:
        print(_table(report))
    if report.failed:
        commonest = next(iter(report.errors))
        raise StartupError(f"{report.failed} of {workload.requests} requests failed, most with: {commonest}")
    return 0


def _table(report: "Report") -> str:
    lines = [
        f"{report.model}: {report.completed} completed and {report.failed} failed in {report.seconds:.2f} s",
        f"{report.input_tokens} tokens in ({report.cached_tokens} cached), {report.output_tokens} out",
        f"{report.output_tokens_per_second:.1f} output tokens/s, {report.requests_per_second:.2f} requests/s",
        "",
        f"{'ms':<14}{'mean':>10}{'p50':>10}{'p99':>10}{'max':>10}",
    ]
    for label, spread in (
        ("first token", report.first_token_ms),
        ("second token", report.second_token_ms),
        ("inter-token", report.inter_token_ms),
        ("inter-chunk", report.inter_chunk_ms),
    ):
        if spread:
            lines.append(f"{label:<14}" + "".join(f"{value:>10.2f}" for value in dataclasses.astuple(spread)))
    return "\n".join(lines)
