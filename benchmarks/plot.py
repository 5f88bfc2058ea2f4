"""Draws throughput against latency."""

from collections.abc import Mapping
from pathlib import Path

Curve = Mapping[int, tuple[float, float]]  # by concurrency: TPOT in ms, and total output tokens a second


def draw(curves: Mapping[str, Curve], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    axes = (figure := Figure(figsize=(6.4, 3.8), layout="constrained")).subplots()
    for (name, curve), marker in zip(curves.items(), "osD^vP", strict=False):
        axes.plot(*zip(*curve.values(), strict=True), marker=marker, label=name)
        for requests, point in curve.items():
            axes.annotate(str(requests), point, xytext=(5, -9), textcoords="offset points", fontsize=7)
    axes.set(title=title, xlabel="TPOT, ms", ylabel="output tokens/s", xlim=0, ylim=0)
    axes.grid(alpha=0.3)
    axes.legend(title="labels: concurrent requests", title_fontsize=8)
    figure.savefig(path, dpi=110)
