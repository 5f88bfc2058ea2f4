"""Keeps sequences out of steps until their grammar's mask is ready, for as long as a step might have to wait for it."""

from ..protocol.scheduler_output import MaskRequest
from ..protocol.sequence import Sequence

REPLAYED_IN_A_STEP = 4  # tokens of output; a matcher that has more to catch up on does so ahead
# A mask is quick if it takes no longer than the first, or than its share of the second.
_QUICK_SECONDS, _SHARED_SECONDS = 0.0005, 0.01


class Probation:
    """A sequence leaves after enough quick masks in a row: more each time that it has been late."""

    def __init__(self) -> None:
        self.sequences: dict[Sequence, int] = {}  # each with the length for which its mask is ready

    def note_arrival(self, sequence: Sequence) -> None:
        """It has a new slot, or the tokens of a handoff."""
        output = len(sequence.tokens) - sequence.prompt_length
        if sequence.sampling.grammar and (sequence.probation or output > REPLAYED_IN_A_STEP):
            sequence.probation, self.sequences[sequence] = max(1, sequence.probation), 0

    def note_late(self, sequence: Sequence) -> None:
        sequence.late_masks += 1
        sequence.probation = 4**sequence.late_masks

    def note_mask(self, sequence: Sequence, length: int, seconds: float) -> None:
        if length != len(sequence.tokens) or self.sequences.get(sequence, length) == length:
            return  # a step before has answered
        self.sequences[sequence] = length
        quick = seconds <= max(_QUICK_SECONDS, _SHARED_SECONDS / len(self.sequences))
        sequence.probation = sequence.probation - 1 if quick else 4**sequence.late_masks
        if not sequence.probation:
            del self.sequences[sequence]

    def cleared(self, ready: list[Sequence]) -> list[Sequence]:
        return [each for each in ready if self.sequences.get(each, each.known) == each.known]

    def unmasked(self) -> list[Sequence]:
        return [
            each
            for each, length in self.sequences.items()
            if each.resident and not each.pending and length != len(each.tokens) < each.end
        ]


def asks_for(sequences: list[Sequence]) -> tuple[list[tuple[Sequence, int]], list[MaskRequest]]:
    """For a plan, and for its step."""
    asks = [
        MaskRequest(each.slot, each.sampling.grammar, each.tokens[each.prompt_length :]) for each in sequences
    ]
    return [(each, len(each.tokens)) for each in sequences], asks
