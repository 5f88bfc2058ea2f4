"""Starts the `n` samples of one prompt so that the prompt is computed only once."""

from typing import Protocol

from kvbaton.v1.scheduler_pb2 import Placement

WAVE_TOKENS = 2**18  # prompt tokens in one wave, since a worker looks each sample's prompt up in its cache


class Sample(Protocol):
    """A sequence that can wait for another one to compute its prompt."""

    @property
    def ended(self) -> bool: ...

    def follow(self, placement: Placement, prompt_logprobs: list[bytes]) -> None:
        """Stop waiting, and start near the workers of this placement."""


class SampleGroup:
    """The first sample leads, and the others wait until its prompt is in a decode worker's prefix cache.

    They then start in waves. The first sample of each wave is the leader for those that still wait.
    """

    def __init__(self, prompt_tokens: int) -> None:
        self._wave_size = max(1, WAVE_TOKENS // prompt_tokens)
        self._leader: Sample | None = None
        self._waiting: list[Sample] = []

    def join(self, sample: Sample) -> bool:
        """Returns whether the sample must wait for a call of its `follow`."""
        if self._leader is None:
            self._leader = sample
            return False
        self._waiting.append(sample)
        return True

    def waits_for(self, sample: Sample) -> bool:
        return sample is self._leader and bool(self._waiting)

    def start_wave(self, sample: Sample, placement: Placement, prompt_logprobs: list[bytes]) -> None:
        """The sample's prompt is cached, or the sample has ended. Does nothing unless it is the leader."""
        if sample is not self._leader:
            return
        waiting = [each for each in self._waiting if not each.ended]
        wave, self._waiting = waiting[: self._wave_size], waiting[self._wave_size :]
        self._leader = wave[0] if self._waiting else None  # a reference cycle would keep its prompt in memory
        for each in wave:
            each.follow(placement, prompt_logprobs)
