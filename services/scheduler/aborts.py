"""Passes an abort from one API server to all of them, since only they know which requests they have."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from itertools import count

from kvbaton.rpc.outbox import Outbox
from kvbaton.v1.scheduler_pb2 import AbortResult, PlaceResponse

ANSWER_SECONDS = 1.0  # a frozen API server does not answer, and neither does one of an earlier release


class AbortRelay:
    """Sends aborts over the API servers' streams, and collects their answers."""

    def __init__(self) -> None:
        self._ids = count(1)
        self._answers: dict[int, asyncio.Queue[bool]] = {}

    async def relay(self, request_id: str, outboxes: Collection[Outbox[PlaceResponse]]) -> bool:
        """Whether any had the request. It waits for all, so that the caller can then use the id again."""
        number, found = next(self._ids), False
        answers = self._answers[number] = asyncio.Queue()
        for outbox in outboxes:
            outbox.draft.aborts.add(id=number, request_id=request_id)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(ANSWER_SECONDS):
                    for _ in outboxes:
                        found |= await answers.get()
        finally:
            del self._answers[number]
        return found

    def on_result(self, result: AbortResult) -> None:
        if result.id in self._answers:
            self._answers[result.id].put_nowait(result.found)
