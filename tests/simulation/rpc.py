"""What the product uses of `grpc.aio`, on the simulated network. The generated stubs run on it unchanged."""

import asyncio
import inspect
from collections import deque
from functools import partial

from grpc import StatusCode
from grpc.aio import EOF, AbortError, AioRpcError, InternalError, Metadata, UsageError

from .network import End, Timeouts


class _Inbox:
    """The messages that have come for one side of a call."""

    def __init__(self, process):
        self._process, self._messages, self._waiter = process, deque(), None
        self._ended = False

    def _put(self, data):
        self._messages.append(data)
        self._wake()

    def _end_input(self):
        self._ended = True
        self._wake()

    def _wake(self):
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _changed(self):
        self._waiter = self._process.create_future()
        return self._waiter


class Call(_Inbox):
    """The client's side. As in gRPC, reading from a call that was cancelled raises CancelledError."""

    def __init__(self, channel, path, serialize, parse, request=None, *, metadata=(), timeout=None):
        super().__init__(channel.process)
        self._serialize, self._parse = serialize, parse
        self._code, self._details, self._cancelled, self._callbacks = None, "", False, []
        self._end = channel.connection()
        if not self._end.open:
            self._process.call_soon(self.lose, "failed to connect")
        self._end.calls[self] = None
        self._context = Context(self)
        self._end.send(self._context.start, self._end, path, None if request is None else serialize(request))
        if timeout is not None:
            self._process.call_later(timeout, self._give_up, StatusCode.DEADLINE_EXCEEDED)

    async def read(self):
        try:
            while not (self._messages or self._ended):
                await self._changed()
        except asyncio.CancelledError:
            self.cancel()
            raise
        if self._cancelled:
            raise asyncio.CancelledError
        if self._messages:
            return self._parse(self._messages.popleft())
        if self._code is not StatusCode.OK:
            raise self._error()
        return EOF

    def __await__(self):
        return self.read().__await__()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (message := await self.read()) is EOF:
            raise StopAsyncIteration
        return message

    async def write(self, message):
        if self._ended:
            raise asyncio.InvalidStateError("the call has ended")
        self._end.send(self._context._put, self._serialize(message))
        await self._end.written()
        if self._ended and not self._cancelled:  # see kvbaton/rpc/call_status.py
            self._code, self._details = StatusCode.INTERNAL, "Internal error from Core"
            raise self._error()

    async def done_writing(self):
        self._end.send(self._context._end_input)

    def cancel(self):
        self._cancelled |= not self._ended
        self._give_up(StatusCode.CANCELLED)

    def add_done_callback(self, callback):
        self._callbacks.append(callback)

    async def code(self):
        return self._code

    async def details(self):
        return self._details

    async def initial_metadata(self):
        return Metadata()

    trailing_metadata = initial_metadata

    def lose(self, reason):
        self.finish(StatusCode.UNAVAILABLE, reason)

    def finish(self, code, details):
        if not self._ended:
            self._code, self._details = code, details
            del self._end.calls[self]
            self._end_input()
            for callback in self._callbacks:
                callback(self)

    def _error(self):
        return AioRpcError(self._code, Metadata(), Metadata(), self._details)

    def _give_up(self, code):
        if not self._ended:
            self._end.send(self._context.lose, code.name)
            self.finish(code, code.name)


class Context(_Inbox):
    """The server's side of a call."""

    def __init__(self, call):
        super().__init__(None)
        self._call, self._task = call, None
        self._status = StatusCode.OK, ""

    def start(self, client_end, path, request):
        end = self._end = client_end.peer
        self._process, server = end.process, end.server
        if server.stopping:
            end.send(self._call.lose, "the server is shutting down")
            return
        self._handler = server.handlers[path]
        end.calls[self] = None
        server.calls[self] = self._task = self._process.create_task(self._serve(request))
        self._task.add_done_callback(self._finish)

    async def read(self):
        while not (self._messages or self._ended):
            await self._changed()
        return self._handler.request_deserializer(self._messages.popleft()) if self._messages else EOF

    async def write(self, message):
        if self in self._end.calls:
            self._end.send(self._call._put, self._handler.response_serializer(message))
            await self._end.written()
        if self not in self._end.calls:
            raise InternalError("the call has ended")

    async def abort(self, code, details, trailing_metadata=()):
        self._status = code, details
        raise AbortError

    def set_code(self, code):
        self._status = code, ""

    def lose(self, reason):
        """gRPC cancels the handler, which may first have seen the end of its input."""
        if self._task and self._end.calls.pop(self, True) is None:
            self._end_input()
            self._process.call_later(self._process.world.rng.choice([0, 0.001]), self._task.cancel)

    async def _serve(self, request):
        handler = self._handler
        method = handler.unary_unary or handler.unary_stream or handler.stream_stream
        answer = method(None if request is None else handler.request_deserializer(request), self)
        if inspect.isasyncgen(answer):
            async for message in answer:
                await self.write(message)
        elif (message := await answer) is not None:
            await self.write(message)

    def _finish(self, task):
        del self._end.server.calls[self]
        if task.cancelled():
            self._status = StatusCode.CANCELLED, "the handler was cancelled"
        elif task.exception() and not isinstance(task.exception(), AbortError | InternalError):
            task.result()
        if self._end.calls.pop(self, True) is None:
            self._end.send(self._call.finish, *self._status)


class Channel:
    """It has one connection at a time. For a while after a failure to connect, its calls fail at once."""

    def __init__(self, network, address, options):
        self.process = asyncio.get_running_loop()
        self._network, self._address, self._timeouts = network, address, Timeouts.of(options)
        self._end, self._retry_at, self._closed = None, 0.0, False

    def connection(self):
        if self._closed:
            raise UsageError("Channel is closed.")
        end, world = self._end, self._network.world
        if end is None or (not end.open and (end.established or world.now >= self._retry_at)):
            self._end = End(self._network, self.process, self._timeouts)
            self._end.connect(self._address)
            self._retry_at = world.now + self._timeouts.backoff * world.rng.random()
        return self._end

    def _method(self, path, request_serializer, response_deserializer, **_):
        return partial(Call, self, path, request_serializer, response_deserializer)

    unary_unary = unary_stream = stream_unary = stream_stream = _method

    async def channel_ready(self):
        pause = 0.001
        while not self.connection().established:
            await asyncio.sleep(pause := min(2 * pause, 0.1))

    async def close(self):
        self._closed = True
        if self._end:
            for call in list(self._end.calls):
                call.cancel()
            self._end.close("the channel is closed")

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.close()


class Server:
    def __init__(self, network, options, interceptors):
        self.process, self.timeouts = asyncio.get_running_loop(), Timeouts.of(options)
        self.handlers, self.calls, self.stopping = {}, {}, False
        self._network, self._address = network, None

    def add_generic_rpc_handlers(self, handlers):
        """The stubs register each method in the other way too."""

    def add_registered_method_handlers(self, service, handlers):
        self.handlers |= {f"/{service}/{name}": handler for name, handler in handlers.items()}

    def add_insecure_port(self, address):
        self._address = address

    async def start(self):
        self._network.servers[self._address] = self
        self.process.on_exit[self._stop_listening] = None

    async def stop(self, grace):
        self._stop_listening()
        if grace and self.calls:
            await asyncio.wait(self.calls.values(), timeout=grace)
        for end in [each for each in self._network.ends if each.server is self]:
            end.close("the server has stopped")
        if self.calls:
            await asyncio.wait(self.calls.values())

    def _stop_listening(self):
        if not self.stopping:
            self.stopping = True
            self._network.servers.pop(self._address, None)
