"""A step that has been queued on the device."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..batching.step import Fault, Score
from .scores import Scores


class Launched(NamedTuple):
    tokens: Tensor  # [rows], on the host
    done: torch.cuda.Event | None
    pending_scores: Scores
    failures: list[Fault]

    def wait(self) -> list[int]:
        """Sleep until the step has finished. Returns a token for each row."""
        if self.done:
            self.done.synchronize()
        return self.tokens.tolist()

    def scores(self) -> list[list[Score]]:
        """After `wait`: the scores for each of the step's scorings."""
        return self.pending_scores.read()

    def faults(self) -> list[Fault]:
        """A sequence that has failed has a fault in every step that samples for it."""
        return self.failures

    def extended(self) -> "Launched":
        """The same, which lasts until all that has been queued since has run too."""
        return self._replace(done=_now()) if self.done else self


def end_step(device: torch.device, tokens: Tensor, scores: Scores, faults: list[Fault]) -> Launched:
    if device.type == "cpu":
        return Launched(tokens, None, scores, faults)
    return Launched(tokens.to("cpu", non_blocking=True), _now(), scores, faults)


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)
    torch.cuda.current_stream().record_event(event)
    return event
