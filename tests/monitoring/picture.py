"""Draws docs/dashboard.png: the dashboard's queries, as a real Prometheus answers them for a tiny model on a CPU."""

import re
import tempfile
import time
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from testing.oracle import write_tiny_model
from tests.helm.rendering import ROOT
from tests.monitoring.watched import watched

SECONDS = 180
UNITS = {"s": EngFormatter("s"), "Bps": EngFormatter("B/s"), "percentunit": PercentFormatter(1)}


def draw(fleet, end):
    figure = Figure(figsize=(13, 16), layout="constrained")
    for panel, axes in zip(fleet.panels, figure.subplots(-(-len(fleet.panels) // 3), 3).flat, strict=False):
        for target in panel["targets"]:
            for series in fleet.get(
                "query_range", query=target["expr"], start=end - SECONDS, end=end, step=3
            )["result"]:
                label = re.sub(r"{{(\w+)}}", r"{\1}", target["legendFormat"]).format(**series["metric"])
                axes.plot(
                    *zip(*((at - end, float(value)) for at, value in series["values"]), strict=True),
                    label=label,
                )
        unit = panel["fieldConfig"]["defaults"]["unit"]
        axes.yaxis.set_major_formatter(UNITS.get(unit, "{x:g}"))
        axes.set(xlim=(-SECONDS, 0), ylim=0, xticks=[])
        axes.set_title(panel["title"], loc="left", fontsize=10)
        axes.tick_params(labelsize=8)
        axes.legend(fontsize=7, loc="upper left") if axes.lines else axes.text(
            -SECONDS / 2, 0.5, "needs the scaler", ha="center"
        )
    figure.savefig(ROOT / "docs/dashboard.png", dpi=80)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_tiny_model(model := Path(name, "model"))
        with (
            watched(model, Path(name), "--ttft-ms", 300, "--tpot-ms", 60) as fleet,
            fleet.traffic("chat", "trial", pause=0.5),
        ):
            time.sleep(SECONDS / 2)
            with fleet.traffic(*["agents"] * 4):
                time.sleep(SECONDS / 2)
                draw(fleet, time.time())
