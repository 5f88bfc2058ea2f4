"""The logprobs and hidden states that workers report for one sequence."""

import numpy as np

from kvbaton.v1.worker_pb2 import PositionLogprobs


class SequenceLogprobs:
    """A serialized `PositionLogprobs` for each position. A parsed one would keep the worker's response in memory."""

    def __init__(self, first_position: int) -> None:
        self.first_position = first_position
        self.prompt: list[bytes] = []  # from the first position on, without gaps
        self.output: dict[int, bytes] = {}  # by position, until they are taken

    @property
    def next_in_prompt(self) -> int:
        return self.first_position + len(self.prompt)

    def of_prompt(self, start: int) -> list[bytes]:
        return self.prompt[start - self.first_position :]

    def take(self, start: int, count: int) -> list[bytes]:
        return [self.output.pop(at) for at in range(start, start + count) if at in self.output]


def hidden_state_of(position: bytes) -> np.ndarray:
    return np.frombuffer(PositionLogprobs.FromString(position).state, np.float32)
