"""Plain HTTP and gRPC calls whose answers are read and dropped. Each returns its status."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import aiohttp
import grpc
from google.protobuf.message import Message

OK = "200"


class Sender:
    """Sends raw HTTP and gRPC requests, and counts the bytes of their answers."""

    def __init__(self, url: str, address: str) -> None:
        self.answer_bytes = 0
        self.last_error = ""
        self._url, self._address = url, address
        connector = aiohttp.TCPConnector(limit=0)
        self._http = aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(1800))
        self._grpc = grpc.aio.insecure_channel(address, [("grpc.max_receive_message_length", -1)])

    async def close(self) -> None:
        await self._http.close()
        await self._grpc.close()

    async def post(self, path: str, body: Any, method: str = "POST", **headers: str) -> str:
        data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()

        async def chunks() -> AsyncIterator[bytes]:
            for at in range(0, len(data), 2**18):
                yield data[at : at + 2**18]

        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers["Content-Length"] = str(len(data))
        async with self._http.request(method, path, data=chunks(), headers=headers) as response:
            tail = b""
            async for chunk in response.content.iter_any():
                self.answer_bytes += len(chunk)
                tail = (tail + chunk)[-1000:]
        if failed := b'{"error":' in tail:
            self.last_error = tail[tail.index(b'{"error":') :].decode(errors="replace")
        return "error event" if failed and response.ok else str(response.status)

    async def complete(self, prompt: Any, **fields: Any) -> str:
        return await self.post("/v1/completions", {"prompt": prompt, "max_tokens": 4} | fields)

    async def chat(self, *contents: Any, **fields: Any) -> str:
        messages = [{"role": "user", "content": content} for content in contents]
        return await self.post("/v1/chat/completions", {"messages": messages, "max_tokens": 4} | fields)

    async def call(self, method: str, message: Message | bytes, **options: Any) -> str:
        data = message if isinstance(message, bytes) else message.SerializeToString()
        start: Any = self._grpc.unary_stream(f"/kvbaton.v1.Inference/{method}")
        try:
            async for answer in start(data, **options):
                self.answer_bytes += len(answer)
        except grpc.aio.AioRpcError as error:
            self.last_error = error.details() or ""
            return error.code().name
        return OK

    async def open_session(self) -> str:
        async with self._http.post("/v1/sessions") as response:
            return (await response.json())["id"]

    async def stall(self, protocol: str, size: int, seconds: float) -> str:
        """Send all but the end of a body or message, and hang up after a while."""
        host, _, port = (
            self._url.removeprefix("http://") if protocol == "http" else self._address
        ).rpartition(":")
        reader, writer = await asyncio.open_connection(host, int(port))
        with suppress(TimeoutError, ConnectionError, asyncio.IncompleteReadError):
            async with asyncio.timeout(seconds):
                await (_stall_http if protocol == "http" else _stall_grpc)(reader, writer, size)
                await asyncio.sleep(seconds)
        writer.transport.abort()
        return "hung up"


async def _stall_http(_: asyncio.StreamReader, writer: asyncio.StreamWriter, size: int) -> None:
    writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n" % size)
    for _block in range(size // 2**16 - 1):
        writer.write(b" " * 2**16)
        await writer.drain()


async def _stall_grpc(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, size: int) -> None:
    """No gRPC client can stop inside a message, so this speaks HTTP/2 itself, and obeys its flow control."""
    data, headers, settings, ping, window_update = 0, 1, 4, 6, 8

    def send(kind: int, flags: int, stream: int, payload: bytes) -> None:
        writer.write(len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload)

    fields = {
        b":method": b"POST",
        b":scheme": b"http",
        b":path": b"/kvbaton.v1.Inference/Generate",
        b":authority": b"here",
        b"content-type": b"application/grpc",
        b"te": b"trailers",
    }
    writer.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    send(settings, 0, 0, b"")
    block = b"".join(
        bytes([0, len(name)]) + name + bytes([len(value)]) + value for name, value in fields.items()
    )
    send(headers, 4, 1, block)
    send(data, 0, 1, b"\0" + size.to_bytes(4))
    windows, left = [65530, 65530], size - 1  # of the connection and of the stream
    while left:
        if count := min(*windows, left, 16384):
            send(data, 0, 1, bytes(count))
            windows, left = [each - count for each in windows], left - count
            await writer.drain()
            continue
        head = await reader.readexactly(9)
        payload, kind, acknowledges = await reader.readexactly(int.from_bytes(head[:3])), head[3], head[4] & 1
        if kind == window_update:
            windows[head[8]] += int.from_bytes(payload)
        elif kind in (settings, ping) and not acknowledges:
            send(kind, 1, 0, payload if kind == ping else b"")
            for at in range(0, len(payload) if kind == settings else 0, 6):
                if payload[at + 1] == 4:  # the initial window of a stream
                    windows[1] += int.from_bytes(payload[at + 2 : at + 6]) - 65535
