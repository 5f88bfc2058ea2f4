"""Helm values for the best layout of a plan."""

from pathlib import Path
from typing import Any

import yaml

from kvbaton.config.settings import WorkerSettings

from .answer import Answer
from .layouts import Option
from .text import caveat, describe, rough

_WORKER_SETTINGS = "weight_dtype kv_dtype kv_tokens chunk_tokens max_running host_cache_gib side_by_side"
_HEADROOM = 4  # the autoscaler may add a quarter


def helm_values(answer: Answer, best: Option) -> str:
    settings, layout, tp = answer.settings, best.layout, best.sized.spec.tp
    folder = Path(settings.model).expanduser()
    model = {
        "name": folder.resolve().name if folder.is_dir() else settings.model,
        "revision": settings.revision,
    }
    worker = {
        "gpu": {"count": tp},
        "ranks": {"tp": tp},
        "settings": _changed(settings, *_WORKER_SETTINGS.split()),
    }
    values: dict[str, Any] = {
        "model": _given(model | {"settings": _changed(settings, "context_length", "config_override")}),
        "targets": _given({"ttftMs": answer.targets.ttft_ms, "tpotMs": answer.targets.tpot_ms}),
        "layout": "unified" if layout.unified else "split",
        "worker": _given(worker | (_replicas(layout.unified) if layout.unified else {})),
    }
    notes = [
        f"{describe(layout)} on {answer.card.name}: a simulated goodput of {rough(best.goodput)} requests/s."
        + caveat(best)
    ]
    if not layout.unified:
        values |= {"prefill": _replicas(layout.prefill), "decode": _replicas(layout.decode)}
        policy = {"handoff": layout.settings.handoff, "adaptive-roles": layout.settings.adaptive_roles}
        values["scheduler"] = {"settings": policy}
        notes.append(
            f"It counts on {answer.link_speed / 1e9:.3g} GB/s between pods. Above 0.5, set worker.rdma."
        )
    if folder.is_dir():
        notes.append("The model was a folder: set model.volume, or make model.name its hub name.")
    return "".join(f"# {note}\n" for note in notes) + yaml.safe_dump(values, sort_keys=False)


def _replicas(count: int) -> dict[str, int]:
    return {"replicas": count, "maxReplicas": count + count // _HEADROOM}


def _changed(settings: WorkerSettings, *names: str) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in names}
    return {
        name.replace("_", "-"): value
        for name, value in values.items()
        if value != getattr(WorkerSettings, name)
    }


def _given(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}
