"""Draws each layout's goodput for each GPU, and the trials that it comes from. It needs matplotlib."""

from pathlib import Path

from kvbaton.loadgen.goodput import PERCENT

from .answer import Answer
from .text import describe, per_gpu, rough


def draw(answer: Answer, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    bars, curves = figure.subplots(1, 2)
    for index, each in enumerate(answer.options):
        tp, trials, color = each.sized.spec.tp, each.found.trials, f"C{index}"
        costs = "derived" if each.sized.derived_from else "measured"
        bar = bars.barh(f"{describe(each.layout)}\ntp {tp}, {costs} costs", per_gpu(each), color=color)
        bars.bar_label(bar, labels=[f" {rough(per_gpu(each))}" + " (best)" * (each is answer.best)])
        rates = [trial.rate / (each.cell.workers * tp) for trial in trials]
        curves.plot(rates, [100 * trial.attainment for trial in trials], marker="o", color=color)
    bars.invert_yaxis()
    bars.margins(x=0.35)
    bars.set(xlabel="simulated goodput, requests/s for each GPU")
    curves.axhline(PERCENT, color="black", linestyle="--", linewidth=1)
    curves.set(xlabel="requests/s for each GPU", ylabel="requests that met the targets, %")
    curves.grid(alpha=0.3)
    figure.suptitle(f"{answer.settings.model} on {answer.card.name}", parse_math=False)
    figure.savefig(path, dpi=110)
