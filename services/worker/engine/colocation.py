"""How a decode worker yields to a prefill worker on the same GPU or cores. Both ways wrap a part of the engine."""

import asyncio
import time
from collections.abc import AsyncGenerator, Collection, Iterable
from dataclasses import replace

import grpc

from kvbaton.rpc.lifecycle import spawn
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.worker_pb2 import WatchStepsRequest
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from ..batching.scheduler import Scheduler
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence, SequenceState
from .engine import Engine, Launch, Launched, Schedule

_WEIGHT = 2  # of a queued request, against a running one
LONGEST_PAUSE = 0.1  # seconds; about as long as a colocated worker's streams wait for a chunk
IDLE_SECONDS = 0.05  # without a step until a worker counts as idle; a client's next request takes a few ms


def awaits_prefill(sequence: Sequence) -> bool:
    """A sequence in transfer that has output is being migrated instead."""
    return sequence.state is SequenceState.TRANSFER and not sequence.num_output_tokens


def pause_between_steps(admitted: Collection[Sequence], step_seconds: float) -> float:
    """There is no pause for a single waiting prompt, so that a light load keeps an even ITL."""
    queued = sum(map(awaits_prefill, admitted)) - 1
    if queued < 1:
        return 0.0
    running = max(1, sum(each.resident for each in admitted))
    return min(_WEIGHT * step_seconds * queued / running, LONGEST_PAUSE)


class DecodeThrottle:
    """Wraps `schedule`, to sleep between decode steps while several prompts wait for prefill on the same GPU.

    The driver gives each process half of the GPU, however few requests it serves. A step reads all weights at any
    batch size, so in a burst that half would go to a few streams while most requests wait for their first token.
    """

    def __init__(self, engine: Engine, schedule: Schedule) -> None:
        self._engine, self._schedule = engine, schedule
        self._last_start = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def __call__(self) -> list[SchedulerOutput | None]:
        engine = self._engine
        if self._timer:
            self._timer.cancel()
        pause = pause_between_steps(_admitted(engine.schedulers), engine.step_seconds)
        if pause and (left := self._last_start + engine.step_seconds + pause - time.monotonic()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, engine.wake)
            return []
        if any(steps := self._schedule()):
            self._last_start = time.monotonic()
        return steps


class CoreSharing:
    """Wraps `launch`, to give up --spare-threads while a prefill worker needs those cores.

    More threads than cores make a step many times slower.
    """

    def __init__(self, schedulers: list[Scheduler], launch: Launch, mesh: Mesh) -> None:
        self._schedulers, self._launch, self._mesh = schedulers, launch, mesh
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._busy: set[str] = set()  # the incarnations of the peers that are running steps

    def __call__(self, steps: list[SchedulerOutput]) -> Iterable[Launched]:
        # A prompt that we wait for gives the earliest notice, but one that needs a single token never comes here.
        if self._busy or any(map(awaits_prefill, _admitted(self._schedulers))):
            steps = [replace(step, spares_threads=True) for step in steps]
        return self._launch(steps)

    def follow(self, peers: Iterable[Peer]) -> None:
        """Watch the steps of these workers, and of no others."""
        wanted = {peer.incarnation: peer for peer in peers}
        for gone in self._watches.keys() - wanted.keys():
            self._watches.pop(gone).cancel()
        for new in wanted.keys() - self._watches.keys():
            self._watches[new] = spawn(self._watch(wanted[new]))

    async def _watch(self, peer: Peer) -> None:
        async def watch(channel: grpc.aio.Channel) -> AsyncGenerator[None, None]:
            try:
                async for change in WorkerStub(channel).WatchSteps(
                    WatchStepsRequest(), metadata=self._mesh.metadata
                ):
                    (self._busy.add if change.busy else self._busy.discard)(peer.incarnation)
                    yield
            finally:
                self._busy.discard(peer.incarnation)

        await self._mesh.stay_connected(peer.address, watch)


def _admitted(schedulers: list[Scheduler]) -> list[Sequence]:
    """Safe on the launcher's thread too, since a dict is copied in one atomic operation."""
    return [each for scheduler in schedulers for each in scheduler.admitted.copy()]
