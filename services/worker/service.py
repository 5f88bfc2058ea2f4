"""The Worker gRPC service: turns orders into tasks, and serves peers."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc

from kvbaton.lifecycle import crash, spawn, wait_for
from kvbaton.rpc import Outbox
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.mesh_pb2 import WORKER_STATE_DRAINING, WORKER_STATE_READY

from .batching.admission import Obstacle
from .handoff.peers import Peers
from .handoff.transport import Pool, stream_pages
from .report import Report
from .task import Task, Workshop

SWEEP_SECONDS = 0.5
Context = grpc.aio.ServicerContext


class Session:
    """The tasks of one tokenizer."""

    def __init__(self, shop: Workshop, report: Report) -> None:
        self.outbox = Outbox(pb.WorkResponse)
        self.tasks: dict[int, tuple[Task, asyncio.Task[None]]] = {}
        self._shop = shop
        self._report = report

    def obey(self, request: pb.WorkRequest) -> None:
        for order in request.orders:
            if order.HasField("start"):
                self._start(order.task, order.start)
            elif order.task in self.tasks:  # if not, its ending is on the way
                task, running = self.tasks[order.task]
                if order.abort:
                    running.cancel()
                else:
                    task.migrate(order.migrate)

    def abort_all(self) -> None:
        for _, running in self.tasks.values():
            running.cancel()

    def turn_away_the_stuck(self) -> None:
        """Give back tasks that could wait here for ever, and with them the queue behind them."""
        for number, (task, running) in self.tasks.items():
            if not running.cancelling() and (ending := self._obstructed(number, task)):
                running.cancel()
                self.outbox.draft.endings.append(ending)

    def _obstructed(self, number: int, task: Task) -> pb.Ending | None:
        planner = self._shop.engine.planner
        if not (planner.quarantined or task.sequence.receives) or not (
            obstacle := planner.obstacle(task.sequence)
        ):
            return None
        outcome = pb.OUTCOME_NO_HANDOFF if obstacle is Obstacle.LONG_NEIGHBOUR else pb.OUTCOME_REFUSED
        return pb.Ending(task=number, outcome=outcome, detail=f"{self._shop.worker_id} {obstacle.value}")

    def _start(self, number: int, start: pb.Start) -> None:
        task = Task(number, start, self._shop, self.outbox)
        sequence, member = task.sequence, self._report.member
        if reason := self._refusal(task, start):
            self.outbox.draft.endings.add(
                task=number, outcome=pb.OUTCOME_REFUSED, detail=f"{member.peer.id} {reason}"
            )
            return
        if ending := self._obstructed(number, task):
            self.outbox.draft.endings.append(ending)
            return
        if start.max_uncached_tokens:
            path = self._shop.engine.planner.cache.match(sequence.salt, sequence.reusable)
            if len(sequence.tokens) - len(path) * member.page_size > start.max_uncached_tokens:
                self.outbox.draft.endings.add(task=number, outcome=pb.OUTCOME_NEEDS_PREFILL)
                return
        running = spawn(task.run())
        self.tasks[number] = (task, running)
        running.add_done_callback(lambda _: self.tasks.pop(number))

    def _refusal(self, task: Task, start: pb.Start) -> str | None:
        member, sequence = self._report.member, task.sequence
        if start.incarnation != member.peer.incarnation:
            return "has restarted"
        if member.state != WORKER_STATE_READY:
            return "is not taking requests"
        if not 0 < len(sequence.tokens) < sequence.end <= member.max_length:
            return f"holds sequences of up to {member.max_length} tokens, not {sequence.end}"
        return None


class WorkerService:
    def __init__(
        self, shop: Workshop, report: Report, peers: Peers, pool: Pool, leave: asyncio.Event
    ) -> None:
        self._shop = shop
        self._report = report
        self._peers = peers
        self._pool = pool
        self._leave = leave
        self._sessions: set[Session] = set()

    async def drain(self, timeout: float) -> bool:
        """Take no new task, and ask tokenizers to move the others. Returns False if some are left in the end."""
        self._report.set_state(WORKER_STATE_DRAINING)
        for session in self._sessions:
            session.outbox.draft.leaving = True
        return await wait_for(lambda: not any(each.tasks for each in self._sessions), timeout)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            for session in self._sessions:
                session.turn_away_the_stuck()

    async def Work(self, _: Any, context: Context) -> None:
        session = Session(self._shop, self._report)
        self._sessions.add(session)
        session.outbox.draft.leaving = self._report.member.state == WORKER_STATE_DRAINING  # also a greeting
        try:
            await session.outbox.answer(context, session.obey)
        finally:
            session.abort_all()
            self._sessions.discard(session)

    async def Connect(self, request: pb.ConnectRequest, context: Context) -> None:
        if request.incarnation != self._report.member.peer.incarnation:
            await context.abort(grpc.StatusCode.NOT_FOUND, "it has restarted")
        await context.write(self._peers.offer)
        await asyncio.Event().wait()

    async def ReadPages(
        self, request: pb.ReadPagesRequest, context: Context
    ) -> AsyncIterator[pb.ReadPagesResponse]:
        if not self._peers.offer.grpc:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it has --transport ucx")
        if not self._shop.exchange.may_read(request.room, request.pages):
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "no lease covers these pages")
        try:
            async for message in stream_pages(self._pool, list(request.pages)):
                yield message
        except Exception as error:  # a pool that cannot be read will not get better
            crash(error)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        await self._peers.probed(timeout=0.5)
        return pb.DescribeResponse(member=self._report.refresh())

    async def Flush(self, request: pb.FlushRequest, context: Context) -> pb.FlushResponse:
        self._report.flushes += 1
        return pb.FlushResponse(pages=self._shop.engine.planner.cache.flush())

    async def Leave(self, request: pb.LeaveRequest, context: Context) -> pb.LeaveResponse:
        self._leave.set()
        return pb.LeaveResponse()
