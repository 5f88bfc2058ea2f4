"""A running background response's record: writing its events and tokens there, and reading its events back."""

import asyncio
import logging
import time
from array import array
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from kvbaton.errors import RequestError

from ...admission.budget import Account
from ...outputs.delta import Delta
from ..http.encoding import EVENT_END, id_line
from ..http.event_ids import unknown_id
from . import ids
from . import store as stores
from .builder import Response, ResponseBuilder, lifecycle_event
from .record import attempts
from .store import Addition, Progress, ResponseStore, State, Stored

log = logging.getLogger(__name__)
POLL_SECONDS = 0.25
_BLOCKS_AT_ONCE = 8


class JournalWriter:
    """Clients read only events that are stored, and each write has the tokens behind its events. So a server that
    takes the response over knows all that any client has seen.
    """

    def __init__(self, store: ResponseStore, stored: Stored, account: Account) -> None:
        self._store, self._stored, self._account = store, stored, account
        self._events, self._token_ids, self._progress = bytearray(), array("i"), stored.state.progress
        self._writing: Addition | None = None  # a write that failed is repeated with the same contents

    def add(self, builder: ResponseBuilder, delta: Delta | None = None) -> None:
        """Take the builder's events, which it has made of this delta."""
        events, progress = builder.take_events(), self._progress
        self._account.grow(len(events))
        self._events += events
        if delta and not delta.replayed:
            self._token_ids.extend(delta.token_ids)
            self._progress = Progress(builder.num_events, delta.mark, delta.sequence.fingerprint)
        elif events:
            self._progress = Progress(builder.num_events, progress.mark, progress.fingerprint)

    async def run(self) -> None:
        """Write what is added, and signs of life, until the response is cancelled, deleted or taken over."""
        renewal, renewed, wanted = min(self._store.ttl, stores.ORPHAN_SECONDS) / 4, time.monotonic(), True
        while wanted:
            await asyncio.sleep(min(POLL_SECONDS, renewal))
            try:
                if due := time.monotonic() - renewed >= renewal:
                    await self._store.renew(self._stored)
                    renewed = time.monotonic()
                if due or self._writing or self._events:
                    wanted = await self._write()
                else:
                    wanted = self._is_ours((await self._store.peek(self._stored.id)).state)
            except RequestError as error:  # an outage of the store stops no generation
                wanted = error.code != grpc.StatusCode.NOT_FOUND
            except grpc.aio.UsageError:  # the process is shutting down
                return

    async def end(self, response: Response) -> None:
        """Stop `run` first."""
        try:
            if self._writing and not await self._write():
                return
            if self._is_ours((await self._store.peek(self._stored.id)).state):
                await self._store.renew(self._stored)
                await self._write(response)
        except grpc.aio.UsageError:
            log.warning(
                "the end of a background response is left to another server, since this one is stopping"
            )
        except RequestError as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                log.warning("the end of a background response was not stored: %s", error.message)

    def _is_ours(self, state: State) -> bool:
        return state.running and state.runner == self._stored.state.runner

    async def _write(self, response: Response | None = None) -> bool:
        """Returns whether the response was still ours to run."""
        if not self._writing:
            self._writing = Addition(bytes(self._events), self._token_ids, self._progress)
            self._events, self._token_ids = bytearray(), array("i")
        async for _ in attempts():
            if await self._store.update(self._stored, response, self._writing):
                break
            current = await self._store.peek(self._stored.id)
            if not self._is_ours(current.state):
                return False
            self._stored.version = current.version  # an earlier write of ours, which seemed to fail
        self._account.grow(-len(self._writing.events))
        self._writing = None
        return True


def parse_event_id(text: str) -> tuple[str, int] | None:
    """The response and the sequence number in a background event's id. None for any other kind of id."""
    response_id, _, number = text.partition(":")
    if not ids.is_response_id(response_id):
        return None
    if not (number.isascii() and number.isdigit() and len(number) < 10):
        raise unknown_id()
    return response_id, int(number)


class EventReader:
    """Reads the events of a background response from its record, as they come."""

    def __init__(
        self,
        store: ResponseStore,
        find: Callable[[str], Awaitable[Stored]],
        account: Account,
        *,
        with_ids: bool,
    ) -> None:
        self.number = 0  # of the next event
        self._store, self._find, self._account = store, find, account
        self._with_ids = with_ids

    async def after(self, last_seen: int, stored: Stored) -> AsyncIterator[bytes]:
        """Gives empty bytes for each look that finds nothing new."""
        blocks = 0
        while True:
            wanted = range(blocks, min(stored.state.blocks or 0, blocks + _BLOCKS_AT_ONCE))
            if wanted:
                blocks = wanted.stop
                data = b"".join(await self._store.events(stored, wanted))
                self._account.grow(len(data))
                yield self._unseen(data, last_seen, stored)
                self._account.grow(-len(data))
            elif stored.state.running:
                yield b""
                await asyncio.sleep(POLL_SECONDS)
                stored = await self._find(stored.id)
            else:
                break
        last = lifecycle_event(await self._store.response(stored, self._account), self.number)
        yield self._unseen(last, last_seen, stored)

    def _unseen(self, data: bytes, last_seen: int, stored: Stored) -> bytes:
        events, first = data.split(EVENT_END)[:-1], self.number
        self.number += len(events)
        return b"".join(
            (id_line(f"{stored.id}:{number}".encode()) if self._with_ids else b"") + event + EVENT_END
            for number, event in enumerate(events, first)
            if number > last_seen
        )
