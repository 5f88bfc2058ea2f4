"""A step that has been queued on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..protocol.scheduler_output import Notice, PositionLogprobs
from .logprobs import PendingLogprobs


class SamplerOutput(NamedTuple):
    """The results of a step, on their way to the host."""

    tokens: Tensor  # [rows], on the host
    done: torch.cuda.Event | None
    pending_logprobs: PendingLogprobs
    notices: Sequence[Notice]

    def wait(self) -> list[int]:
        """Sleep until the step has finished. Returns a token for each row."""
        if self.done:
            self.done.synchronize()
        return self.tokens.tolist()

    def has_ended(self) -> bool:
        return not self.done or self.done.query()

    def logprobs(self) -> list[list[PositionLogprobs]]:
        """After `wait`: one list for each of the step's `logprobs`."""
        return self.pending_logprobs.read()

    def faults(self) -> Sequence[Notice]:
        """A sequence that has failed has a fault in every step that samples for it."""
        return self.notices

    def noting(self, notices: Sequence[Notice]) -> "SamplerOutput":
        return self._replace(notices=[*notices, *self.notices])

    def extended(self) -> "SamplerOutput":
        """The same, which lasts until all that has been queued since has run too."""
        return self._replace(done=_now()) if self.done else self


def end_step(
    device: torch.device, tokens: Tensor, logprobs: PendingLogprobs, faults: Sequence[Notice]
) -> SamplerOutput:
    if device.type == "cpu":
        return SamplerOutput(tokens, None, logprobs, faults)
    return SamplerOutput(tokens.to("cpu", non_blocking=True), _now(), logprobs, faults)


def _now() -> torch.cuda.Event:
    event = torch.cuda.Event(blocking=True)
    torch.cuda.current_stream().record_event(event)
    return event
