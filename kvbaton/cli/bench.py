"""Load an OpenAI-compatible endpoint, and report throughput and latency."""

import argparse
import dataclasses
import json
import os
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import StartupError
from .load_flags import add_length_flags, add_target_flags, check_load_flags, positive

if TYPE_CHECKING:
    from ..loadgen import Goodput, Report, Trial, Workload
    from ..loadgen.plan import Plan
    from ..loadgen.report import Run

_SHORT_TRIAL = 5.0  # seconds, in which a queue has too little time to grow


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", default="http://127.0.0.1:8000", help="default: %(default)s")
    add("--model", help="default: the first that the endpoint lists")
    add("--api-key", default=os.environ.get("KVBATON_API_KEY"), help="default: $KVBATON_API_KEY")
    for flag, text in (
        ("--requests", "requests to send (default: 64, or the whole trace)"),
        ("--concurrency", "most requests in flight (default: 16, and no limit with a rate or a trace)"),
        ("--vocab-size", "random token ids are below this (default: 32000)"),
        ("--context-length", "fit drawn lengths and traces to this (default: the model's max_model_len)"),
    ):
        add(flag, type=positive(int), metavar="N", help=text)
    add_length_flags(add)
    add(
        "--rate",
        type=positive(float),
        metavar="X",
        help="arrivals a second: Poisson, or a trace's scaled to this (default: no limit, or the trace's own)",
    )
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
    add("--timeout", type=positive(float), default=600.0, metavar="SECONDS", help="for one request")
    add("--json", action="store_true", help="print the report as JSON")
    add = parser.add_argument_group(
        "goodput", "With a target, search from --rate for the highest rate at which 90% of requests meet it."
    ).add_argument
    add_target_flags(add)
    add("--trials", type=positive(int), metavar="N", help="most rates to try (default: 8)")
    add(
        "--trial-seconds",
        type=positive(float),
        metavar="SECONDS",
        help="of arrivals in each trial, without --requests or --trace (default: 30)",
    )
    add("--plot", type=Path, metavar="FILE", help="draw latency against rate to a .png, .svg or .pdf file")


def run(args: argparse.Namespace) -> int:
    _check(args)

    import uvloop

    from ..loadgen import Report, Workload, read_trace

    given = {each.name: getattr(args, each.name, None) for each in dataclasses.fields(Workload)}
    given["trace"] = args.trace and read_trace(args.trace)
    workload = Workload(**_without_none(given))
    if args.ttft_ms or args.tpot_ms:
        _show_goodput(args, uvloop.run(_search(args, workload)))
    else:
        _show_report(args, Report.of(uvloop.run(_send(workload))))
    return 0


def _without_none(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _check(args: argparse.Namespace) -> None:
    if (args.plot or args.trials or args.trial_seconds) and not (args.ttft_ms or args.tpot_ms):
        raise StartupError("--plot, --trials and --trial-seconds need a target: --ttft-ms or --tpot-ms")
    if args.trial_seconds and (args.requests or args.trace):
        raise StartupError(
            "with --requests or --trace every trial sends the same number: leave out --trial-seconds"
        )
    check_load_flags(args)


async def _send(workload: "Workload") -> "Run":
    from rich.console import Console
    from rich.progress import Progress

    from ..loadgen.run import send
    from ..loadgen.text import plan_line

    def on_plan(plan: "Plan") -> None:
        bar.update(task, total=len(plan.requests))
        if workload.lengths_vary:
            print(plan_line(plan), file=sys.stderr)

    hidden = not sys.stderr.isatty()
    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2, disable=hidden) as bar:
        task = bar.add_task("requests", total=None)
        return await send(workload, partial(bar.advance, task), on_plan)


async def _search(args: argparse.Namespace, workload: "Workload") -> "Goodput[Trial]":
    from ..loadgen import Targets, find_goodput

    def on_trial(trial: "Trial") -> None:
        print(f"at {trial.rate:.2f} requests/s, {trial.attainment:.1%} met the targets", file=sys.stderr)

    limits = _without_none({"trials": args.trials, "seconds": args.trial_seconds})
    targets = Targets(args.ttft_ms, args.tpot_ms)
    return await find_goodput(workload, targets, on_trial=on_trial, sender=_send, **limits)


def _show_report(args: argparse.Namespace, report: "Report") -> None:
    from ..loadgen.text import report_table

    if args.json:
        print(json.dumps(dataclasses.asdict(report), indent=2))
    elif report.completed:
        print(report_table(report))
    if report.failed:
        raise StartupError(_failures(report))


def _show_goodput(args: argparse.Namespace, goodput: "Goodput[Trial]") -> None:
    from ..loadgen.plot import draw
    from ..loadgen.text import goodput_table

    print(json.dumps(dataclasses.asdict(goodput), indent=2) if args.json else goodput_table(goodput))
    if args.plot:
        try:
            draw(goodput, args.plot)
        except OSError as error:
            raise StartupError(f"--plot cannot write to {args.plot}: {error.strerror}") from None
    last = goodput.trials[-1]
    seconds = (last.report.completed + last.report.failed) / last.rate if last.rate else 0
    if seconds < _SHORT_TRIAL:
        print(f"arrivals lasted only {seconds:.1f} s, so this overstates the goodput", file=sys.stderr)
    if not goodput.requests_per_second:
        slowest = goodput.trials[0].report
        raise StartupError(_failures(slowest) if slowest.failed else "no rate that was tried met the targets")


def _failures(report: "Report") -> str:
    commonest = next(iter(report.errors))
    failed = f"{report.failed} of {report.failed + report.completed} requests failed, most with: {commonest}"
    return f"{failed}; a lower --vocab-size may help" if "token id" in commonest.lower() else failed
