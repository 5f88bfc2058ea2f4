"""One gRPC call on the wire: reading its message, and writing its response, within the server's budget."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from kvbaton.errors import RequestError

from ...admission.budget import Account, blocks
from ...admission.shape import Shape
from ...admission.uploads import UploadPool, uploading
from ...protocol import limits

M = TypeVar("M", bound=Message)
T = TypeVar("T")
Context = grpc.aio.ServicerContext
STALL_SECONDS = 10.0
_INLINE_BLOCKS = 64


def upload_pool(messages: int) -> UploadPool:
    """gRPC hides a message until it is complete, so each reserves the maximum size and gets a long timeout."""
    return UploadPool(messages * limits.BODY_BYTES, STALL_SECONDS)


async def receive(context: Context, pool: UploadPool) -> bytes | None:
    """The call's next message, or None after its last."""
    async with uploading() as upload:
        await upload.reserve(pool, limits.BODY_BYTES)
        data = await context.read()
    return None if data is grpc.aio.EOF else data


async def receive_only(context: Context, pool: UploadPool) -> bytes:
    if (data := await receive(context, pool)) is None:
        raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, "the call has no message")
    return data


class GrpcExchange:
    """One gRPC call: its request message and its responses."""

    def __init__(self, context: Context, pool: UploadPool) -> None:
        self.account: Account  # is set once the key has been checked
        self.headers: dict[str, Any] = dict(tuple(context.invocation_metadata() or ()))
        self._context = context
        self._pool = pool

    async def read(self, kind: type[M], convert: Callable[[M, Shape], T]) -> T:
        """`convert` counts any JSON that it parses into the shape."""
        account, shape = self.account, Shape("the message")
        data = await receive_only(self._context, self._pool)
        account.admit_input(len(data))

        def parse() -> T:
            try:
                message = kind.FromString(data)
            except DecodeError:
                raise shape.refusal(f"is not a valid {kind.DESCRIPTOR.name}") from None
            return convert(message, shape)

        await account.offload(shape.add_message, data, kind.DESCRIPTOR)
        account.take(counted := shape.parsed_bytes)
        converted = await account.offload(parse)
        account.take(shape.parsed_bytes - counted)
        return converted

    async def send(self, message: Message) -> None:
        await self._write(message.SerializeToString())

    async def render(self, parts: Iterable[bytes]) -> list[bytes]:
        """`parts` are serialized fields. The account holds them, and gRPC's copy, until `send_rendered`."""
        rendered = []
        async for block in self.account.sliced(blocks(parts)):
            self.account.grow(2 * len(block))
            rendered.append(block)
        return rendered

    async def nested(self, field: int, rendered: list[bytes]) -> list[bytes]:
        """A rendered message as a field of another."""
        return await self.render([_varint(field << 3 | 2), _varint(sum(map(len, rendered)))]) + rendered

    async def send_rendered(self, rendered: list[bytes]) -> None:
        # A large join releases the GIL, so it is worth a thread.
        data = (
            b"".join(rendered)
            if len(rendered) < _INLINE_BLOCKS
            else await asyncio.to_thread(b"".join, rendered)
        )
        rendered.clear()
        await self._write(data)
        self.account.grow(-2 * len(data))

    async def _write(self, data: bytes) -> None:
        try:
            await self._context.write(data)
        except grpc.aio.InternalError as error:  # a write can fail before the cancellation arrives
            raise ConnectionResetError from error


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 127:
        digits.append(value & 127 | 128)
        value >>= 7
    return bytes([*digits, value])
