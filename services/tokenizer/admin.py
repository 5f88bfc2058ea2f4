"""The Admin gRPC service. It asks the workers themselves, so that what it says is current."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from kvbaton.advice import fleet_warnings
from kvbaton.fingerprint import differences
from kvbaton.rpc import Mesh
from kvbaton.v1 import admin_pb2 as pb
from kvbaton.v1 import worker_pb2
from kvbaton.v1.mesh_pb2 import Member, Role, WorkerState
from kvbaton.v1.scheduler_pb2 import ListMembersRequest, ListMembersResponse
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from .dispatch import Dispatcher

CALL_SECONDS = 2.0
Context = grpc.aio.ServicerContext


class AdminService:
    def __init__(self, dispatcher: Dispatcher, mesh: Mesh) -> None:
        self._dispatcher = dispatcher
        self._mesh = mesh

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        listed = await self._list(context)
        members = sorted(listed.members, key=lambda member: member.peer.id)
        answers = await self._call_all(members, lambda stub: stub.Describe, worker_pb2.DescribeRequest())
        response = pb.StatusResponse(queued=listed.queued, warnings=fleet_warnings(members))
        ours = self._dispatcher.identity
        for member, answer in zip(members, answers, strict=True):
            alive = answer is not None and answer.member.peer == member.peer
            response.workers.append(_status(answer.member if alive else member, alive))
            if different := differences({name: member.fingerprint.get(name, "") for name in ours}, ours):
                response.warnings.append(
                    f"{member.peer.id} and this tokenizer have different models: {different}"
                )
        return response

    async def FlushCache(self, request: pb.FlushCacheRequest, context: Context) -> pb.FlushCacheResponse:
        members = list((await self._list(context)).members)
        answers = await self._call_all(members, lambda stub: stub.Flush, worker_pb2.FlushRequest())
        if missed := [
            member.peer.id for member, answer in zip(members, answers, strict=True) if answer is None
        ]:
            await context.abort(
                grpc.StatusCode.UNAVAILABLE, f"not flushed, for lack of an answer: {', '.join(missed)}"
            )
        return pb.FlushCacheResponse(pages=sum(answer.pages for answer in answers))

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        members = (await self._list(context)).members
        named = [member for member in members if member.peer.id == request.worker]
        if not named:
            known = ", ".join(sorted(member.peer.id for member in members)[:20]) or "none"
            await context.abort(
                grpc.StatusCode.NOT_FOUND, f"no worker is called {request.worker[:100]!r}; known: {known}"
            )
        if all(
            answer is None
            for answer in await self._call_all(named, lambda stub: stub.Leave, worker_pb2.LeaveRequest())
        ):
            await context.abort(grpc.StatusCode.UNAVAILABLE, f"{request.worker} does not answer")
        return pb.DrainResponse()

    async def _list(self, context: Context) -> ListMembersResponse:
        if stub := self._dispatcher.scheduler.stub:
            try:
                return await stub.ListMembers(
                    ListMembersRequest(), metadata=self._mesh.metadata, timeout=CALL_SECONDS
                )
            except grpc.aio.AioRpcError:
                pass
        await context.abort(grpc.StatusCode.UNAVAILABLE, "no scheduler can be reached")

    async def _call_all(
        self,
        members: list[Member],
        method: Callable[[WorkerStub], Callable[..., Awaitable[Any]]],
        request: Any,
    ) -> list[Any]:
        """One answer for each member; None where there was none."""
        limit = asyncio.Semaphore(64)

        async def call(member: Member) -> Any:
            async with limit, self._mesh.channel(member.peer.address) as channel:
                try:
                    return await method(WorkerStub(channel))(
                        request, metadata=self._mesh.metadata, timeout=CALL_SECONDS
                    )
                except grpc.aio.AioRpcError:
                    return None

        return await asyncio.gather(*map(call, members))


def _status(member: Member, alive: bool) -> pb.WorkerStatus:
    load = member.load
    return pb.WorkerStatus(
        id=member.peer.id,
        role=Role.Name(member.role).removeprefix("ROLE_").lower(),
        pid=member.pid,
        state=WorkerState.Name(member.state).removeprefix("WORKER_STATE_").lower()
        if alive
        else "unreachable",
        transport=member.transport,
        running=load.running,
        waiting=load.waiting,
        pages=member.pages,
        pages_held=load.pages_held,
        pages_cached=load.pages_cached,
        pages_quarantined=load.pages_quarantined,
        pages_received=load.pages_received,
        retractions=load.retractions,
        address=member.peer.address,
        metrics_address=member.metrics_address,
        fingerprint=member.fingerprint,
    )
