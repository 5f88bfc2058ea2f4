"""Makes a GPU profile from what the workers of a running server have measured."""

import dataclasses
from collections.abc import Sequence
from statistics import median
from typing import Any

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.cluster.step_costs import decode_costs
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError
from kvbaton.v1.admin_pb2 import WorkerStatus

from .profile import VERSION, Measurement, Profile
from .shapes import GIB, dry_run, shape_of, signature


def profile_of(workers: Sequence[WorkerStatus], settings: WorkerSettings, checkpoint: Checkpoint) -> Profile:
    """The card's own figures are those that the worker with the fewest ranks implies."""
    timed = [each for each in workers if each.step_costs and each.dp <= 1]
    if not timed:
        raise StartupError("the server has no worker that has measured its steps and has a dp size of 1")
    by_size = {each.tp or 1: each for each in sorted(timed, key=lambda each: each.pages)}
    found = [
        _measurement(by_size[tp], dataclasses.replace(settings, tp=tp), checkpoint) for tp in sorted(by_size)
    ]
    shape, costs = found[0].shape, found[0].costs
    step_bytes = dry_run(dataclasses.replace(settings, tp=shape.tp), checkpoint).step_bytes
    links = [each.link_speed for each in workers if each.link_speed]
    return Profile(
        VERSION,
        name="the server's device",
        memory_gib=(found[0].pool_bytes + shape.weight_bytes + step_bytes) / settings.memory_fraction / GIB,
        bandwidth=(shape.read_bytes + shape.chosen_share * shape.expert_bytes) / costs.steps[0][1],
        flops=shape.token_flops / costs.token,
        link_speed=median(links) if links else None,
        measurements=tuple(found),
    )


def _measurement(worker: WorkerStatus, settings: WorkerSettings, checkpoint: Checkpoint) -> Measurement:
    theirs = worker.fingerprint
    if theirs["config"] != checkpoint.identity()["config"]:
        raise StartupError(f"worker {worker.id} serves a model with another config than {settings.model}")
    for name, value in (
        ("weight_dtype", theirs.get("weight_dtype", "auto")),
        ("kv_dtype", "fp8" if "float8" in theirs.get("kv_dtype", "") else "auto"),
    ):
        if getattr(settings, name) != value:
            raise StartupError(
                f"worker {worker.id} runs with --{name.replace('_', '-')} {value}; give the same here"
            )
    dtype: Any = theirs["dtype"]
    shape = shape_of(dataclasses.replace(settings, dtype=dtype), checkpoint)
    costs = decode_costs(worker.step_costs.encode())
    assert costs
    pool_bytes = worker.pages * worker.page_bytes / settings.tp
    return Measurement(settings.model, signature(settings, checkpoint), shape, pool_bytes, costs)
