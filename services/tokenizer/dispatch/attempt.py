"""One attempt at a sequence: its tasks on workers, from placement until it finishes or fails."""

from collections.abc import Callable

from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.kvstore_pb2 import CAUSE_WITHDRAWN
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.scheduler_pb2 import Placement, Release

from .scheduler_client import SchedulerClient
from .worker_client import RemoteTask, WorkerClient, WorkerClients


class Attempt:
    """The sequence is at `home`. It comes there from `source`, a prefill worker, and may be moving on to `target`."""

    def __init__(
        self,
        scheduler: SchedulerClient,
        workers: WorkerClients,
        signal: Signal,
        on_token: Callable[[int, int], None],
        on_score: Callable[[pb.PositionLogprobs], None],
        on_usage: Callable[[pb.Usage], None],
        complete: Callable[[pb.Start, WorkerClient], pb.Start],
    ) -> None:
        """`complete` adds the sequence's tokens and options to an order for one worker."""
        self.failure: pb.Finish | None = None
        self.home: RemoteTask | None = None
        self.source: RemoteTask | None = None
        self.target: RemoteTask | None = None
        self.migrations = 0
        self.on_token = on_token
        self.on_score = on_score
        self.on_usage = on_usage
        self._scheduler = scheduler
        self._workers = workers
        self._signal = signal
        self._complete = complete
        self._home_placement = self._target_placement = 0
        self._prefilling = False

    def begin(self, placement: Placement, start: pb.Start) -> None:
        start.fingerprint = placement.fingerprint
        self._home_placement, self._prefilling = placement.id, True
        start.max_length = min(start.max_length, placement.max_length)
        if placement.HasField("prefill"):
            start.send.CopyFrom(placement.room)
            self.source = self._start(placement.prefill, start)
            start.receive.CopyFrom(placement.room)
        start.max_uncached_tokens = placement.max_uncached_tokens
        self.home = self._start(placement.decode, start)

    @property
    def should_move(self) -> bool:
        return self.home is not None and self.home.link.leaving and self.target is None

    def move(self, placement: Placement, start: pb.Start) -> None:
        assert self.home is not None
        self._target_placement, start.fingerprint = placement.id, placement.fingerprint
        start.receive.CopyFrom(placement.room)
        self.target = self._start(placement.decode, start)
        self.home.migrate(placement.room)

    def _start(self, peer: Peer, start: pb.Start) -> RemoteTask:
        link = self._workers.to(peer)
        return link.start(self._complete(start, link), self)

    def prefill_done(self) -> None:
        if self._prefilling and self.source is None:
            self._prefilling = False
            self._scheduler.release(Release(id=self._home_placement, prefill_only=True))

    def close(self, blocks: list[int]) -> None:
        """Abort what is left. `blocks` are those that the home worker now has in its cache."""
        for task in filter(None, (self.source, self.home, self.target)):
            task.abort()
        self._scheduler.release(Release(id=self._home_placement, blocks=blocks))
        if self.target:
            self._scheduler.release(Release(id=self._target_placement))

    def on_leaving(self) -> None:
        self._signal.set()

    def on_finish(self, task: RemoteTask, finish: pb.Finish) -> None:
        if finish.outcome == pb.OUTCOME_REFUSED:
            self._workers.shun(task.link.peer)
        handed_off = finish.outcome == pb.OUTCOME_HANDED_OFF
        if task is self.target:  # the sequence stays where it is
            self.target = None
            self._scheduler.release(Release(id=self._target_placement))
        elif task is self.source and handed_off:
            self.source = None
            self.prefill_done()
        elif task is self.home and handed_off and self.target:
            self._scheduler.release(Release(id=self._home_placement))
            self.home, self.target, self._home_placement = self.target, None, self._target_placement
            self.migrations += 1
        elif finish.cause == CAUSE_WITHDRAWN and self.source and self.home:
            # The other side knows why: it has failed, or has sampled the last token. Wait for its word.
            self.source, self.home = (None, self.home) if task is self.source else (self.source, None)
        elif finish.outcome == pb.OUTCOME_FINISHED and self.source:
            self.home = None  # the first token, from the source, has yet to come
        else:
            self.failure = self.failure or finish
        if not (self.home or self.source):
            self.failure = self.failure or finish
        if self.failure and not self.failure.detail:  # it ended well, and yet the sequence is not whole
            self.failure.detail = f"{task.link.peer.id} could take the sequence no further"
        self._signal.set()
