"""Keeps each WorkResponse small, however many scores have gathered while the one before was sent."""

from collections.abc import Iterator
from typing import Any

from kvbaton.v1.worker_pb2 import WorkResponse

RESPONSE_BYTES = 2 << 20  # of scores


class InPortions:
    """A Work call's context, whose `write` cuts a large response up."""

    def __init__(self, context: Any) -> None:
        self.read, self._write = context.read, context.write

    async def write(self, response: WorkResponse) -> None:
        for portion in _portions(response) if response.scores else (response,):
            await self._write(portion)


def _portions(response: WorkResponse) -> Iterator[WorkResponse]:
    """The last has all but the earlier scores, so no token or ending overtakes a score."""
    first = size = 0
    for index, score in enumerate(response.scores):
        if size > RESPONSE_BYTES:
            yield WorkResponse(scores=response.scores[first:index])
            first, size = index, 0
        size += 32 + len(score.state) + 8 * len(score.top_ids) + 4 * len(score.chosen_logprobs)
    del response.scores[:first]
    yield response
