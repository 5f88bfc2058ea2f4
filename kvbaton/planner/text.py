"""Lays out a plan for a terminal, and as JSON. Each figure says whether it is measured, derived or simulated."""

import json
from dataclasses import asdict
from statistics import fmean

from kvbaton.loadgen.plan import Plan

from .answer import Answer
from .deployment import Layout
from .goodput import Simulated
from .layouts import Option

_BAR_WIDTH = 20


def describe(layout: Layout) -> str:
    if layout.unified:
        return f"{layout.unified:,} unified"
    return (
        f"{layout.prefill:,} prefill + {layout.decode:,} decode, {'adaptive' if layout.adaptive else 'fixed'}"
    )


def per_gpu(option: Option) -> float:
    return option.goodput / option.gpus


def table(answer: Answer) -> str:
    targets = (("TTFT", answer.targets.ttft_ms), ("TPOT", answer.targets.tpot_ms))
    wanted = " and ".join(f"{ms:,g} ms {name}" for name, ms in targets if ms)
    lines = [f"{answer.settings.model} on {answer.card.name}, for {wanted}", "", _load(answer.sample)]
    for spec, derived_from in dict.fromkeys(each.sized for each in answer.options):
        origin = f"derived from {derived_from}, unverified" if derived_from else "measured"
        lines.append(
            f"tp {spec.tp}: shortest step {1000 * spec.costs.steps[0][1]:.1f} ms, "
            f"prefill {1 / spec.costs.token:,.0f} tokens/s, pool {spec.kv_tokens:,} tokens ({origin})"
        )
    lines += [f"link: {answer.link_speed / 1e9:.3g} GB/s ({answer.link_origin})", ""]
    lines.append(
        f"  {'GPUS':>6}  TP  {'WORKERS':38}{'GOODPUT/S':>10}{'PER GPU':>9}  {'':{_BAR_WIDTH}}  GOODPUT IS"
    )
    most = max(map(per_gpu, answer.options)) or 1
    for each in answer.options:
        known = each.goodput or not answer.goal.rate  # or no number of GPUs is enough
        gpus, workers = (f"{each.gpus:,}", describe(each.layout)) if known else ("-", each.layout.kind)
        lines.append(
            f"{'*' if each is answer.best else ' '} {gpus:>6}  {each.sized.spec.tp:>2}  "
            f"{workers:38}{rough(each.goodput):>10}{rough(per_gpu(each)):>9}  "
            f"{'#' * round(_BAR_WIDTH * per_gpu(each) / most):{_BAR_WIDTH}}  {_origin(each)}"
        )
    return "\n".join([*lines, "", *_verdict(answer)])


def rough(rate: float) -> str:
    """To two digits, since another seed moves a goodput by more."""
    return f"{float(f'{rate:.2g}'):,.10g}"


def caveat(option: Option) -> str:
    return " Its step costs are derived, and unverified." * bool(option.sized.derived_from)


def _load(sample: Plan) -> str:
    prompt = fmean(each.input_tokens for each in sample.requests)
    output = fmean(each.output_tokens for each in sample.requests)
    line = f"load: {prompt:,.0f} tokens in and {output:,.0f} out on average"
    if unfit := sample.skipped + sample.clipped:
        share = unfit / (len(sample.requests) + sample.skipped)
        line += (
            f"; {share:.1%} of requests exceed the context, and are {'left out' if sample.skipped else 'cut'}"
        )
    return line


def _origin(option: Option) -> str:
    if not option.goodput:
        return f"simulated: {option.cell.workers} workers miss at {option.found.trials[0].rate:.2g} a second"
    origin = "simulated" + f" with {option.cell.workers} workers, and scaled" * option.scaled
    return origin + "; a lower bound" * (not option.found.bracketed)


def _verdict(answer: Answer) -> list[str]:
    if not (best := answer.best):
        return []
    ranks = f", each of {best.sized.spec.tp} GPUs" * (best.sized.spec.tp > 1)
    name = f"Cheapest for {answer.goal.rate:,g} requests/s" if answer.goal.rate else "Best"
    trial = [each for each in best.found.trials if each.passed][-1]
    gpus = best.cell.workers * best.sized.spec.tp
    return [
        f"{name}: {describe(best.layout)}{ranks}.{caveat(best)}",
        f"Its best simulated trial had {trial.requests:,} requests, at {trial.rate:,.2f} a second on "
        f"{gpus} GPU{'s' * (gpus > 1)}:",
        f"{latencies(trial)}, {trial.refused / trial.requests:.0%} refused, {trial.handed_off:.0%} handed off, "
        f"{trial.cached:.0%} of prompt tokens cached.",
        "Another --seed can move a goodput by 15%. Longer --trial-seconds make it steadier.",
    ]


def latencies(trial: Simulated) -> str:
    times = (("TTFT", trial.ttft_p90_ms), ("TPOT", trial.tpot_p90_ms))
    return ", ".join(f"{name} p90 {ms:,.1f} ms" for name, ms in times if ms) or "every request refused"


def as_json(answer: Answer) -> str:
    options = [
        {
            "best": each is answer.best,
            "kind": each.layout.kind,
            "gpus": each.gpus if each.goodput else None,
            "tp": each.sized.spec.tp,
            "workers": asdict(each.layout),
            "goodput": each.goodput,
            "goodput_is": _origin(each),
            "costs_are": "derived" if each.sized.derived_from else "measured",
            "kv_tokens": each.sized.spec.kv_tokens,
            "simulated_workers": asdict(each.cell),
            "trials": [asdict(trial) for trial in each.found.trials],
        }
        for each in answer.options
    ]
    link = {"bytes_per_second": answer.link_speed, "is": answer.link_origin}
    head = {"model": answer.settings.model, "gpu": answer.card.name, "targets": asdict(answer.targets)}
    head |= {"load": _load(answer.sample)}
    return json.dumps(head | {"link": link, "layouts": options}, indent=2)
