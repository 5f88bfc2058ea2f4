"""Step costs that nobody has measured: a measured model's, scaled by what each step reads, computes and exchanges."""

import math

from msgspec.structs import replace

from kvbaton.cluster.step_costs import Curve, StepCosts

from .profile import Measurement, Profile, Shape

_LAYER_SECONDS = 15e-6  # that a layer's small kernels take, however little they do
_ALL_REDUCE_SECONDS = 15e-6  # of the smallest one


def derive_costs(shape: Shape, card: Profile, measured: Measurement, measured_on: Profile) -> StepCosts:
    known, costs = measured.shape, measured.costs

    def scaled(curve: Curve) -> Curve:
        points, before = [], 0.0
        for tokens, seconds in curve:
            seconds *= _roofline(shape, card, tokens) / _roofline(known, measured_on, tokens)
            points.append((tokens, before := max(seconds, before * 1.001)))
        return tuple(points)

    pair = _ratio(shape.pair_flops / card.flops, known.pair_flops / measured_on.flops)
    context = _ratio(shape.token_bytes / card.bandwidth, known.token_bytes / measured_on.bandwidth)
    # Only such workers run prefill beside decode.
    divides = (
        shape.tp == 1 and not shape.request_bytes and 2 * shape.weight_bytes < card.memory_gib * (1 << 30)
    )
    divisions = costs.divisions if divides else ()
    return StepCosts(
        scaled(costs.steps),
        costs.pair * pair,
        costs.context * context,
        tuple(replace(each, steps=scaled(each.steps), context=each.context * context) for each in divisions),
    )


def distance(shape: Shape, other: Shape) -> tuple[bool, float]:
    """The nearest measurement is of the same kind of model, and then of the nearest size."""
    kinds = [(bool(each.expert_bytes), bool(each.request_bytes)) for each in (shape, other)]
    return kinds[0] != kinds[1], abs(math.log(shape.token_flops / other.token_flops))


def _roofline(shape: Shape, card: Profile, tokens: int) -> float:
    """The seconds of a step without attention. Reading and computing overlap, though not fully."""
    experts = shape.expert_bytes * (1 - (1 - shape.chosen_share) ** tokens)
    reading, computing = (
        (shape.read_bytes + experts) / card.bandwidth,
        tokens * shape.token_flops / card.flops,
    )
    seconds = (reading**3 + computing**3) ** (1 / 3) + shape.layers * _LAYER_SECONDS
    if shape.tp > 1:  # two ring all-reduces of 16-bit activations in each layer
        sent = 2 * (shape.tp - 1) / shape.tp * tokens * shape.hidden_size * 2
        seconds += 2 * shape.layers * (_ALL_REDUCE_SECONDS + sent / card.rank_speed)
    return seconds


def _ratio(own: float, known: float) -> float:
    return own / known if known else 0
