"""A task: this worker's share of one attempt at a sequence, from its start command to its finish."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from dataclasses import replace

from kvbaton.errors import RequestError
from kvbaton.observability.telemetry import Stages
from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.kvstore_pb2 import CAUSE_WITHDRAWN, SIDE_RECEIVER, SIDE_SENDER, Side
from kvbaton.v1.mesh_pb2 import Room

from .. import metrics
from ..engine.engine import Engine
from ..kv_tiers.tiers import Tiers
from ..kv_transfer.bootstrap import BootstrapClient, HandoffFailed, TransferSession
from ..kv_transfer.receiver import KVReceiver
from ..kv_transfer.sender import KVSender
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Fault, PositionLogprobs, Sampling
from ..protocol.sequence import Sequence, SequenceState
from .responses import TaskOutput
from .task_state import TaskEvent, TaskState, next_state

log = logging.getLogger(__name__)


class Task:
    """Takes a sequence through its handoffs and the engine, and reports what happens to the API server."""

    def __init__(
        self,
        start: pb.Start,
        sequence: Sequence,
        output: TaskOutput,
        *,
        engine: Engine,
        bootstrap: BootstrapClient,
        sender: KVSender,
        receiver: KVReceiver,
        tiers: Tiers,
        prepare: Callable[[Sampling], Awaitable[Sampling]],
    ) -> None:
        self.start, self.sequence, self.state = start, sequence, TaskState.NEW
        self._output, self._engine, self._prepare = output, engine, prepare
        self._bootstrap, self._sender, self._receiver = bootstrap, sender, receiver
        self._tiers, self._hits_due = tiers, not sequence.transfer.receiving
        self._sampled = TaskEvent.SAMPLED_FOR_PEER if start.HasField("send") else TaskEvent.SAMPLED
        self._signal = Signal()
        self._migration: Room | None = None
        self._fault: pb.Finish | None = None
        self._queued_at: float | None = None
        self._reported_preemptions = 0
        self._running: asyncio.Task[None] | None = None
        attributes = {"kvbaton.request_id": start.request_id, "kvbaton.worker": bootstrap.me.id}
        self._spans = Stages(start.traceparent, attributes)

    def migrate(self, room: Room) -> None:
        self._migration = room
        self._signal.set()

    async def run(self) -> None:
        finish, sequence, name = pb.Finish(), self.sequence, self.start.request_id
        self._running = asyncio.current_task()
        try:
            sampling = await self._prepare(sequence.request.sampling)
            if sampling is not sequence.request.sampling:
                sequence.request = replace(sequence.request, sampling=sampling)
            handed_off = await (self._prefill() if sequence.transfer.sending else self._generate())
            finish.outcome = pb.OUTCOME_HANDED_OFF if handed_off else pb.OUTCOME_FINISHED
        except HandoffFailed as error:
            finish = pb.Finish(outcome=pb.OUTCOME_FAILED, cause=error.cause, detail=error.detail)
            if error.cause != CAUSE_WITHDRAWN:
                log.warning("request %r: handoff failed: %s", name, error.detail)
        except RequestError as error:
            finish = pb.Finish(outcome=pb.OUTCOME_INVALID, detail=error.message, field=error.field)
        except asyncio.CancelledError:
            if self._fault:  # which has been sent
                finish = self._fault
            else:
                self._spans.note({"kvbaton.aborted": True})
            raise
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:  # a Rust panic is not an Exception
            finish = pb.Finish(outcome=pb.OUTCOME_FAILED, detail=log_failure(f"request {name!r}", error))
        finally:
            self._engine.remove(sequence)
            self._spans.close(_span_error(finish))
            for tier, tokens, nbytes, began, ended in sequence.tiers.reads:
                attributes = {"kvbaton.tier": tier, "kvbaton.tokens": tokens, "kvbaton.bytes": nbytes}
                self._spans.add("kv_load", began, ended, attributes)
            outcome = (
                pb.Outcome.Name(finish.outcome).removeprefix("OUTCOME_") if finish.outcome else "aborted"
            )
            metrics.TASKS.labels(outcome.lower()).inc()
            log.debug("request %r: %s at %d tokens", name, outcome, len(sequence.tokens))
        self._output.finish(finish)

    def _advance(self, event: TaskEvent) -> None:
        if (state := next_state(self.state, event)) is not self.state:
            self.state = state
            self._spans.enter(state.value)

    async def _prefill(self) -> bool:
        """Compute the prompt and one token for a decode worker. Returns False if that token ended the sequence."""
        self._advance(TaskEvent.JOINS_AS_SENDER)
        with self._join(self.start.send, SIDE_SENDER) as session:
            session.busy = lambda: True
            await self._tiers.fetch(self.sequence, self.start.source)
            session.busy = lambda: False
            if not self._sender.may_start_early(self.sequence):
                await session.until(lambda: session.reserved)
            self._advance(TaskEvent.QUEUED)
            self._queue()
            await session.until(lambda: session.reserved)
            handed_off = await self._sender.send(session, self.sequence)
            self._note_transfer(session)
            return handed_off

    async def _generate(self) -> bool:
        """Run to the end, and return False; or return True once a peer has taken the sequence over."""
        sequence = self.sequence
        if sequence.transfer.receiving:
            await self._receive()
        else:
            self._advance(TaskEvent.QUEUED)
            await self._tiers.fetch(sequence, self.start.source)
            self._queue()
        while True:
            await self._signal.until(lambda: sequence.state is SequenceState.FINISHED or self._migration)
            room, self._migration = self._migration, None
            if room is None or sequence.state is SequenceState.FINISHED:
                return False
            try:
                return await self._migrate(room)
            except HandoffFailed as error:  # nothing is lost: the sequence continues here
                if error.cause != CAUSE_WITHDRAWN:
                    log.warning("request %r: migration failed: %s", self.start.request_id, error.detail)
                self._sender.take_back(sequence)

    async def _receive(self) -> None:
        self._advance(TaskEvent.JOINS_AS_RECEIVER)
        self._tiers.expect_handoff(self.sequence, self.start.source)
        with self._join(self.start.receive, SIDE_RECEIVER) as session:
            await self._receiver.reserve(session, self.sequence, self._queue)
            self._advance(TaskEvent.RESERVED)
            # Until the sender confirms, it may still continue the sequence itself.
            with self._output.held_back():
                await self._receiver.receive(session, self.sequence)
            self._note_transfer(session)
        self._advance(TaskEvent.RECEIVED)
        if self.sequence.state in (SequenceState.RUNNING, SequenceState.FINISHED):
            self._advance(TaskEvent.SCHEDULED)

    async def _migrate(self, room: Room) -> bool:
        sequence = self.sequence
        self._spans.event("migration")
        with self._join(room, SIDE_SENDER) as session:
            await session.until(
                lambda: session.reserved or self._migration or sequence.state is SequenceState.FINISHED
            )
            if not session.reserved:
                raise HandoffFailed(CAUSE_WITHDRAWN, "the sequence has finished, or has been sent elsewhere")
            return await self._sender.send(session, sequence)

    def _join(self, room: Room, side: Side) -> AbstractContextManager[TransferSession]:
        return self._bootstrap.join(room, side, self._signal, self.start.traceparent)

    def _queue(self) -> None:
        self._queued_at = time.monotonic()
        self._engine.add(self.sequence, self)

    def _note_transfer(self, session: TransferSession) -> None:
        peer = session.peer.id if session.peer else ""
        self._spans.note({"kvbaton.transport": session.transport or "none", "kvbaton.peer": peer})

    # The engine's listener

    def on_logprobs(self, position: int, logprobs: list[PositionLogprobs]) -> None:
        if self.start.logprobs.states == pb.STATES_SUM:
            self._output.add_to_state_sum(logprobs[0].state)
        else:
            self._output.add_logprobs(position, logprobs)

    def on_tokens(self, count: int) -> None:
        self._output.add_tokens(self.sequence.tokens, count)
        self._advance(self._sampled)

    def on_fault(self, fault: Fault) -> None:
        self._fault = pb.Finish(
            outcome=pb.OUTCOME_INVALID if fault.option else pb.OUTCOME_FAILED,
            detail=f"failed: {fault.problem}" if fault.option else fault.problem,
            field=fault.option,
        )
        self._output.finish(self._fault)
        self._engine.remove(self.sequence)
        if self._running:
            self._running.cancel()

    def on_change(self) -> None:
        sequence = self.sequence
        if self._queued_at is not None:  # its first change is its admission
            metrics.QUEUE_SECONDS.observe(time.monotonic() - self._queued_at)
            self._queued_at = None
        if self._hits_due and sequence.resident:
            self._hits_due = False
            if hits := self._tiers.count_hits(sequence):
                metrics.CACHED_TOKENS.inc(sequence.num_cached_tokens)
                self._output.add_usage(cached_tokens=sequence.num_cached_tokens)
                self._spans.note({f"kvbaton.cached_tokens.{tier}": tokens for tier, tokens in hits.items()})
        if preemptions := sequence.num_preemptions - self._reported_preemptions:
            self._reported_preemptions = sequence.num_preemptions
            metrics.PREEMPTIONS.inc(preemptions)
            self._spans.event("retraction")
            self._output.add_usage(retractions=preemptions)
        if sequence.state is SequenceState.RUNNING:
            self._advance(TaskEvent.SCHEDULED)
        self._signal.set()


def _span_error(finish: pb.Finish) -> str | None:
    if finish.outcome == pb.OUTCOME_INVALID:  # the detail may quote a grammar, a parameter or the output
        return f"invalid {finish.field}"
    return None if finish.cause == CAUSE_WITHDRAWN else finish.detail
