"""Draws latency against rate. It needs matplotlib."""

from pathlib import Path

from .goodput import PERCENT, Goodput, Trial
from .text import verdict


def draw(goodput: Goodput[Trial], path: Path) -> None:
    from matplotlib.figure import Figure

    trials, figure = goodput.trials, Figure(figsize=(10, 3.4), layout="constrained")
    panels = (
        ("TTFT p90, ms", [each.ttft_p90_ms for each in trials], goodput.targets.ttft_ms),
        ("TPOT p90, ms", [each.tpot_p90_ms for each in trials], goodput.targets.tpot_ms),
        ("requests that met the targets, %", [100 * each.attainment for each in trials], PERCENT),
    )
    for axes, (label, values, target) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        axes.plot([each.rate for each in trials], values, marker="o")
        if target:
            axes.axhline(target, color="tab:red", linestyle="--", label="target")
        if goodput.bracketed:
            axes.axvline(goodput.requests_per_second, color="tab:green", linestyle=":", label="goodput")
        axes.set(xlabel="requests/s", ylabel=label, xlim=0, ylim=0)
        axes.grid(alpha=0.3)
    figure.axes[-1].legend()
    figure.suptitle(f"{trials[0].report.model}, {verdict(goodput)}")
    figure.savefig(path, dpi=110)
