"""The workers that a model can have on a GPU: measured where the profile has them, and derived otherwise."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.cluster.step_costs import StepCosts
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError

from .deployment import WorkerSpec
from .derive import derive_costs, distance
from .profile import Measurement, Profile, Shape, read_profile
from .shapes import GIB, dry_run, shape_of, signature

TP_SIZES = 1, 2, 4, 8
_POD_BYTES = 64 * GIB  # of host memory for each GPU, as in the chart


class Sized(NamedTuple):
    spec: WorkerSpec
    derived_from: str  # the measurement that its costs were scaled from, if they are not measured


def candidates(
    settings: WorkerSettings, checkpoint: Checkpoint, card: Profile, sizes: tuple[int, ...], length: int
) -> Iterator[Sized]:
    """One for each of these tp sizes that holds a request of the usual `length`. Raises StartupError if none does."""
    obstacle, found = "", False
    for tp in sizes:
        try:
            sized = size_worker(dataclasses.replace(settings, tp=tp), checkpoint, card, length)
        except StartupError as error:
            obstacle = f"with {tp}, {error}"
            continue
        found = True
        yield sized
    if not found:
        raise StartupError(f"no worker with a tp size of at most {sizes[-1]} runs this model: {obstacle}")


def size_worker(settings: WorkerSettings, checkpoint: Checkpoint, card: Profile, length: int) -> Sized:
    """Windows and recurrent state count as KV of a request of this `length`."""
    wanted = signature(settings, checkpoint)
    if measured := next((each for each in card.measurements if each.signature == wanted), None):
        shape = _spread(measured.shape, length)
        costs, pool_bytes, source = measured.costs, measured.pool_bytes, ""
    else:
        shape, report = _spread(shape_of(settings, checkpoint), length), dry_run(settings, checkpoint)
        free = settings.memory_fraction * card.memory_gib * GIB
        pool_bytes = max(0, free - report.weight_bytes - report.step_bytes)
        known = card if card.measurements else read_profile("h100")
        nearest = min(known.measurements, key=lambda each: distance(shape, each.shape))
        costs, source = derive_costs(shape, card, nearest, known), f"{nearest.model} on {known.name}"
    if settings.side_by_side and not costs.divisions:
        raise StartupError("the profile has no costs of --side-by-side for it")
    spec = _spec(shape, costs if settings.side_by_side else replace(costs, divisions=()), pool_bytes, card)
    if spec.kv_tokens < length:
        raise StartupError(
            f"each GPU holds {shape.weight_bytes / GIB:.0f} GiB of weights in its {card.memory_gib:.0f} GiB, which "
            f"leaves no room for a request of {length:,} tokens; try more --gpus or --tp, or --weight-dtype fp8"
        )
    if (settings.kv_tokens or 0) > spec.kv_tokens:
        raise StartupError(f"--kv-tokens {settings.kv_tokens} is more than the {spec.kv_tokens} that fit")
    if (settings.kv_tokens or length) < length:
        raise StartupError(f"--kv-tokens {settings.kv_tokens} holds no request of {length:,} tokens")
    gib = settings.host_cache_gib
    spec = dataclasses.replace(
        spec,
        kv_tokens=settings.kv_tokens or spec.kv_tokens,
        context_length=checkpoint.context_length,
        host_tokens=spec.host_tokens if gib is None else int(gib * GIB / spec.token_bytes),
        chunk_tokens=settings.chunk_tokens or spec.chunk_tokens,
        max_running=settings.max_running,
    )
    return Sized(spec, source)


def measured_worker(measured: Measurement, card: Profile) -> WorkerSpec:
    """With the default settings, for a model that has only full attention."""
    return _spec(measured.shape, replace(measured.costs, divisions=()), measured.pool_bytes, card)


def _spec(shape: Shape, costs: StepCosts, pool_bytes: float, card: Profile) -> WorkerSpec:
    # As a worker sizes its host cache.
    host_bytes = max((_POD_BYTES - shape.weight_bytes) / 2, _POD_BYTES / 8)
    return WorkerSpec(
        costs,
        kv_tokens=int(pool_bytes / shape.token_bytes),
        token_bytes=shape.token_bytes * shape.tp,
        host_tokens=int(host_bytes / shape.token_bytes),
        host_speed=card.host_speed * shape.tp,
        tp=shape.tp,
    )


def _spread(shape: Shape, length: int) -> Shape:
    return replace(shape, token_bytes=shape.token_bytes + shape.request_bytes / max(length, shape.window))
