"""One HTTP request on the wire: reading its body, and writing its answer, within the server's budget."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from types import GeneratorType
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from .. import limits
from ..admission.budget import Account, blocks
from ..admission.uploads import Uploads
from ..request import brief, invalid
from . import json_body

T = TypeVar("T")
_FREE_BYTES = 2**17  # no more than a connection's buffer holds anyway
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx collects the events before it passes them on
}


class Exchange:
    def __init__(self, request: web.Request, uploads: Uploads) -> None:
        self.request = request
        self.account: Account  # is set once the key has been checked
        self.headers: dict[str, str] = {}  # for the answer, or the error
        self.response: web.StreamResponse | None = None  # set once its headers have left
        self.torn = False  # a write was cut short, so no error can follow it
        self._uploads = uploads

    async def read(self, parse: Callable[[bytes], T]) -> T:
        account, body = self.account, await self._receive()
        body, parsed_bytes = await account.offload(json_body.measure, body)
        account.take(parsed_bytes)
        return await account.offload(parse, body)

    async def send(self, body: dict[str, Any]) -> web.StreamResponse:
        """Generators in the body become arrays. A large answer is written while it is rendered."""
        parts = self.account.sliced(blocks(_json_parts(body)))
        first, second = await anext(parts), await anext(parts, b"")
        if not second and len(first) <= _FREE_BYTES:
            return web.Response(body=first, headers=self.headers, content_type="application/json")
        response = await self._begin({"Content-Type": "application/json"})
        await self._write(response, parts, first + second)
        await response.write_eof()
        return response

    async def send_event(self, body: dict[str, Any]) -> None:
        """The headers leave only with the first event, so that an error until then has its own status."""
        response = await self._begin(_STREAM_HEADERS) if self.response is None else self.response
        self.torn = True
        await response.write(event(body))
        self.torn = False

    async def send_large_event(self, body: dict[str, Any]) -> None:
        response = await self._begin(_STREAM_HEADERS) if self.response is None else self.response
        await self._write(response, self.account.sliced(blocks(_event_parts(body))))

    async def _begin(self, headers: dict[str, str]) -> web.StreamResponse:
        response = self.response = web.StreamResponse(headers=headers | self.headers)
        await response.prepare(self.request)
        return response

    async def _write(
        self, response: web.StreamResponse, parts: AsyncIterator[bytes], first: bytes = b""
    ) -> None:
        self.torn = True
        if first:
            await response.write(first)
        async for part in parts:
            await response.write(part)
        self.torn = False

    async def _receive(self) -> bytes:
        request, account = self.request, self.account
        if (request.content_length or 0) > limits.BODY_BYTES:
            raise _too_large()
        encoding = request.headers.get("Content-Encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise invalid("Content-Encoding", f"must be gzip or deflate, not {brief(encoding)}")
        most = request.content_length if encoding == "identity" else None
        chunks, size = [], 0
        async with self._uploads.open() as upload:
            try:
                async for chunk in request.content.iter_any():
                    chunks.append(chunk)
                    upload.received(len(chunk))
                    if (size := size + len(chunk)) > limits.BODY_BYTES:
                        raise _too_large()
                    if size > _FREE_BYTES and not upload.reserved:
                        await upload.reserve(most or limits.BODY_BYTES)
            except web.RequestPayloadError:
                raise invalid("Transfer-Encoding", "does not match the body") from None
            upload.arrived()
            account.admit_input(size)
            body, chunks = await account.offload(b"".join, chunks), []
            if encoding != "identity":
                if not upload.reserved:
                    await upload.reserve(limits.BODY_BYTES)
                upload.arrived()
                body = await asyncio.to_thread(_inflate, body)
                account.admit_input(len(body))
        return body


def event(body: dict[str, Any]) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(body, enc_hook=list)


def _event_parts(body: dict[str, Any]) -> Iterator[bytes]:
    yield b"data: "
    yield from _json_parts(body)
    yield b"\n\n"


def _json_parts(value: Any) -> Iterator[bytes]:
    if not isinstance(value, GeneratorType):
        try:
            yield msgspec.json.encode(value)
            return
        except TypeError:  # it holds a generator
            if not isinstance(value, dict | list):
                raise
    keyed = isinstance(value, dict)
    items: Iterable[Any] = value
    yield b"{" if keyed else b"["
    for index, item in enumerate(items):
        yield b"," * bool(index) + (msgspec.json.encode(item) + b":" if keyed else b"")
        yield from _json_parts(value[item] if keyed else item)
    yield b"}" if keyed else b"]"


def _inflate(data: bytes) -> bytes:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # with the header of gzip or of zlib
    try:
        body = inflater.decompress(data, limits.BODY_BYTES + 1)
    except zlib.error:
        body = b""
    if len(body) > limits.BODY_BYTES:
        raise _too_large()
    if not inflater.eof or inflater.unused_data:
        raise invalid("Content-Encoding", "does not match the body")
    return body


def _too_large() -> web.HTTPException:
    return web.HTTPRequestEntityTooLarge(limits.BODY_BYTES, 0)
