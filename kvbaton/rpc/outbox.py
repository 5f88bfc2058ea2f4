"""Long-lived streams, which batch all that is added while the previous message is being sent."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import suppress
from typing import Any, Generic, TypeVar

import grpc

from .call_status import server_status
from .lifecycle import spawn
from .server import Mesh

M = TypeVar("M")


class Outbox(Generic[M]):
    """The sending half of a long-lived stream. All that is added while one message is sent goes into the next.

    Adding never waits, so a slow peer holds up nobody.
    """

    def __init__(self, new: Callable[[], M]) -> None:
        self._new = new
        self._draft: M | None = None
        self._ahead: deque[Iterable[M]] = deque()  # to send before the draft
        self._closed = False
        self._wake = asyncio.Event()

    @property
    def draft(self) -> M:
        """The next message. Fill it in before the next `await`."""
        if self._draft is None:
            self._draft = self._new()
            self._wake.set()
        return self._draft

    def send_lazily(self, messages: Iterable[M]) -> None:
        """Send these after all that has been added, and make each only when its turn comes."""
        if self._draft is not None:
            self._ahead.append([self._draft])
        self._ahead.append(messages)
        self._draft = None
        self._wake.set()

    def close(self) -> None:
        """End the stream after what has been added."""
        self._closed = True
        self._wake.set()

    async def __aiter__(self) -> AsyncIterator[M]:
        while self._ahead or self._draft is not None or not self._closed:
            if self._ahead:
                for message in self._ahead.popleft():
                    yield message
            elif self._draft is None:
                self._wake.clear()
                await self._wake.wait()
            else:
                message, self._draft = self._draft, None
                yield message

    async def exchange(self, method: Callable[..., Any], mesh: Mesh) -> AsyncGenerator[Any, None]:
        """Call a method that streams both ways: send this outbox, and yield the responses."""
        call = method(metadata=mesh.metadata)
        # Given a request iterator, gRPC would cancel the call on a failed write, and reading would then
        # raise CancelledError in place of the cause.
        writer = spawn(self._write(call))
        try:
            with server_status(call):
                async for response in call:
                    yield response
        finally:
            writer.cancel()
            call.cancel()

    async def _write(self, call: Any) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # the reading half reports it
            async for message in self:
                await call.write(message)
            await call.done_writing()

    async def answer(self, context: grpc.aio.ServicerContext, handle: Callable[[Any], None]) -> None:
        """Serve a method that streams both ways: pass each request to `handle`, and send this outbox."""
        writer = spawn(self.send(context))
        try:
            while (request := await context.read()) is not grpc.aio.EOF:
                handle(request)
        finally:
            writer.cancel()

    async def send(self, context: grpc.aio.ServicerContext) -> None:
        """Send this outbox as the responses of a call, for as long as the call lasts."""
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):
            async for message in self:
                await context.write(message)
