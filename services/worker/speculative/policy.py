"""Decides when a step carries guesses, and finds them where there is no draft. Plain policy: it is told the times."""

from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from ..protocol.sequence import Sequence

MOST_ROWS = 128  # beyond this a step's time grows with its rows, and a guess costs as much as a token
_MATCHES = (4, 3, 2)  # how many of the last tokens must have occurred before, the best first
_TRIAL_STEPS, _ROUND_STEPS = 8, 128  # the losing way gets the last steps of each round
_WORD = array("i").itemsize


@dataclass
class _Record:
    """Of batches of about one size."""

    seconds: dict[bool, float] = field(default_factory=dict)  # of a step, by whether it guessed
    steps: int = _ROUND_STEPS - 3 * _TRIAL_STEPS  # the first trial comes soon


class Speculation:
    """A step with guesses takes longer. It pays if it gives enough tokens."""

    def __init__(self, most: int, *, drafted: bool, backs_off: bool = True) -> None:
        self.most, self._drafted, self._backs_off = most, drafted, backs_off
        self.chains = drafted  # a draft guesses on the device, without waiting for the last step's result
        self._records: dict[int, _Record] = defaultdict(_Record)
        self._gain = 2.0  # tokens that a sequence has lately got from a step with guesses

    def wanted(self, sequences: int) -> bool:
        if not self._backs_off:
            return True
        record = self._records[sequences.bit_length()]
        pays = len(record.seconds) < 2 or record.seconds[True] < self._gain * record.seconds[False]
        return pays != (record.steps % _ROUND_STEPS >= _ROUND_STEPS - _TRIAL_STEPS)

    def note(self, guessed: bool, sequences: int, tokens: int, seconds: float) -> None:
        """A step in which every sequence decoded has ended."""
        record = self._records[sequences.bit_length()]
        before = record.seconds.get(guessed, seconds)
        # One step that was held up must not decide a whole round.
        record.seconds[guessed] = before + 0.25 * (min(seconds, 2 * before) - before)
        record.steps += 1
        if guessed:
            self._gain += min(0.05 * sequences, 0.25) * (tokens / sequences - self._gain)

    def guess(self, sequence: Sequence, most: int) -> list[int]:
        """A draft fills its guesses in on the device."""
        return [0] * most if self._drafted else look_up(sequence, most)


def look_up(sequence: Sequence, count: int) -> list[int]:
    """What followed when the sequence's last tokens last occurred in it."""
    tokens, packed = sequence.tokens, sequence.packed
    packed += array("i", tokens[len(packed) // _WORD :])
    for length in _MATCHES:
        epilogue = packed[-length * _WORD :]
        at = packed.rfind(epilogue, 0, len(packed) - _WORD)
        while at > 0 and at % _WORD:
            at = packed.rfind(epilogue, 0, at + len(epilogue) - 1)
        if at >= 0:
            after = tokens[at // _WORD + length :][:count]
            return (after * count)[:count]  # a match so near the end is a loop
    return []
