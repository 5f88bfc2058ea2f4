"""A GPU profile: the card's figures, and the step costs that were measured on it. It is stored as JSON."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import msgspec

from kvbaton.cluster.step_costs import Curve, StepCosts
from kvbaton.errors import StartupError

VERSION = 1
_SLOWEST, _MOST_GIB = 1e5, 4096
_SHIPPED = files(__package__) / "profiles"
Positive = Annotated[float, msgspec.Meta(gt=0)]
Amount = Annotated[float, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(gt=0)]
Signature = dict[str, int | str]


class Shape(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a model's steps read and compute, and what it holds, on each of its ranks."""

    tp: Count
    layers: Count
    hidden_size: Count
    weight_bytes: Positive
    read_bytes: Positive  # of the weights, in every step
    expert_bytes: Amount  # of the routed experts, of which a step reads those that its tokens choose
    chosen_share: Annotated[float, msgspec.Meta(ge=0, le=1)]  # of the experts, by one token
    token_flops: Positive  # without attention, and weighted by the speed of the weights' format
    pair_flops: Amount  # of one token's attention to one position
    token_bytes: Amount  # of KV
    request_bytes: Amount = 0  # of sliding windows and recurrent state
    window: int = 0


class Measurement(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What one worker reported."""

    model: str
    signature: Signature  # it holds for every model with the same
    shape: Shape
    pool_bytes: Positive  # on each rank
    costs: StepCosts

    def __post_init__(self) -> None:
        costs = self.costs
        if not (_rises(costs.steps) and all(_rises(each.steps) for each in costs.divisions)):
            raise ValueError("`steps` needs two or more rising pairs of tokens and seconds, all above 0")
        if min(costs.pair, costs.context) < 0 or any(
            each.prefill_speed <= 0 or each.context < 0 for each in costs.divisions
        ):
            raise ValueError("`pair` and `context` must not be negative, and `prefill_speed` must be above 0")


class Profile(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    version: int
    name: str
    memory_gib: Positive  # that is free on an idle card
    bandwidth: Positive  # of its memory, in bytes a second, as are the speeds below
    flops: Positive  # of large 16-bit matrix products
    rank_speed: Positive = 300e9  # between the GPUs of one worker
    host_speed: Positive = 50e9
    link_speed: Positive | None = None  # between workers
    measurements: tuple[Measurement, ...] = ()

    def encode(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class _Versioned(msgspec.Struct):
    version: Count


def read_profile(name: str) -> Profile:
    """A shipped one, or a file."""
    shipped = {each.name.removesuffix(".json"): each for each in _SHIPPED.iterdir()}
    try:
        text = (shipped.get(name.lower()) or Path(name)).read_text("utf-8-sig")
        if (version := msgspec.json.decode(text, type=_Versioned).version) > VERSION:
            raise StartupError(
                f"the GPU profile {name} has version {version}, and this release reads {VERSION}"
            )
        return _plausible(msgspec.json.decode(text, type=Profile), name)
    except OSError as error:
        raise StartupError(
            f"--gpu must be {', '.join(sorted(shipped))} or a profile's file; cannot read {name}: {error.strerror}"
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartupError(f"{name} is no GPU profile in UTF-8: {error}") from None


def _plausible(profile: Profile, name: str) -> Profile:
    """A data sheet's GB/s and TFLOP/s would make steps that take days."""
    for field in ("bandwidth", "flops", "rank_speed", "host_speed", "link_speed"):
        if (value := getattr(profile, field)) and value < _SLOWEST:
            unit = "FLOP/s, such as 690e12" if field == "flops" else "bytes a second, such as 25e9"
            raise StartupError(f"`{field}` in the GPU profile {name} must be in {unit}, and not {value:g}")
    if profile.memory_gib > _MOST_GIB:
        raise StartupError(
            f"`memory_gib` in the GPU profile {name} must be in GiB, and not {profile.memory_gib:g}"
        )
    return profile


def _rises(curve: Curve) -> bool:
    pairs = zip(((0, 0.0), *curve), curve, strict=False)
    return len(curve) > 1 and all(before[0] < after[0] and before[1] < after[1] for before, after in pairs)
