"""One order from a tokenizer, from its arrival to its ending."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from kvbaton.errors import RequestError
from kvbaton.observability.telemetry import Stages
from kvbaton.rpc.lifecycle import Signal
from kvbaton.rpc.outbox import Outbox
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.kvstore_pb2 import CAUSE_WITHDRAWN, SIDE_RECEIVER, SIDE_SENDER
from kvbaton.v1.mesh_pb2 import Room

from .. import metrics
from ..engine.engine import Engine
from ..kv_transfer.bootstrap import BootstrapClient, HandoffFailed, TransferSession
from ..kv_transfer.exchange import Exchange
from ..lora.registry import LoraRegistry
from ..protocol.failures import log_failure
from ..protocol.scheduler_output import Fault, PositionLogprobs
from ..protocol.sequence import SequenceState
from ..sampling.prepare import SamplingPreparer
from .convert import SharedInputs, sequence_from

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workshop:
    """What every task of a worker uses."""

    worker_id: str
    max_length: int
    engine: Engine
    rooms: BootstrapClient
    exchange: Exchange
    guides: SamplingPreparer
    adapters: LoraRegistry


class Task:
    def __init__(
        self,
        number: int,
        start: pb.Start,
        shop: Workshop,
        outbox: Outbox[pb.WorkResponse],
        parts: SharedInputs,
    ) -> None:
        self.sequence = sequence_from(
            start, parts, shop.engine.schedulers[0].cache.page_size, shop.adapters.places
        )
        self.adapter = start.adapter
        self.isolated = start.isolated
        self._number = number
        self._start = start
        self._shop = shop
        self._outbox = outbox
        self._held: pb.WorkResponse | None = None
        self._signal = Signal()
        self._migration: Room | None = None
        self._lending: TransferSession | None = None
        self._fault: pb.Finish | None = None
        self._queued_at: float | None = None
        self._retractions = 0
        self._stage = ""
        self._running: asyncio.Task[None] | None = None
        self._state_sum: np.ndarray | None = None
        attributes = {"kvbaton.request_id": start.request_id, "kvbaton.worker": shop.worker_id}
        self._stages = Stages(start.traceparent, attributes)

    def migrate(self, room: Room) -> None:
        self._migration = room
        self._signal.set()

    async def run(self) -> None:
        finish = pb.Finish(task=self._number)
        self._running = asyncio.current_task()
        try:
            self.sequence.sampling = await self._shop.guides.prepare(self.sequence.sampling)
            if self._start.HasField("send"):
                handed_off = await self._prefill()
            else:
                await self._get_ready()
                handed_off = await self._generate()
            finish.outcome = pb.OUTCOME_HANDED_OFF if handed_off else pb.OUTCOME_FINISHED
        except HandoffFailed as error:
            finish.MergeFrom(pb.Finish(outcome=pb.OUTCOME_FAILED, cause=error.cause, detail=error.detail))
            if error.cause != CAUSE_WITHDRAWN:
                log.warning("request %r: handoff failed: %s", self.sequence.request_id, error.detail)
        except RequestError as error:
            finish.MergeFrom(pb.Finish(outcome=pb.OUTCOME_INVALID, detail=error.message, field=error.field))
        except asyncio.CancelledError:
            if self._fault:  # which has been sent
                finish = self._fault
            else:
                self._stages.note({"kvbaton.aborted": True})
            raise
        except (KeyboardInterrupt, SystemExit, GeneratorExit):
            raise
        except BaseException as error:  # a Rust panic is no Exception
            problem = log_failure(f"request {self.sequence.request_id!r}", error)
            finish.MergeFrom(pb.Finish(outcome=pb.OUTCOME_FAILED, detail=problem))
        finally:
            self._shop.engine.remove(self.sequence)
            self._stages.close(_span_error(finish))
            outcome = (
                pb.Outcome.Name(finish.outcome).removeprefix("OUTCOME_") if finish.outcome else "aborted"
            )
            metrics.TASKS.labels(outcome.lower()).inc()
            log.debug(
                "request %r: %s at %d tokens", self.sequence.request_id, outcome, len(self.sequence.tokens)
            )
        self._outbox.draft.finishes.append(finish)

    async def _prefill(self) -> bool:
        self._enter("prefill_bootstrap")
        with self._shop.rooms.join(
            self._start.send, SIDE_SENDER, self._signal, self._start.traceparent
        ) as session:
            # Taking pages before the reader has its own could leave each pool full and waiting for the other,
            # so only a prompt that can block no other starts at once.
            scheduler = self._shop.engine.scheduler_of(self.sequence)
            if not scheduler.can_spare(self.sequence, self._shop.max_length):
                await session.until(lambda: session.first_page is not None)
            self._enter("prefill_waiting")
            self._queue()
            await session.until(lambda: session.first_page is not None)
            handed_off = await self._send(session)
            self._stages.note(self._transfer_attributes(session))
            return handed_off

    async def _get_ready(self) -> None:
        sequence = self.sequence
        if not sequence.receives:
            self._enter("prefill_waiting")
            self._queue()
            return
        self._enter("decode_bootstrap")
        with self._shop.rooms.join(
            self._start.receive, SIDE_RECEIVER, self._signal, self._start.traceparent
        ) as session:
            self._queue()
            session.busy = lambda: sequence.state is SequenceState.PREALLOC
            await session.until(lambda: sequence.state is SequenceState.TRANSFER)
            self._enter("decode_transferred")
            with self._holding_output():
                await self._shop.exchange.receive(session, sequence)
            self._stages.note(self._transfer_attributes(session))
        self._enter("decode_waiting")
        if sequence.state in (SequenceState.RUNNING, SequenceState.FINISHED):
            self._enter("decode_forward")

    @contextmanager
    def _holding_output(self) -> Iterator[None]:
        """Until a handoff is confirmed, its owner may still go on. If it fails, what was held is dropped."""
        held = self._held = pb.WorkResponse()
        try:
            yield
        finally:
            self._held = None
        if held.ByteSize():
            self._outbox.draft.MergeFrom(held)

    @property
    def _output(self) -> pb.WorkResponse:
        return self._outbox.draft if self._held is None else self._held

    async def _generate(self) -> bool:
        """Run to the end, or until a peer has taken the sequence over."""
        sequence = self.sequence
        while True:
            await self._signal.until(lambda: sequence.state is SequenceState.FINISHED or self._migration)
            room, self._migration = self._migration, None
            if room is None or sequence.state is SequenceState.FINISHED:
                return False
            try:
                return await self._hand_over(room)
            except HandoffFailed as error:  # nothing is lost: the sequence goes on here
                if error.cause != CAUSE_WITHDRAWN:
                    log.warning("request %r: migration failed: %s", sequence.request_id, error.detail)
                self._shop.engine.scheduler_of(sequence).take_back(sequence)
                self._shop.engine.poke()

    async def _hand_over(self, room: Room) -> bool:
        sequence = self.sequence
        self._stages.event("migration")
        with self._shop.rooms.join(room, SIDE_SENDER, self._signal, self._start.traceparent) as session:
            finished = SequenceState.FINISHED
            await session.until(
                lambda: session.first_page is not None or self._migration or sequence.state is finished
            )
            if session.first_page is None:
                raise HandoffFailed(CAUSE_WITHDRAWN, "the sequence has finished, or has been sent elsewhere")
            return await self._send(session)

    async def _send(self, session: TransferSession) -> bool:
        self._lending = session
        try:
            return await self._shop.exchange.send(session, self.sequence)
        finally:
            self._lending = None

    def on_scores(self, position: int, scores: list[PositionLogprobs]) -> None:
        if self._start.scoring.states == pb.STATES_SUM:
            part = np.frombuffer(scores[0].state, np.float32)
            self._state_sum = part if self._state_sum is None else self._state_sum + part
            return
        for at, score in enumerate(scores, position):
            self._output.scores.add(task=self._number, position=at, **score._asdict())

    def on_tokens(self, count: int) -> None:
        message, tokens = self._output, self.sequence.tokens
        if self._state_sum is not None:
            message.scores.add(task=self._number, position=len(tokens) - 1, state=self._state_sum.tobytes())
        for position in range(len(tokens) - count, len(tokens)):
            message.tasks.append(self._number)
            message.positions.append(position)
            message.token_ids.append(tokens[position])
        if self._stage == "prefill_forward":
            self._enter("prefill_transfer_kv_cache" if self._start.HasField("send") else "decode_forward")

    def on_rewind(self) -> None:
        if self._lending:
            self._lending.withdraw("the sequence has given up its pages")

    def on_fault(self, fault: Fault) -> None:
        self._fault = pb.Finish(
            task=self._number,
            outcome=pb.OUTCOME_INVALID if fault.option else pb.OUTCOME_FAILED,
            detail=f"failed: {fault.problem}" if fault.option else fault.problem,
            field=fault.option,
        )
        self._outbox.draft.finishes.append(self._fault)
        self._shop.engine.remove(self.sequence)
        if self._running:
            self._running.cancel()

    def on_change(self) -> None:
        sequence = self.sequence
        if self._queued_at is not None:  # its first change is its admission
            metrics.QUEUE_SECONDS.observe(time.monotonic() - self._queued_at)
            self._queued_at = None
            if sequence.cached_tokens:
                metrics.CACHED_TOKENS.inc(sequence.cached_tokens)
                self._outbox.draft.usages.add(task=self._number, cached_tokens=sequence.cached_tokens)
        if retractions := sequence.retractions - self._retractions:
            self._retractions = sequence.retractions
            metrics.RETRACTIONS.inc(retractions)
            self._stages.event("retraction")
            self._outbox.draft.usages.add(task=self._number, retractions=retractions)
        if sequence.state is SequenceState.RUNNING and self._stage.endswith("_waiting"):
            self._enter(self._stage.replace("_waiting", "_forward"))
        self._signal.set()

    def _queue(self) -> None:
        self._queued_at = time.monotonic()
        self._shop.engine.add(self.sequence, self)

    def _enter(self, stage: str) -> None:
        self._stage = stage
        self._stages.enter(stage)

    @staticmethod
    def _transfer_attributes(session: TransferSession) -> dict[str, str]:
        return {
            "kvbaton.transport": session.transport or "none",
            "kvbaton.peer": session.peer.id if session.peer else "",
        }


def _span_error(finish: pb.Finish) -> str | None:
    if finish.outcome == pb.OUTCOME_INVALID:  # the detail may quote a grammar, a parameter or the output
        return f"invalid {finish.field}"
    return None if finish.cause == CAUSE_WITHDRAWN else finish.detail
