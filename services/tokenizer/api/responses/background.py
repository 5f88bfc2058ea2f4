"""Responses that outlive their HTTP request. Their record is all that connects them to clients and other servers."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping

import grpc

from kvbaton.errors import RequestError
from kvbaton.rpc.lifecycle import spawn

from ...admission.budget import Account
from ...frontend import Frontend
from ...outputs.merge import CallOutputs
from ..refusals import as_request_error
from . import store as stores
from .builder import Response, ResponseBuilder, lifecycle_event
from .conversation import Conversation
from .record import attempts
from .store import ResponseStore, Stored

log = logging.getLogger(__name__)
POLL_SECONDS = 0.25
_BLOCKS_AT_ONCE = 8
_EVENT_END = b"\n\n"


class BackgroundResponse:
    """Generates one response in a task and an account of its own."""

    _stored: Stored
    _account: Account

    def __init__(
        self, frontend: Frontend, store: ResponseStore, conversation: Conversation, builder: ResponseBuilder
    ) -> None:
        self._frontend = frontend
        self._store = store
        self._conversation = conversation
        self._builder = builder
        self._started = asyncio.get_running_loop().create_future()
        self._events = bytearray()
        self._block = b""  # events that are being written; a write that failed is repeated with the same ones

    async def start(self, headers: Mapping[str, str], caller: Account) -> None:
        """Returns once it is stored as in progress, and raises if it is refused. It takes over `caller`'s memory."""
        task = spawn(self._run(headers, caller))
        try:
            await self._started
        except asyncio.CancelledError:  # nobody will learn its id
            task.cancel()
            raise

    async def _run(self, headers: Mapping[str, str], caller: Account) -> None:
        conversation, builder = self._conversation, self._builder
        try:
            async with self._frontend.budget.account() as self._account:
                self._account.input_bytes, used = caller.input_bytes, caller.used
                caller.grow(-used)
                self._account.take(used)
                call = self._frontend.generate([conversation.request], headers, self._account, patient=True)
                async with call as outputs:
                    self._stored = await self._store.create(
                        builder.response,
                        conversation.history,
                        conversation.added,
                        self._account,
                        streams=builder.streams,
                    )
                    self._started.set_result(None)
                    try:
                        await self._generate(outputs)
                    except RequestError as error:
                        builder.fail(error)
                    await self._end()  # inside the block, so that a server that drains waits for it
        except Exception as error:
            if not self._started.done():
                self._started.set_exception(error)
            elif not self._started.cancelled():
                builder.fail(as_request_error(error))
                await self._end()

    async def _generate(self, outputs: CallOutputs) -> None:
        self._collect_events()
        watching = spawn(self._watch(outputs))
        try:
            async for delta in outputs:
                await self._account.step(self._builder.add, delta, self._account)
                self._collect_events()
        finally:
            watching.cancel()

    def _collect_events(self) -> None:
        events = self._builder.take_events()
        self._account.grow(len(events))
        self._events += events

    async def _watch(self, outputs: CallOutputs) -> None:
        """Write events and signs of life, until the response is cancelled or deleted. Then stop its generation."""
        renewal, renewed, wanted = min(self._store.ttl, stores.ORPHAN_SECONDS) / 4, time.monotonic(), True
        while wanted:
            await asyncio.sleep(min(POLL_SECONDS, renewal))
            try:
                if due := time.monotonic() - renewed >= renewal:
                    await self._store.renew(self._stored)
                    renewed = time.monotonic()
                if due or self._block or self._events:
                    wanted = await self._write()
                else:
                    wanted = (await self._store.peek(self._stored.id)).state.running
            except RequestError as error:  # an outage of the store stops no generation
                wanted = error.code != grpc.StatusCode.NOT_FOUND
            except grpc.aio.UsageError:  # the process is shutting down
                return
        for processor in outputs.processors:
            processor.abort()

    async def _end(self) -> None:
        self._collect_events()
        try:
            if self._block and not await self._write():
                return
            if (await self._store.peek(self._stored.id)).state.running:
                await self._store.renew(self._stored)
                await self._write(self._builder.response)
        except grpc.aio.UsageError:
            log.warning("a background response is lost, since the server is stopping")
        except RequestError as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                log.warning("a background response is lost, and will read as failed: %s", error.message)

    async def _write(self, response: Response | None = None) -> bool:
        """Returns whether the response was still in progress."""
        if not self._block:
            self._block, self._events = bytes(self._events), bytearray()
        async for _ in attempts():
            if await self._store.update(self._stored, response, self._block):
                break
            current = await self._store.peek(self._stored.id)
            if not current.state.running:
                return False
            self._stored.version = current.version  # an earlier write of ours, which seemed to fail
        self._account.grow(-len(self._block))
        self._block = b""
        return True


class EventReader:
    """Reads the events of a background response from its record, as they come."""

    def __init__(self, store: ResponseStore, account: Account) -> None:
        self.number = 0  # of the next event
        self._store = store
        self._account = account

    async def after(self, last_seen: int, stored: Stored) -> AsyncIterator[bytes]:
        """Gives empty bytes for each look that finds nothing new."""
        blocks = 0
        while True:
            wanted = range(blocks, min(stored.state.blocks or 0, blocks + _BLOCKS_AT_ONCE))
            if wanted:
                blocks = wanted.stop
                data = b"".join(await self._store.events(stored, wanted))
                self._account.grow(len(data))
                events = data.split(_EVENT_END)[:-1]
                unseen = events[max(0, last_seen + 1 - self.number) :]
                self.number += len(events)
                yield b"".join(event + _EVENT_END for event in unseen)
                self._account.grow(-len(data))
            elif stored.state.running:
                yield b""
                await asyncio.sleep(POLL_SECONDS)
                stored = await self._store.find(stored.id)
            else:
                break
        if self.number > last_seen:
            yield lifecycle_event(await self._store.response(stored, self._account), self.number)
