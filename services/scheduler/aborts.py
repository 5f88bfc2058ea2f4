"""Passes an abort from one API server to all of them, since only they know which requests they have."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import count

from kvbaton.rpc.outbox import Outbox
from kvbaton.v1.scheduler_pb2 import AbortResult, PlaceResponse, RelayAbortRequest

ANSWER_SECONDS = 1.0  # a frozen API server does not answer, and neither does one of an earlier release
REMEMBERED = 8192  # aborts, for API servers that connect later
ApiServer = tuple[Mapping[str, str], Outbox[PlaceResponse]]  # its model, and its stream


class AbortRelay:
    """Sends aborts over the API servers' streams, and collects their answers."""

    def __init__(self) -> None:
        self._ids = count(1)
        self._answers: dict[int, asyncio.Queue[bool]] = {}
        self._recent: deque[tuple[RelayAbortRequest, float]] = deque(maxlen=REMEMBERED)

    def catch_up(self, model: Mapping[str, str], outbox: Outbox[PlaceResponse]) -> None:
        """An API server that was down or cut off may yet be asked to resume a stream that was aborted meanwhile."""
        for request, when in self._recent:
            if _concerns(request, model):
                outbox.draft.earlier_aborts.add(
                    request_id=request.request_id, age_seconds=time.monotonic() - when
                )

    async def relay(self, request: RelayAbortRequest, servers: Iterable[ApiServer]) -> bool:
        """Whether any had the request. It waits for all, so that the caller can then use the id again."""
        self._recent.append((request, time.monotonic()))
        outboxes = [outbox for model, outbox in servers if _concerns(request, model)]
        number, found = next(self._ids), False
        answers = self._answers[number] = asyncio.Queue()
        for outbox in outboxes:
            outbox.draft.aborts.add(id=number, request_id=request.request_id)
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


def _concerns(request: RelayAbortRequest, model: Mapping[str, str]) -> bool:
    return dict(request.model).items() <= model.items()
