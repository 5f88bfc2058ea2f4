"""How long a worker's steps take. Workers measure it, and their pacing, the scheduler and `kvbaton plan` use it."""

from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

# The seconds of a step without its attention, by its tokens. Both rise, and there are at least two points.
Curve = tuple[tuple[int, float], ...]
TPOT_SHARE = 0.94  # of a TPOT target, that a step may take; the rest is for errors of the costs
# Mixed steps are timed before the card's power limit sets in, and divisions after. So a division need only come near.
_PARITY = 0.85


class Streams(NamedTuple):
    """The sequences that decode on a worker."""

    rows: int = 0
    context: int = 0  # their tokens together


class Division(msgspec.Struct, frozen=True):
    """Prefill and decode side by side, each on its own multiprocessors of one GPU, while both are busy."""

    decode_sms: int
    steps: Curve  # of decode, as is the next
    context: float
    prefill_speed: float  # as a share of prefill's speed on the whole GPU
    tile: int = 512  # a step of prefill takes a multiple of so many tokens, or is padded to one

    def decode_seconds(self, streams: Streams) -> float:
        return _along(self.steps, streams.rows) + self.context * streams.context


class Sharing(NamedTuple):
    """How a worker serves prompts beside its streams."""

    prefill_speed: float  # as a share of its speed without streams
    step_seconds: float  # from one token of a stream to the next
    division: Division | None = None  # without one, prompts take a part of each step


class StepCosts(msgspec.Struct, frozen=True):
    """In seconds, for one DP rank."""

    steps: Curve
    pair: float  # the attention of a prompt's token to one position
    context: float  # the attention of a decode row to one position
    divisions: tuple[Division, ...] = ()  # the fewest SMs for decode first

    @property
    def token(self) -> float:
        """A token of a large step, without its attention."""
        tokens, seconds = self.steps[-1]
        return seconds / tokens

    def step_seconds(self, tokens: float, pairs: float = 0, context: float = 0) -> float:
        """`tokens` counts decode rows too. `pairs` is of prompts, and `context` of decode rows."""
        return _along(self.steps, tokens) + self.pair * pairs + self.context * context

    def decode_seconds(self, streams: Streams) -> float:
        return self.step_seconds(streams.rows, context=streams.context)

    def prompt_seconds(self, start: int, size: int) -> float:
        """The work of `size` tokens from position `start`, in large steps and without streams."""
        return size * (self.token + self.pair * (start + size / 2))

    def tokens_within(self, streams: Streams, seconds: float) -> float:
        """The prompt tokens at position 0 that a step of the streams can take along, and last no longer."""
        inverse = [(each, tokens) for tokens, each in self.steps]
        left = seconds - self.context * streams.context
        return max(0, _along(inverse, left) - streams.rows) if left > self.steps[0][1] else 0

    def share(self, streams: Streams, seconds: float) -> Sharing:
        """The way to prefill fastest, while each stream gets a token in so many `seconds` if it can."""
        if not streams.rows:
            return Sharing(1.0, 0.0)
        seconds = max(seconds, self.decode_seconds(streams))
        best = Sharing(self.tokens_within(streams, seconds) * self.token / seconds, seconds)
        least = _PARITY * best.prefill_speed
        for division in self.divisions:
            if division.prefill_speed > least and division.decode_seconds(streams) <= seconds:
                return Sharing(division.prefill_speed, division.decode_seconds(streams), division)
        return best

    def times(self, factor: float) -> "StepCosts":
        def scaled(steps: Curve) -> Curve:
            return tuple((tokens, factor * seconds) for tokens, seconds in steps)

        divisions = (
            replace(each, steps=scaled(each.steps), context=factor * each.context) for each in self.divisions
        )
        return StepCosts(scaled(self.steps), factor * self.pair, factor * self.context, tuple(divisions))

    def encode(self) -> bytes:
        return msgspec.json.encode(self)


@lru_cache(4096)
def decode_costs(encoded: bytes) -> StepCosts | None:
    """From `Member.step_costs`."""
    return msgspec.json.decode(encoded, type=StepCosts) if encoded else None


def _along(points: "Curve | list[tuple[float, int]]", x: float) -> float:
    """Linear between the points, and beyond the last two."""
    at = bisect_left(points, (x,), 1, len(points) - 1)
    (x0, y0), (x1, y1) = points[at - 1], points[at]
    return y0 + (y1 - y0) * max(0, x - x0) / (x1 - x0)
