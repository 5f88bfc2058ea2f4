"""The tokenizer's streams to workers: one to each that is in use."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Protocol

import grpc

from kvbaton.rpc.lifecycle import spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1 import worker_pb2
from kvbaton.v1.mesh_pb2 import Peer, Room
from kvbaton.v1.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)
AVOID_SECONDS = 3.0  # a worker that has just failed us may be listed for a little longer


class Follower(Protocol):
    """Whoever wants to hear about a task."""

    def on_token(self, position: int, token: int) -> None: ...
    def on_score(self, score: worker_pb2.PositionLogprobs) -> None: ...
    def on_usage(self, usage: worker_pb2.Usage) -> None: ...
    def on_finish(self, task: "RemoteTask", finish: worker_pb2.Finish) -> None: ...
    def on_leaving(self) -> None: ...


class RemoteTask:
    """A task on a worker. Once it has ended or been aborted, nothing more is heard of it."""

    def __init__(self, link: "WorkerClient", number: int) -> None:
        self.link = link
        self._number = number

    def migrate(self, room: Room) -> None:
        self.link.outbox.draft.commands.add(task=self._number, migrate=room)

    def abort(self) -> None:
        if self.link.tasks.pop(self._number, None):
            self.link.outbox.draft.commands.add(task=self._number, abort=True)


class WorkerClient:
    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.outbox = Outbox(worker_pb2.WorkRequest)
        self.tasks: dict[int, tuple[RemoteTask, Follower]] = {}
        self.greeted = False
        self.leaving = False
        self._numbers = count(1)

    def start(self, start: worker_pb2.Start, follower: Follower) -> RemoteTask:
        number = next(self._numbers)
        self.outbox.draft.commands.add(task=number, start=start).start.incarnation = self.peer.incarnation
        task = RemoteTask(self, number)
        self.tasks[number] = (task, follower)
        return task

    def hear(self, response: worker_pb2.WorkResponse) -> None:
        self.greeted, tasks = True, self.tasks
        for usage in response.usages:
            if usage.task in tasks:
                tasks[usage.task][1].on_usage(usage)
        for score in response.scores:
            if score.task in tasks:
                tasks[score.task][1].on_score(score)
        for number, position, token in zip(
            response.tasks, response.positions, response.token_ids, strict=True
        ):
            if number in tasks:
                tasks[number][1].on_token(position, token)
        for finish in response.finishes:
            self.end(finish)
        if response.leaving:
            self.leaving = True
            for _, follower in list(tasks.values()):
                follower.on_leaving()

    def end(self, finish: worker_pb2.Finish) -> None:
        if entry := self.tasks.pop(finish.task, None):
            entry[1].on_finish(entry[0], finish)


class WorkerClients:
    def __init__(self, mesh: Mesh, on_lost: Callable[[WorkerClient], None]) -> None:
        """`on_lost` is called when a worker dies with tasks of ours, before they hear of it."""
        self._mesh = mesh
        self._on_lost = on_lost
        self._links: dict[str, tuple[WorkerClient, asyncio.Task[None]]] = {}  # by incarnation
        self._shunned: dict[str, float] = {}  # until when
        self.dead: deque[str] = deque(maxlen=1024)  # the incarnations that were last lost without a drain

    def to(self, peer: Peer) -> WorkerClient:
        if peer.incarnation not in self._links:
            link = WorkerClient(peer)
            self._links[peer.incarnation] = (link, spawn(self._keep(link)))
        return self._links[peer.incarnation][0]

    def shun(self, peer: Peer) -> None:
        self._shunned[peer.incarnation] = time.monotonic() + AVOID_SECONDS

    def to_avoid(self) -> list[str]:
        self._shunned = {name: until for name, until in self._shunned.items() if until > time.monotonic()}
        return list(self._shunned)

    def close(self) -> None:
        for _, keeping in self._links.values():
            keeping.cancel()

    async def _keep(self, link: WorkerClient) -> None:
        reason = "it closed the stream"
        async with self._mesh.channel(link.peer.address) as channel:
            try:
                async for response in link.outbox.exchange(WorkerStub(channel).Work, self._mesh):
                    if response.leaving:
                        self.shun(link.peer)
                    link.hear(response)
            except grpc.aio.AioRpcError as error:
                reason = error.details() or error.code().name
            del self._links[link.peer.incarnation]
            self.shun(link.peer)
            if link.greeted and not link.leaving:
                self.dead.append(link.peer.incarnation)
            if link.tasks and link.greeted:
                log.warning("lost %s with %d tasks: %s", link.peer.id, len(link.tasks), reason)
                self._on_lost(link)
            # A worker that never answered was dead before we came, which is no fault of these requests.
            outcome = worker_pb2.OUTCOME_FAILED if link.greeted else worker_pb2.OUTCOME_REFUSED
            for number in list(link.tasks):
                link.end(
                    worker_pb2.Finish(task=number, outcome=outcome, detail=f"lost {link.peer.id}: {reason}")
                )
