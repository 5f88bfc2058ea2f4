"""The Worker gRPC service."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing
from typing import Any, cast

import grpc

from kvbaton.rpc.lifecycle import crash, to_the_end
from kvbaton.rpc.server import refusing
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.mesh_pb2 import WORKER_STATE_DRAINING

from .admin.reconciler import Reconciler
from .engine.colocation import IDLE_SECONDS
from .engine.engine import Engine
from .kv_tiers.lender import Lender
from .kv_transfer.peers import Peers
from .kv_transfer.sender import KVSender
from .kv_transfer.transport import stream_pages
from .server.connections import Connections
from .server.heartbeat import Heartbeat
from .server.responses import SplittingContext
from .server.role import RoleControl

Context = grpc.aio.ServicerContext


class WorkerService:
    """Answers the calls of API servers and of other workers."""

    def __init__(
        self,
        engine: Engine,
        connections: Connections,
        heartbeat: Heartbeat,
        peers: Peers,
        sender: KVSender,
        lender: Lender,
        reconciler: Reconciler,
        role: RoleControl,
        leave: asyncio.Event,
    ) -> None:
        self._engine, self._connections, self._heartbeat = engine, connections, heartbeat
        self._peers, self._sender, self._lender = peers, sender, lender
        self._reconciler, self._role, self._leave = reconciler, role, leave

    async def drain(self, timeout: float) -> bool:
        """Take no new task, and ask API servers to migrate the others. Returns False if some are left in the end."""
        self._reconciler.drain()
        for connection in self._connections.open:
            connection.outbox.draft.leaving = True
        return await self._connections.changed.until(lambda: not self._connections.tasks, timeout)

    async def Work(self, _: Any, context: Context) -> None:
        with self._connections.connect() as connection:
            # This also sends a first response, which tells the API server that the stream is open.
            connection.outbox.draft.leaving = self._heartbeat.member.state == WORKER_STATE_DRAINING
            await connection.outbox.answer(cast(Context, SplittingContext(context)), connection.handle)

    async def Recall(self, request: pb.RecallRequest, context: Context) -> pb.RecallResponse:
        return pb.RecallResponse(outputs=self._connections.outputs.recall(set(request.keys)))

    async def Connect(self, request: pb.ConnectRequest, context: Context) -> None:
        if request.incarnation != self._heartbeat.member.peer.incarnation:
            await context.abort(grpc.StatusCode.NOT_FOUND, "it has restarted")
        if self._peers.withdrawn:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it has released its pool")
        await self._peers.serve_link(context.write)

    async def ReadPages(
        self, request: pb.ReadPagesRequest, context: Context
    ) -> AsyncIterator[pb.ReadPagesResponse]:
        if not self._peers.offer.grpc:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it has --transport ucx")
        if self._peers.withdrawn or not self._sender.may_read(request.room, request.pages):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no lease covers these pages")
        rank_pools, spans = self._peers.rank_pools, [(span.offset, span.length) for span in request.spans]
        if request.rank >= len(rank_pools) or any(
            sum(span) > rank_pools[request.rank].pool.page_bytes for span in spans
        ):
            await context.abort(
                grpc.StatusCode.OUT_OF_RANGE, "it has no such rank, or no such bytes in a page"
            )
        try:
            async for message in stream_pages(
                rank_pools[request.rank].pool, list(request.pages), spans or None
            ):
                yield message
        except Exception as error:  # a pool that cannot be read will not recover
            crash(error)

    async def Lend(self, _: Any, context: Context) -> None:
        await self._lender.lend(context)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        await self._peers.probed(timeout=0.5)
        in_use = {task.start.adapter for task in self._connections.tasks if task.start.adapter}
        return pb.DescribeResponse(member=self._heartbeat.refresh(), adapters_in_use=in_use)

    async def WatchSteps(self, _: pb.WatchStepsRequest, context: Context) -> None:
        engine, changed = self._engine, self._connections.changed
        while True:
            await changed.until(lambda: engine.busy_since)
            await context.write(pb.WatchStepsResponse(busy=True))
            while await changed.until(lambda: engine.busy_since, IDLE_SECONDS):
                await changed.until(lambda: not engine.busy_since)
            await context.write(pb.WatchStepsResponse(busy=False))

    async def Flush(self, request: pb.FlushRequest, context: Context) -> pb.FlushResponse:
        return pb.FlushResponse(pages=await self._reconciler.tiers.flush(request.flush))

    async def Leave(self, request: pb.LeaveRequest, context: Context) -> pb.LeaveResponse:
        self._leave.set()
        return pb.LeaveResponse()

    @refusing
    async def SetRole(self, request: pb.SetRoleRequest, context: Context) -> pb.SetRoleResponse:
        self._role.change(request)
        return pb.SetRoleResponse()

    @refusing
    async def Sync(self, request: pb.SyncRequest, context: Context) -> pb.SyncResponse:
        await to_the_end(self._reconciler.sync(request))
        return pb.SyncResponse()

    @refusing
    async def Stage(self, messages: AsyncIterable[pb.StageRequest], context: Context) -> pb.StageResponse:
        staged = await self._reconciler.weights.sources.stage(messages)
        return pb.StageResponse(identity=staged.identity, complete=staged.complete)

    @refusing
    async def ReadWeights(self, request: pb.ReadWeightsRequest, context: Context) -> None:
        async with aclosing(self._reconciler.weights.read(request.name, request.update)) as parts:
            async for part in parts:
                await context.write(part)

    @refusing
    async def SetMemory(self, request: pb.SetMemoryRequest, context: Context) -> pb.SetMemoryResponse:
        await to_the_end(self._reconciler.memory.change(request.tags, release=request.release))
        return pb.SetMemoryResponse()
