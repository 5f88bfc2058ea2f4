"""Keeps a sequence with a slow grammar out of steps until its mask is ready, so that no step waits for it."""

from .. import metrics
from ..protocol.scheduler_output import MaskRequest
from ..protocol.sequence import Sequence

REPLAYED_IN_A_STEP = 4  # tokens of output; a matcher that has more to catch up on does so between steps
# A mask is quick if it takes no longer than the first of these, or than its share of the second.
_QUICK_SECONDS, _SHARED_SECONDS = 0.0005, 0.01


class MaskWait:
    """The sequences that wait for masks. One leaves after enough quick masks in a row: more after each late one."""

    def __init__(self) -> None:
        self.sequences: dict[Sequence, int] = {}  # each with the length for which its mask is ready

    def on_admission(self, sequence: Sequence) -> None:
        """It has a new slot, or new tokens from a handoff."""
        masks, behind = sequence.masks, sequence.num_output_tokens > REPLAYED_IN_A_STEP
        if sequence.request.sampling.grammar and (masks.num_quick_needed or behind):
            masks.num_quick_needed, self.sequences[sequence] = max(1, masks.num_quick_needed), 0

    def on_late_mask(self, sequence: Sequence) -> None:
        metrics.LATE_MASKS.inc()
        sequence.masks.num_late += 1
        sequence.masks.num_quick_needed = 4**sequence.masks.num_late

    def on_mask(self, sequence: Sequence, length: int, seconds: float) -> None:
        if length != len(sequence.tokens) or self.sequences.get(sequence, length) == length:
            return  # an earlier step has answered
        self.sequences[sequence], masks = length, sequence.masks
        quick = seconds <= max(_QUICK_SECONDS, _SHARED_SECONDS / len(self.sequences))
        masks.num_quick_needed = masks.num_quick_needed - 1 if quick else 4**masks.num_late
        if not masks.num_quick_needed:
            del self.sequences[sequence]

    def forget(self, sequence: Sequence) -> None:
        self.sequences.pop(sequence, None)

    def cleared(self, ready: list[Sequence]) -> list[Sequence]:
        """Those of `ready` that are not waiting for a mask."""
        return [each for each in ready if self.sequences.get(each, each.num_tokens) == each.num_tokens]

    def unmasked(self) -> list[Sequence]:
        """Those whose next mask can be computed now."""
        return [
            each
            for each, length in self.sequences.items()
            if each.resident and length != len(each.tokens) == each.num_tokens < each.end
        ]

    @staticmethod
    def requests_for(sequences: list[Sequence]) -> tuple[list[tuple[Sequence, int]], list[MaskRequest]]:
        """The mask requests as a batch keeps them, and as its step carries them."""
        requests = [
            MaskRequest(
                each.kv.slot, each.request.sampling.grammar, each.tokens[each.request.prompt_length :]
            )
            for each in sequences
        ]
        return [(each, len(each.tokens)) for each in sequences], requests
