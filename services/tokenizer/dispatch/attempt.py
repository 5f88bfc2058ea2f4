"""One attempt at a sequence: its tasks on workers, from placement until it finishes or fails."""

from collections.abc import Callable
from enum import Enum, auto

from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.kvstore_pb2 import CAUSE_WITHDRAWN
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.scheduler_pb2 import Placement, Release

from .scheduler_client import SchedulerClient
from .worker_client import RemoteTask, WorkerClient, WorkerClients


class State(Enum):
    """Which of an attempt's tasks are live."""

    PREFILLING = auto()  # the prefill task, and the decode task that waits for its KV cache
    PREFILLING_AND_MIGRATING = auto()  # those two, and a migration target
    DECODING = auto()  # only the decode task; a placement without a prefill worker starts here
    MIGRATING = auto()  # the decode task, and a migration target
    AWAITING_PREFILL = auto()  # decode has ended, and the prefill task has yet to report its token or failure
    FAILED = auto()  # the request stream is about to close the attempt, and may start another


class Event(Enum):
    """A migration begins, or a task finishes.

    WITHDRAWN means that the other side of the handoff left the bootstrap room. That side knows the reason: it has
    failed, or has sampled the last token.
    """

    MIGRATE = auto()
    TARGET_ENDED = auto()
    PREFILL_HANDED_OFF = auto()
    PREFILL_WITHDRAWN = auto()
    PREFILL_FINISHED = auto()
    PREFILL_FAILED = auto()
    DECODE_HANDED_OFF = auto()
    DECODE_WITHDRAWN = auto()
    DECODE_FINISHED = auto()
    DECODE_FAILED = auto()


class Attempt:
    """Runs a sequence on one placement, and migrates it if its decode worker drains. See `TRANSITIONS`."""

    def __init__(
        self,
        scheduler: SchedulerClient,
        workers: WorkerClients,
        signal: Signal,
        on_token: Callable[[int, int], None],
        on_logprobs: Callable[[pb.PositionLogprobs], None],
        on_usage: Callable[[pb.Usage], None],
        add_inputs: Callable[[pb.Start, WorkerClient], pb.Start],
    ) -> None:
        """`add_inputs` adds the sequence's tokens and sampling parameters to the command for one worker."""
        self.state = State.DECODING
        self.failure: pb.Finish | None = None  # what led to FAILED
        self.prefill: RemoteTask | None = None
        self.decode: RemoteTask | None = None
        self.target: RemoteTask | None = None  # of a migration
        self.migrations = 0
        self.on_token = on_token
        self.on_logprobs = on_logprobs
        self.on_usage = on_usage
        self._scheduler = scheduler
        self._workers = workers
        self._signal = signal
        self._add_inputs = add_inputs
        self._placement_id = self._target_placement_id = 0
        self._prefill_reserved = False

    def begin(self, placement: Placement, start: pb.Start) -> None:
        start.fingerprint = placement.fingerprint
        self._placement_id, self._prefill_reserved = placement.id, True
        start.max_length = min(start.max_length, placement.max_length)
        if placement.HasField("source"):
            start.source.CopyFrom(placement.source)
        if placement.HasField("prefill"):
            start.send.CopyFrom(placement.room)
            self.state, self.prefill = State.PREFILLING, self._start(placement.prefill, start)
            start.receive.CopyFrom(placement.room)
        start.max_uncached_tokens = placement.max_uncached_tokens
        self.decode = self._start(placement.decode, start)

    @property
    def can_migrate(self) -> bool:
        return Event.MIGRATE in TRANSITIONS[self.state]

    @property
    def should_migrate(self) -> bool:
        return self.decode is not None and self.decode.worker.draining and self.can_migrate

    def migrate(self, placement: Placement, start: pb.Start) -> None:
        assert self.decode is not None
        self._apply(Event.MIGRATE)
        self._target_placement_id, start.fingerprint = placement.id, placement.fingerprint
        start.receive.CopyFrom(placement.room)
        self.target = self._start(placement.decode, start)
        self.decode.migrate(placement.room)

    def release_prefill(self) -> None:
        """Tell the scheduler that the prompt is computed, unless a prefill worker still has to send it."""
        if self._prefill_reserved and self.prefill is None:
            self._prefill_reserved = False
            self._scheduler.release(Release(id=self._placement_id, prefill_only=True))

    def close(self, blocks: list[int], generated: int = 0) -> None:
        """Abort the remaining tasks. `blocks` are the prefix hashes that the decode worker now has cached."""
        for task in filter(None, (self.prefill, self.decode, self.target)):
            task.abort()
        self._scheduler.release(Release(id=self._placement_id, blocks=blocks, generated=generated))
        if self.target:
            self._scheduler.release(Release(id=self._target_placement_id))

    def on_draining(self) -> None:
        self._signal.set()

    def on_finish(self, task: RemoteTask, finish: pb.Finish) -> None:
        if finish.outcome == pb.OUTCOME_REFUSED:
            self._workers.avoid(task.worker.peer)
        self._apply(self._event_of(task, finish))
        if self.state is State.FAILED and self.failure is None:
            self.failure = finish
            if not finish.detail:  # the task itself succeeded, but the sequence is incomplete
                finish.detail = f"{task.worker.peer.id} could take the sequence no further"
        self._signal.set()

    def _event_of(self, task: RemoteTask, finish: pb.Finish) -> Event:
        if task is self.target:
            return Event.TARGET_ENDED
        prefill = task is self.prefill
        if finish.outcome == pb.OUTCOME_HANDED_OFF:
            return Event.PREFILL_HANDED_OFF if prefill else Event.DECODE_HANDED_OFF
        if finish.outcome == pb.OUTCOME_FINISHED:
            return Event.PREFILL_FINISHED if prefill else Event.DECODE_FINISHED
        if finish.cause == CAUSE_WITHDRAWN:
            return Event.PREFILL_WITHDRAWN if prefill else Event.DECODE_WITHDRAWN
        return Event.PREFILL_FAILED if prefill else Event.DECODE_FAILED

    def _apply(self, event: Event) -> None:
        self.state, action = TRANSITIONS[self.state][event]
        if action:
            action(self)

    def _start(self, peer: Peer, start: pb.Start) -> RemoteTask:
        worker = self._workers.to(peer)
        return worker.start(self._add_inputs(start, worker), self)

    def _complete_handoff(self) -> None:
        self.prefill = None
        self.release_prefill()

    def _drop_prefill(self) -> None:
        self.prefill = None

    def _drop_decode(self) -> None:
        self.decode = None

    def _cancel_migration(self) -> None:
        self.target = None
        self._scheduler.release(Release(id=self._target_placement_id))

    def _complete_migration(self) -> None:
        if self.target:  # FAILED is reached with and without one
            self._scheduler.release(Release(id=self._placement_id))
            self.decode, self.target, self._placement_id = self.target, None, self._target_placement_id
            self.migrations += 1


# For each state and event: the next state, and the action to run. A pair that is not listed cannot occur.
# A sequence ends by its tokens, which arrive before its task's finish. So FAILED after DECODE_FINISHED matters only
# if the sequence needs more tokens than this attempt was allowed.
TRANSITIONS: dict[State, dict[Event, tuple[State, Callable[[Attempt], None] | None]]] = {
    State.PREFILLING: {
        Event.MIGRATE: (State.PREFILLING_AND_MIGRATING, None),
        Event.PREFILL_HANDED_OFF: (State.DECODING, Attempt._complete_handoff),
        Event.PREFILL_WITHDRAWN: (State.DECODING, Attempt._drop_prefill),
        Event.PREFILL_FINISHED: (State.AWAITING_PREFILL, Attempt._drop_decode),
        Event.PREFILL_FAILED: (State.FAILED, None),
        Event.DECODE_HANDED_OFF: (State.FAILED, None),
        Event.DECODE_WITHDRAWN: (State.AWAITING_PREFILL, Attempt._drop_decode),
        Event.DECODE_FINISHED: (State.AWAITING_PREFILL, Attempt._drop_decode),
        Event.DECODE_FAILED: (State.FAILED, None),
    },
    State.PREFILLING_AND_MIGRATING: {
        Event.TARGET_ENDED: (State.PREFILLING, Attempt._cancel_migration),
        Event.PREFILL_HANDED_OFF: (State.MIGRATING, Attempt._complete_handoff),
        Event.PREFILL_WITHDRAWN: (State.MIGRATING, Attempt._drop_prefill),
        Event.PREFILL_FINISHED: (State.AWAITING_PREFILL, Attempt._drop_decode),
        Event.PREFILL_FAILED: (State.FAILED, None),
        Event.DECODE_HANDED_OFF: (State.PREFILLING, Attempt._complete_migration),
        Event.DECODE_WITHDRAWN: (State.AWAITING_PREFILL, Attempt._drop_decode),
        Event.DECODE_FINISHED: (State.AWAITING_PREFILL, Attempt._drop_decode),
        Event.DECODE_FAILED: (State.FAILED, None),
    },
    State.DECODING: {
        Event.MIGRATE: (State.MIGRATING, None),
        Event.DECODE_HANDED_OFF: (State.FAILED, None),  # to a target that has ended since
        Event.DECODE_WITHDRAWN: (State.FAILED, None),
        Event.DECODE_FINISHED: (State.FAILED, None),
        Event.DECODE_FAILED: (State.FAILED, None),
    },
    State.MIGRATING: {
        Event.TARGET_ENDED: (State.DECODING, Attempt._cancel_migration),
        Event.DECODE_HANDED_OFF: (State.DECODING, Attempt._complete_migration),
        Event.DECODE_WITHDRAWN: (State.FAILED, None),
        Event.DECODE_FINISHED: (State.FAILED, None),
        Event.DECODE_FAILED: (State.FAILED, None),
    },
    State.AWAITING_PREFILL: {
        Event.TARGET_ENDED: (State.AWAITING_PREFILL, Attempt._cancel_migration),
        Event.PREFILL_HANDED_OFF: (State.FAILED, Attempt._complete_handoff),
        Event.PREFILL_WITHDRAWN: (State.FAILED, None),
        Event.PREFILL_FINISHED: (State.AWAITING_PREFILL, None),
        Event.PREFILL_FAILED: (State.FAILED, None),
        # After PREFILL_FINISHED, the dropped decode task still reports its end.
        Event.DECODE_HANDED_OFF: (State.FAILED, None),
        Event.DECODE_WITHDRAWN: (State.FAILED, None),
        Event.DECODE_FINISHED: (State.AWAITING_PREFILL, None),
        Event.DECODE_FAILED: (State.FAILED, None),
    },
    # Other tasks may finish before the attempt is closed. The first failure stands.
    State.FAILED: {event: (State.FAILED, None) for event in Event if event is not Event.MIGRATE}
    | {
        Event.TARGET_ENDED: (State.FAILED, Attempt._cancel_migration),
        Event.PREFILL_HANDED_OFF: (State.FAILED, Attempt._complete_handoff),
        Event.DECODE_HANDED_OFF: (State.FAILED, Attempt._complete_migration),
    },
}
