"""One HTTP request on the wire: reading its body, and writing its response, within the server's budget."""

import asyncio
import gzip
import io
import zlib
from collections.abc import AsyncIterator, Callable, Iterable
from typing import Any, TypeVar

from aiohttp import web

from kvbaton.errors import RequestError

from ...admission.budget import Account, blocks
from ...admission.uploads import UploadPool, uploading
from ...protocol import limits
from ...protocol.request import invalid
from . import ignored, json_body
from .encoding import json_parts

T = TypeVar("T")
_FREE_BYTES = 2**17  # no more than a connection's buffer holds anyway
_USUAL_BYTES = 2**21
STALL_SECONDS = 2.0
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx collects the events before it passes them on
}


class UploadPools:
    """Memory for bodies that are arriving. The largest have a separate pool, so that they delay no usual one."""

    def __init__(self) -> None:
        self.usual = UploadPool(32 * _USUAL_BYTES, STALL_SECONDS)
        self.large = UploadPool(8 * limits.BODY_BYTES, STALL_SECONDS)
        self.inflating = asyncio.Semaphore(2)


class HttpExchange:
    """One HTTP request and its response."""

    def __init__(
        self, request: web.Request, pools: UploadPools, authorization: str, *, event_ids: bool
    ) -> None:
        self.request = request
        self.authorization = authorization
        self.event_ids = event_ids  # whether a stream may have `id:` lines
        self.account: Account  # is set once the key has been checked
        self.headers: dict[str, str] = {}  # for the response, or the error
        self.response: web.StreamResponse | None = None  # set once its headers have left
        self.partial_write = False  # a write was cut short, so no error can follow it
        # For a stream whose last events depend on what it has sent. It replaces the API's `error_event`.
        self.error_event: Callable[[RequestError, int], bytes] | None = None
        self._pools = pools

    async def read(self, parse: Callable[[bytes], T]) -> T:
        account, body = self.account, await self.read_bytes()
        body, parsed_bytes = await account.offload(json_body.measure, body)
        account.take(parsed_bytes)
        return await account.offload(parse, body)

    def response_headers(self) -> dict[str, str]:
        return self.headers | ignored.header()

    async def send(self, body: dict[str, Any]) -> web.StreamResponse:
        """Generators in the body become arrays. A large response is written while it is rendered."""
        parts = self.account.sliced(blocks(json_parts(body)))
        first, second = await anext(parts), await anext(parts, b"")
        if not second and len(first) <= _FREE_BYTES:
            return web.Response(body=first, headers=self.response_headers(), content_type="application/json")
        response = await self._begin({"Content-Type": "application/json"})
        await self._write(response, parts, first + second)
        await response.write_eof()
        return response

    async def send_events(self, events: bytes) -> None:
        """The headers leave only with the first event, so that an error until then has its own status."""
        response = await self._begin(_STREAM_HEADERS) if self.response is None else self.response
        self.partial_write = True
        await response.write(events)
        self.partial_write = False

    async def send_large_events(self, parts: Iterable[bytes]) -> None:
        """Render and write in time slices, so that other streams go on meanwhile."""
        response = await self._begin(_STREAM_HEADERS) if self.response is None else self.response
        await self._write(response, self.account.sliced(blocks(parts)))

    async def end_events(self, events: bytes) -> web.StreamResponse:
        response = await self._begin(_STREAM_HEADERS) if self.response is None else self.response
        self.partial_write = True
        await response.write_eof(events)
        self.partial_write = False
        return response

    async def _begin(self, headers: dict[str, str]) -> web.StreamResponse:
        response = self.response = web.StreamResponse(headers=headers | self.response_headers())
        await response.prepare(self.request)
        return response

    async def _write(
        self, response: web.StreamResponse, parts: AsyncIterator[bytes], first: bytes = b""
    ) -> None:
        self.partial_write = True
        if first:
            await response.write(first)
        async for part in parts:
            await response.write(part)
        self.partial_write = False

    async def read_bytes(self) -> bytes:
        request, account, pools = self.request, self.account, self._pools
        if (request.content_length or 0) > limits.BODY_BYTES:
            raise _too_large()
        if (encoding := request.headers.get("Content-Encoding", "").lower()) in ("br", "zstd"):
            raise invalid("Content-Encoding", f"must be gzip or deflate, not {encoding}")
        chunks, size = [], 0
        async with uploading() as upload:
            try:
                async for chunk in request.content.iter_any():
                    chunks.append(chunk)
                    upload.received(len(chunk))
                    if (size := size + len(chunk)) > limits.BODY_BYTES:
                        raise _too_large()
                    if size > max(_FREE_BYTES, upload.reserved):
                        estimate = _USUAL_BYTES if size <= _USUAL_BYTES else limits.BODY_BYTES
                        most = request.content_length or estimate
                        await upload.reserve(pools.usual if most <= _USUAL_BYTES else pools.large, most)
            except web.RequestPayloadError:
                raise invalid("Transfer-Encoding", "does not match the body") from None
            upload.stop_watching()
            account.admit_input(size)
            # Copying a usual body takes less time than handing it to a thread.
            run = account.step if size <= _USUAL_BYTES else account.offload
            body, chunks = await run(b"".join, chunks), []
        if encoding in ("gzip", "deflate"):
            async with pools.inflating:
                body = await asyncio.to_thread(_inflate, body, encoding)
                account.admit_input(len(body))
        return body


def _inflate(data: bytes, encoding: str) -> bytes:
    try:
        if encoding == "gzip":
            body = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.BODY_BYTES + 1)
        else:
            body = zlib.decompressobj().decompress(data, limits.BODY_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise invalid("Content-Encoding", "does not match the body") from None
    if len(body) > limits.BODY_BYTES:
        raise _too_large()
    return body


def _too_large() -> web.HTTPException:
    return web.HTTPRequestEntityTooLarge(limits.BODY_BYTES, 0)
