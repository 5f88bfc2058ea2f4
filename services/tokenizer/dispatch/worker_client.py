"""The API server's gRPC streams to workers: one for each worker in use."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple, Protocol

import grpc

from kvbaton.rpc.lifecycle import spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1 import worker_pb2
from kvbaton.v1.mesh_pb2 import Peer, Room
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from .media import SentMedia

log = logging.getLogger(__name__)
AVOID_SECONDS = 3.0  # the scheduler may list a worker for a moment after it has failed
RECALL_SECONDS = 2.0


class TaskListener(Protocol):
    """Receives a task's output and its finish."""

    def on_token(self, position: int, token: int) -> None: ...
    def on_logprobs(self, logprobs: worker_pb2.PositionLogprobs) -> None: ...
    def on_usage(self, usage: worker_pb2.Usage) -> None: ...
    def on_finish(self, task: "RemoteTask", finish: worker_pb2.Finish) -> None: ...
    def on_draining(self) -> None: ...


class RemoteTask:
    """A task on a worker. Its listener gets no calls after it has finished or been aborted."""

    def __init__(self, worker: "WorkerClient", number: int) -> None:
        self.worker = worker
        self._number = number

    def migrate(self, room: Room) -> None:
        self.worker.outbox.draft.commands.add(task=self._number, migrate=room)

    def abort(self) -> None:
        if self.worker.tasks.pop(self._number, None):
            self.worker.outbox.draft.commands.add(task=self._number, abort=True)


class WorkerClient:
    """The stream to one worker, and the tasks that run there."""

    def __init__(self, peer: Peer, media_bytes: int = 0) -> None:
        self.peer = peer
        self.outbox = Outbox(worker_pb2.WorkRequest)
        self.media = SentMedia(self.outbox, media_bytes)
        self.tasks: dict[int, tuple[RemoteTask, TaskListener]] = {}
        self.responded = False
        self.draining = False
        self._numbers = count(1)

    def start(self, start: worker_pb2.Start, listener: TaskListener) -> RemoteTask:
        number = next(self._numbers)
        command = self.outbox.draft.commands.add(task=number)
        command.start.CopyFrom(start)  # passing it to `add` would serialize and parse the prompt
        command.start.incarnation = self.peer.incarnation
        task = RemoteTask(self, number)
        self.tasks[number] = (task, listener)
        return task

    def on_response(self, response: worker_pb2.WorkResponse) -> None:
        self.responded, tasks = True, self.tasks
        for usage in response.usages:
            if usage.task in tasks:
                tasks[usage.task][1].on_usage(usage)
        for logprobs in response.logprobs:
            if logprobs.task in tasks:
                tasks[logprobs.task][1].on_logprobs(logprobs)
        for number, position, token in zip(
            response.tasks, response.positions, response.token_ids, strict=True
        ):
            if number in tasks:
                tasks[number][1].on_token(position, token)
        for finish in response.finishes:
            self.end(finish)
        if response.leaving:
            self.draining = True
            for _, listener in list(tasks.values()):
                listener.on_draining()

    def end(self, finish: worker_pb2.Finish) -> None:
        if entry := self.tasks.pop(finish.task, None):
            entry[1].on_finish(entry[0], finish)


class _Link(NamedTuple):
    worker: WorkerClient
    channel: grpc.aio.Channel
    keeping: asyncio.Task[None]


class WorkerClients:
    """Opens a stream to a worker on first use, and fails its tasks when the stream breaks."""

    def __init__(self, mesh: Mesh, on_lost: Callable[[WorkerClient], None], media_bytes: int) -> None:
        """`on_lost` is called when a worker dies with running tasks, before their listeners are told."""
        self._mesh, self._media_bytes = mesh, media_bytes
        self._on_lost = on_lost
        self._links: dict[str, _Link] = {}  # by incarnation
        self._avoided: dict[str, float] = {}  # until when
        self.dead: deque[str] = deque(maxlen=1024)  # incarnations recently lost without a drain

    def to(self, peer: Peer) -> WorkerClient:
        return self._link(peer).worker

    async def recall(self, peer: Peer, keys: Sequence[bytes]) -> Sequence[worker_pb2.RecalledOutput]:
        """Nothing, if the worker does not answer."""
        stub, request = WorkerStub(self._link(peer).channel), worker_pb2.RecallRequest(keys=keys)
        # It is wrapped because a channel that closes cancels its calls, and that must not cancel the caller.
        call = stub.Recall(request, metadata=self._mesh.metadata, timeout=RECALL_SECONDS)
        (response,) = await asyncio.gather(call, return_exceptions=True)
        return () if isinstance(response, BaseException) else response.outputs

    def avoid(self, peer: Peer) -> None:
        self._avoided[peer.incarnation] = time.monotonic() + AVOID_SECONDS

    def to_avoid(self) -> list[str]:
        self._avoided = {name: until for name, until in self._avoided.items() if until > time.monotonic()}
        return list(self._avoided)

    def close(self) -> None:
        for link in self._links.values():
            link.keeping.cancel()

    def _link(self, peer: Peer) -> _Link:
        if peer.incarnation not in self._links:
            worker, channel = WorkerClient(peer, self._media_bytes), self._mesh.channel(peer.address)
            self._links[peer.incarnation] = _Link(worker, channel, spawn(self._keep(worker, channel)))
        return self._links[peer.incarnation]

    async def _keep(self, worker: WorkerClient, channel: grpc.aio.Channel) -> None:
        reason = "it closed the stream"
        async with channel:
            try:
                async for response in worker.outbox.exchange(WorkerStub(channel).Work, self._mesh):
                    if response.leaving:
                        self.avoid(worker.peer)
                    worker.on_response(response)
            except grpc.aio.AioRpcError as error:
                reason = error.details() or error.code().name
            del self._links[worker.peer.incarnation]
            self.avoid(worker.peer)
            if worker.responded and not worker.draining:
                self.dead.append(worker.peer.incarnation)
            if worker.tasks and worker.responded:
                log.warning("lost %s with %d tasks: %s", worker.peer.id, len(worker.tasks), reason)
                self._on_lost(worker)
            # A worker that never responded was already dead, so this does not count against its requests.
            outcome = worker_pb2.OUTCOME_FAILED if worker.responded else worker_pb2.OUTCOME_REFUSED
            for number in list(worker.tasks):
                worker.end(
                    worker_pb2.Finish(task=number, outcome=outcome, detail=f"lost {worker.peer.id}: {reason}")
                )
