"""A client of the KV store's durable records. Any replica will do, since all use one database."""

import asyncio
import logging
from collections.abc import Callable, Iterable
from typing import Any

import grpc

from kvbaton.errors import RequestError
from kvbaton.rpc.server import Mesh
from kvbaton.v1.records_pb2 import ReadRequest, ReadResponse, WriteRequest, WriteResponse
from kvbaton.v1.records_pb2_grpc import RecordsStub

log = logging.getLogger(__name__)
CALL_SECONDS = 5.0
RETRY_SECONDS = 0.1


class Records:
    """Calls wait for up to `patience` seconds while no replica answers, and then raise RequestError.

    They do not wait if a replica says that waiting cannot help, as on a full disk. No error names a path or an address.
    """

    def __init__(self, mesh: Mesh, addresses: Callable[[], Iterable[str]], patience: float) -> None:
        self._mesh = mesh
        self._addresses = addresses
        self._patience = patience
        self._channels: dict[str, grpc.aio.Channel] = {}  # the one that answered last comes first

    async def read(self, request: ReadRequest) -> ReadResponse:
        return await self._call("Read", request)

    async def write(self, request: WriteRequest) -> WriteResponse:
        """If an answer is lost, a write that did happen is reported as not written. Read again and look."""
        return await self._call("Write", request)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    async def _call(self, method: str, request: object) -> Any:
        clock, reason = asyncio.get_running_loop().time, "no replica is known"
        deadline = clock() + self._patience
        while True:
            refusal = None
            for address, channel in self._replicas():
                try:
                    call = getattr(RecordsStub(channel), method)
                    response = await call(request, metadata=self._mesh.metadata, timeout=CALL_SECONDS)
                except grpc.aio.AioRpcError as error:
                    log.debug("the KV store at %s: %s", address, error.details())
                    reason = error.code().name
                    if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                        refusal = error.details()
                else:
                    self._channels = {address: channel} | self._channels
                    return response
            if refusal:
                message = f"the KV store cannot {method.lower()} a record: {refusal}"
                raise RequestError(grpc.StatusCode.UNAVAILABLE, message)
            if clock() >= deadline:
                message = f"the KV store's records cannot be reached: {reason}"
                raise RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=1)
            await asyncio.sleep(RETRY_SECONDS)

    def _replicas(self) -> list[tuple[str, grpc.aio.Channel]]:
        # A channel that is dropped closes once its last call has ended.
        listed = set(self._addresses())
        self._channels = {name: channel for name, channel in self._channels.items() if name in listed}
        for address in listed - self._channels.keys():
            self._channels[address] = self._mesh.channel(address)
        return list(self._channels.items())
