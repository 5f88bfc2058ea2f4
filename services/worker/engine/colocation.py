"""How a decode worker gives way to a prefill worker on the same card or cores.

A GPU's driver gives each process half of the card, however few requests it serves. A step reads all weights for
any size of batch, so in a burst that half goes to a few streams while most requests wait for their prompt.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

import grpc

from kvbaton.rpc.lifecycle import spawn
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.worker_pb2 import WatchStepsRequest
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from ..protocol.sequence import Sequence, SequenceState

_WEIGHT = 2  # of a request that queues, against one that runs
LONGEST_PAUSE = 0.1  # seconds; about as long as a unified worker's streams wait for a chunk
LULL = 0.05  # seconds without a step until a worker counts as idle; a client's next request takes a few ms


def awaits_prefill(sequence: Sequence) -> bool:
    """One that has output is being migrated."""
    return sequence.state is SequenceState.TRANSFER and len(sequence.tokens) == sequence.prompt_length


def pause_between_steps(admitted: Collection[Sequence], step_seconds: float) -> float:
    """A lone prompt is no queue, and leaves the streams their even rate."""
    queued = sum(map(awaits_prefill, admitted)) - 1
    if queued < 1:
        return 0.0
    running = max(1, sum(each.resident for each in admitted))
    return min(_WEIGHT * step_seconds * queued / running, LONGEST_PAUSE)


class DecodeThrottle:
    def __init__(self, wake: Callable[[], object]) -> None:
        self.started = self.step_seconds = 0.0  # of the latest step
        self._wake = wake
        self._timer: asyncio.TimerHandle | None = None

    def pauses(self, admitted: Collection[Sequence]) -> bool:
        """Whether to leave the card to the prefill worker for now. If so, `wake` is called afterwards."""
        if self._timer:
            self._timer.cancel()
        pause = pause_between_steps(admitted, self.step_seconds)
        if not pause or (left := self.started + self.step_seconds + pause - time.monotonic()) <= 0:
            return False
        self._timer = asyncio.get_running_loop().call_later(left, self._wake)
        return True


class CoreOwners:
    """The workers whose cores this one borrows. Threads that outnumber the cores make a step many times slower."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._watches: dict[str, asyncio.Task[None]] = {}
        self._busy: set[str] = set()

    def need_cores(self, sequences: Iterable[Sequence]) -> bool:
        """A prompt of ours gives notice early. One that needs a single token never comes here."""
        return bool(self._busy) or any(map(awaits_prefill, sequences))

    def follow(self, peers: Iterable[Peer]) -> None:
        wanted = {peer.incarnation: peer for peer in peers}
        for gone in self._watches.keys() - wanted.keys():
            self._watches.pop(gone).cancel()
        for new in wanted.keys() - self._watches.keys():
            self._watches[new] = spawn(self._watch(wanted[new]))

    async def _watch(self, peer: Peer) -> None:
        async with self._mesh.channel(peer.address) as channel:
            while True:
                try:
                    with suppress(grpc.aio.AioRpcError):
                        call = WorkerStub(channel).WatchSteps(
                            WatchStepsRequest(), metadata=self._mesh.metadata
                        )
                        async for change in call:
                            (self._busy.add if change.busy else self._busy.discard)(peer.incarnation)
                finally:
                    self._busy.discard(peer.incarnation)
                await asyncio.sleep(1)
