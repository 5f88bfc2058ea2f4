"""Calls to all workers at once, for the admin service."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc

from kvbaton.errors import RequestError, brief
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import WORKER_STATE_DRAINING, Member
from kvbaton.v1.scheduler_pb2 import ListMembersRequest, ListMembersResponse
from kvbaton.v1.worker_pb2 import DescribeRequest
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from ..dispatch.dispatcher import Dispatcher

CALL_SECONDS = 2.0


class FleetCalls:
    """Lists the workers, and calls an RPC on many of them concurrently."""

    def __init__(self, dispatcher: Dispatcher, mesh: Mesh) -> None:
        self.mesh = mesh
        self._dispatcher = dispatcher

    async def listed(self, stub: Any = None) -> ListMembersResponse:
        if stub := stub or self._dispatcher.scheduler.stub:
            try:
                return await stub.ListMembers(
                    ListMembersRequest(), metadata=self.mesh.metadata, timeout=CALL_SECONDS
                )
            except grpc.aio.AioRpcError:
                pass
        raise RequestError(grpc.StatusCode.UNAVAILABLE, "no scheduler can be reached")

    async def listed_by_all(self) -> list[ListMembersResponse]:
        """What each scheduler replica says."""
        return [await self.listed(stub) for stub in self._dispatcher.scheduler.all_stubs] or [
            await self.listed()
        ]

    async def ours(self, worker: str = "", *, draining: bool = False) -> list[Member]:
        """The workers of this API server's model as they describe themselves now, or only the one named."""
        model = self._dispatcher.identity.items()
        members = [each for each in (await self.listed()).members if model <= dict(each.fingerprint).items()]
        members = named(members, worker) if worker else members
        members = [each for each in members if draining or each.state != WORKER_STATE_DRAINING]
        if not members:
            raise RequestError(grpc.StatusCode.UNAVAILABLE, "no worker is there", retry_after=1)
        responses = await self.try_all(members, "Describe", DescribeRequest())
        return sorted(
            (
                listed if isinstance(reply, RequestError) else reply.member
                for listed, reply in zip(members, responses, strict=True)
            ),
            key=lambda member: member.peer.id,
        )

    async def call_all(
        self, members: Sequence[Member], method: str, request: Any, timeout: float | None = CALL_SECONDS
    ) -> list[Any]:
        """One response for each member. Once all have responded, raises the first error."""
        responses = await self.try_all(members, method, request, timeout)
        if errors := [reply for reply in responses if isinstance(reply, RequestError)]:
            raise errors[0]
        return responses

    async def try_all(
        self, members: Sequence[Member], method: str, request: Any, timeout: float | None = CALL_SECONDS
    ) -> list[Any]:
        """For each member, its response or a RequestError."""
        limit = asyncio.Semaphore(64 if timeout else len(members) + 1)

        async def call(member: Member) -> Any:
            async with limit, self.mesh.channel(member.peer.address) as channel:
                try:
                    return await getattr(WorkerStub(channel), method)(
                        request, metadata=self.mesh.metadata, timeout=timeout
                    )
                except grpc.aio.AioRpcError as error:
                    return error_of(member, error)

        return await asyncio.gather(*map(call, members))


def error_of(member: Member, failure: grpc.aio.AioRpcError) -> RequestError:
    error = RequestError.of_call(failure)
    code = grpc.StatusCode.UNAVAILABLE if error.code == grpc.StatusCode.DEADLINE_EXCEEDED else error.code
    return RequestError(code, f"{member.peer.id}: {error.message}", field=error.field)


def named(members: Sequence[Member], worker: str) -> list[Member]:
    if found := [member for member in members if member.peer.id == worker]:
        return found
    known = ", ".join(sorted(member.peer.id for member in members)[:20]) or "none"
    message = f"no worker is called {brief(worker)}; known: {known}"
    raise RequestError(grpc.StatusCode.NOT_FOUND, message, field="worker")
