"""Lays out results for a terminal."""

from dataclasses import astuple

from .goodput import Goodput, Trial
from .plan import Plan
from .report import Report

_BAR_WIDTH = 20  # a bar of half this width is a latency that just meets its target


def plan_line(plan: Plan) -> str:
    line = f"sending {len(plan.requests)} requests"
    if seconds := plan.requests[-1].at:
        line += f" over {seconds:,.1f} s"
    if plan.clipped:
        line += f"; {plan.clipped} are cut to fit the context"
    if plan.skipped:
        line += f"; skipping {plan.skipped} that do not fit the context"
    return line


def report_table(report: Report) -> str:
    rates = (
        f"{report.output_tokens_per_second:.1f} output tokens/s, {report.requests_per_second:.2f} requests/s"
    )
    lines = [
        f"{report.model}: {report.completed} completed and {report.failed} failed in {report.seconds:.2f} s",
        f"{report.input_tokens} tokens in ({report.cached_tokens} cached), {report.output_tokens} out",
        f"{rates}, {report.rate:.2f} arrivals/s" if report.rate else rates,
        "",
        f"{'ms':<14}{'mean':>10}{'p50':>10}{'p99':>10}{'max':>10}",
    ]
    for label, spread in (
        ("first token", report.first_token_ms),
        ("second token", report.second_token_ms),
        ("inter-token", report.inter_token_ms),
        ("inter-chunk", report.inter_chunk_ms),
        ("TPOT", report.tpot_ms),
        ("client wait", report.client_wait_ms),
        ("session wait", report.session_wait_ms),
    ):
        if spread:
            lines.append(f"{label:<14}" + "".join(f" {value:>9.2f}" for value in astuple(spread)))
    return "\n".join(lines)


def goodput_table(goodput: Goodput[Trial]) -> str:
    heads = "requests/s", "met", "failed", "TTFT p90 ms", "TPOT p90 ms", "tokens/s"
    lines = ["".join(f"{head:>12}" for head in heads) + "  p90 latency; | is the target"]
    for trial in goodput.trials:
        times = ["-" if each is None else f"{each:.1f}" for each in (trial.ttft_p90_ms, trial.tpot_p90_ms)]
        tokens = f"{trial.report.output_tokens_per_second:.1f}"
        cells = f"{trial.rate:.2f}", f"{trial.attainment:.1%}", trial.report.failed, *times, tokens
        lines.append("".join(f"{cell:>12}" for cell in cells) + f"  {_bar(trial.latency_ratio)}")
    return "\n".join([*lines, "", verdict(goodput)])


def _bar(ratio: float | None) -> str:
    half = _BAR_WIDTH // 2
    bar = "#" * (_BAR_WIDTH if ratio is None else min(_BAR_WIDTH, int(ratio * half) + (ratio > 1)))
    return f"{bar[:half]:<{half}}|{bar[half:]}"


def verdict(goodput: Goodput[Trial]) -> str:
    if not goodput.requests_per_second:
        return f"goodput: below {goodput.trials[0].rate:.2f} requests/s"
    return f"goodput: {'' if goodput.bracketed else 'at least '}{goodput.requests_per_second:.2f} requests/s"
