"""Turns speculation off where it is a loss. Plain policy: it is told how long steps took."""

from collections import defaultdict
from dataclasses import dataclass, field

_TRIAL_STEPS, _ROUND_STEPS = 8, 128  # the last steps of each round try the choice that is losing


@dataclass
class _Timings:
    """Of batches of about one size."""

    seconds: dict[bool, float] = field(default_factory=dict)  # of a step, by whether it speculated
    steps: int = _ROUND_STEPS - 3 * _TRIAL_STEPS  # so that the first trial comes soon


class Backoff:
    """A step with draft tokens takes longer, so it pays only if enough of them are accepted."""

    def __init__(self) -> None:
        self._timings: dict[int, _Timings] = defaultdict(_Timings)
        self._acceptance_length = 2.0  # tokens that a sequence has lately got from a speculative step

    def should_speculate(self, batch_size: int) -> bool:
        timings = self._timings[batch_size.bit_length()]
        seconds = timings.seconds
        pays = len(seconds) < 2 or seconds[True] < self._acceptance_length * seconds[False]
        return pays != (timings.steps % _ROUND_STEPS >= _ROUND_STEPS - _TRIAL_STEPS)

    def observe(self, speculated: bool, batch_size: int, num_tokens: int, seconds: float) -> None:
        """A step in which every sequence decoded has ended."""
        timings = self._timings[batch_size.bit_length()]
        before = timings.seconds.get(speculated, seconds)
        # One step that was held up must not decide a whole round.
        timings.seconds[speculated] = before + 0.25 * (min(seconds, 2 * before) - before)
        timings.steps += 1
        if speculated:
            weight = min(0.05 * batch_size, 0.25)
            self._acceptance_length += weight * (num_tokens / batch_size - self._acceptance_length)
