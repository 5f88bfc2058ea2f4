"""Writes tasks' results into WorkResponses, and keeps each of those small."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvbaton.rpc.outbox import Outbox
from kvbaton.v1.worker_pb2 import Finish, WorkResponse

from ..protocol.scheduler_output import PositionLogprobs

RESPONSE_BYTES = 2 << 20  # of logprobs and hidden states


class TaskOutput:
    """One task's part of the stream to its API server."""

    def __init__(self, outbox: Outbox[WorkResponse], task: int) -> None:
        self._outbox, self._task = outbox, task
        self._held: WorkResponse | None = None
        self._state_sum: np.ndarray | None = None

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Send the tokens and logprobs of this block only at its end. If it raises, they are dropped."""
        held = self._held = WorkResponse()
        try:
            yield
        finally:
            self._held = None
        if held.ByteSize():
            self._outbox.draft.MergeFrom(held)

    def add_logprobs(self, position: int, logprobs: list[PositionLogprobs]) -> None:
        message = self._outbox.draft if self._held is None else self._held
        for at, each in enumerate(logprobs, position):
            message.logprobs.add(task=self._task, position=at, **each._asdict())

    def add_to_state_sum(self, hidden_state: bytes) -> None:
        """For mean pooling. The sum is sent with the sequence's token."""
        part = np.frombuffer(hidden_state, np.float32)
        self._state_sum = part if self._state_sum is None else self._state_sum + part

    def add_tokens(self, tokens: list[int], count: int) -> None:
        """The last `count` of a sequence's tokens are new."""
        message = self._outbox.draft if self._held is None else self._held
        if self._state_sum is not None:
            message.logprobs.add(task=self._task, position=len(tokens) - 1, state=self._state_sum.tobytes())
        for position in range(len(tokens) - count, len(tokens)):
            message.tasks.append(self._task)
            message.positions.append(position)
            message.token_ids.append(tokens[position])

    def add_usage(self, **counts: int) -> None:
        self._outbox.draft.usages.add(task=self._task, **counts)

    def finish(self, finish: Finish) -> None:
        finish.task = self._task
        self._outbox.draft.finishes.append(finish)


class SplittingContext:
    """Wraps a Work call's context, so that a response with many logprobs is written as several."""

    def __init__(self, context: Any) -> None:
        self.read, self._write = context.read, context.write

    async def write(self, response: WorkResponse) -> None:
        for part in _split(response) if response.logprobs else (response,):
            await self._write(part)


def _split(response: WorkResponse) -> Iterator[WorkResponse]:
    """Tokens and finishes stay in the last part, so that they overtake no logprob."""
    first = size = 0
    for index, each in enumerate(response.logprobs):
        if size > RESPONSE_BYTES:
            yield WorkResponse(logprobs=response.logprobs[first:index])
            first, size = index, 0
        size += 32 + len(each.state) + 8 * len(each.top_ids) + 4 * len(each.chosen_logprobs)
    del response.logprobs[:first]
    yield response
