"""One sequence from submission to its last token, over as many attempts as it takes."""

import logging
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from grpc import StatusCode
from prometheus_client import Counter

from kvbaton.errors import InvalidOption, RequestError
from kvbaton.observability.telemetry import Stages
from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1 import scheduler_pb2, worker_pb2

from ..admission.cost import OUTPUT_TOKEN_BYTES, POSITION_OVERHEAD_BYTES
from ..protocol.engine_request import EngineRequest, FinishReason
from ..protocol.logprobs import SequenceLogprobs
from .attempt import Attempt
from .retries import HEALTHY_TOKENS, GiveUp, PoisonRequest, Retries
from .sample_group import SampleGroup
from .scheduler_client import SchedulerClient
from .shared_inputs import Parts, SharedInputs
from .worker_client import WorkerClients

log = logging.getLogger(__name__)
MIGRATION_RETRY_SECONDS = 1.0
FAILOVERS = Counter("kvbaton_failovers", "Attempts that failed and were followed by another")
MIGRATIONS = Counter("kvbaton_migrations", "Running sequences that moved to another worker with their pages")


@dataclass(frozen=True)
class DispatchContext:
    """What all request streams of an API server share."""

    scheduler: SchedulerClient
    workers: WorkerClients
    max_attempts: int
    outage_timeout: float
    parts: Parts = field(default_factory=dict)


class RequestStream:
    """The real `TokenStream`. It orders tokens from several workers by position, and retries after a failure."""

    def __init__(
        self, request: EngineRequest, context: DispatchContext, group: SampleGroup | None = None
    ) -> None:
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = 0
        self.retractions = 0
        self.weight_version = ""
        self.fingerprint = request.fingerprint
        self.logprobs = SequenceLogprobs(request.logprobs.first_position if request.logprobs else 0)
        self.request = request
        self._context = context
        self._inputs = SharedInputs(request, context.parts)
        self._output = array("i")
        self._length = len(request.prompt)  # with the output
        self._returned = 0  # of the output
        self._max_length = len(request.prompt) + max(1, request.max_tokens)  # workers always sample
        self._early: dict[int, int] = {}  # tokens that overtook an earlier one, by position
        self._end: FinishReason | Exception | None = None
        self._retries = Retries(context.max_attempts, context.outage_timeout, context.workers.dead)
        self._isolated = False  # in this attempt
        self._patient = request.patient
        self._arrival = time.monotonic()
        self._attempt: Attempt | None = None
        self._readable = Signal()
        self._signal = Signal()
        self._placement = scheduler_pb2.Placement()
        self._group = group
        self._waiting = group is not None and group.join(self)  # for another sample to compute the prompt
        self._near: list[str] = []  # incarnations of the workers that have the prompt cached
        self._rescoring = False  # the output is held back until its logprobs have come
        self._take_over(request.output)

    def _take_over(self, output: Sequence[int]) -> None:
        """Begin with the tokens that another API server has had."""
        request = self.request
        end = self._end_after(output[-1], self._length + len(output)) if output else None
        if end and request.rescores:  # a worker scores tokens only on its way to a new one
            output, end = output[:-1], None
        self._output.extend(output)
        self._length += len(output)
        request.meter(OUTPUT_TOKEN_BYTES * len(output))
        self._end, self._rescoring = end, request.rescores

    @property
    def ended(self) -> bool:
        return self._end is not None

    async def next(self) -> list[int]:
        while (self._returned == len(self._output) or self._rescoring) and self._end is None:
            self._readable.clear()
            await self._readable.wait()
        tokens = [] if self._rescoring else self._output[self._returned :].tolist()
        self._returned += len(tokens)
        if not isinstance(self._end, Exception):
            self.finish_reason = self._end
        elif not tokens:
            raise self._end
        return tokens

    def close(self) -> None:
        self._finish("abort")

    def _finish(self, end: FinishReason | Exception) -> None:
        self._end = self._end or end
        self._readable.set()
        self._signal.set()

    def follow(self, placement: scheduler_pb2.Placement, prompt_logprobs: list[bytes]) -> None:
        self._near = [placement.decode.incarnation, placement.prefill.incarnation]
        self._waiting, self._placement = False, placement
        self.logprobs.prompt = prompt_logprobs[:]
        self._signal.set()

    def _start_next_samples(self) -> None:
        if self._group:
            self._group.start_wave(self, self._placement, self.logprobs.prompt)

    def _on_token(self, position: int, token: int) -> None:
        self.weight_version = self._placement.weight_version
        if self._group and self._group.waits_for(self):
            self._signal.set()
        if not self.request.max_tokens:
            self._finish("length")
        elif position > self._length:
            self._early[position] = token
        while position == self._length and self._end is None:
            self._output.append(token)
            self._length += 1
            self._rescoring = False
            self.request.meter(OUTPUT_TOKEN_BYTES)
            self._readable.set()
            if end := self._end_after(token, self._length):
                self._finish(end)
            elif position + 1 in self._early:
                position, token = position + 1, self._early.pop(position + 1)
        if self._attempt:
            self._attempt.release_prefill()

    def _end_after(self, token: int, length: int) -> FinishReason | None:
        if token in self.request.sampling.stop_token_ids:
            return "stop"
        return "length" if length == self._max_length else None

    def _first_unscored(self) -> int:
        """The position in the output from which logprobs are still wanted."""
        return len(self.request.prompt) if self._rescoring else self._length

    def _on_logprobs(self, new: worker_pb2.PositionLogprobs) -> None:
        logprobs = self.logprobs
        if new.position == logprobs.next_in_prompt < len(self.request.prompt):
            logprobs.prompt.append(new.SerializeToString())
        elif new.position >= self._first_unscored():  # if not, a worker that took over has sent it again
            data = logprobs.output[new.position] = new.SerializeToString()
            self.request.meter(POSITION_OVERHEAD_BYTES + len(data))

    def _on_usage(self, usage: worker_pb2.Usage) -> None:
        self.retractions += usage.retractions
        if usage.cached_tokens and not self._output:
            self.cached_tokens = usage.cached_tokens

    async def run(self) -> None:
        """Make attempts until the sequence ends."""
        try:
            await self._signal.until(lambda: self._end or not self._waiting)
            while self._end is None:
                if pause := await self._try_once():
                    await self._signal.until(lambda: self._end, pause)
        except PoisonRequest as error:  # not UNAVAILABLE, which clients would send again
            message = f"workers die when they run this request, even alone: {error}"
            self._finish(RequestError(StatusCode.INVALID_ARGUMENT, message))
        except GiveUp as error:
            self._finish(RequestError(StatusCode.UNAVAILABLE, str(error), retry_after=1.0))
        self._start_next_samples()
        self._inputs.close()
        self.request.on_end()

    async def _try_once(self) -> float:
        """Place the sequence and run it. Returns the seconds to wait before the next try."""
        retries, length, requested_at = self._retries, self._length, time.monotonic()
        self._isolated = retries.isolated
        placement = await self._place()
        self._patient = True
        if placement is None:
            return 0.0
        if placement.refusal == scheduler_pb2.REFUSAL_QUEUE_FULL:
            self._finish(RequestError(StatusCode.RESOURCE_EXHAUSTED, placement.detail, retry_after=1.0))
            return 0.0
        if placement.refusal:
            pinned = " with the fingerprint that the stream began on" if self.request.output else ""
            return retries.after_refusal(placement.detail + pinned, requested_at, time.monotonic())
        finish = await self._run_attempt(placement)
        if finish is None:
            return 0.0
        if finish.outcome == worker_pb2.OUTCOME_INVALID:
            self._finish(InvalidOption(finish.field, finish.detail))
            return 0.0
        workers = {placement.decode.incarnation, placement.prefill.incarnation}
        pause = retries.after_attempt(finish, workers, self._length - length, time.monotonic())
        if finish.outcome == worker_pb2.OUTCOME_FAILED:
            FAILOVERS.inc()
            log.warning(
                "request %r resumes at token %d: %s", self.request.request_id, self._length, finish.detail
            )
        return pause

    async def _place(self, migrating: Attempt | None = None) -> scheduler_pb2.Placement | None:
        """Get a placement from the scheduler. None if the sequence ends, or `migrating` can no longer migrate."""
        request, scheduler = self.request, self._context.scheduler
        placements: list[scheduler_pb2.Placement] = []

        def on_placement(placement: scheduler_pb2.Placement) -> None:
            placements.append(placement)
            self._signal.set()

        route = scheduler_pb2.RouteRequest(
            length=self._length,
            max_new_tokens=self._attempt_length() - self._length,
            priority=request.priority,
            tenant=request.tenant,
            weight=request.weight,
            blocks=self._inputs.blocks(self._output),
            fingerprint=self.fingerprint if migrating or self._output else "",
            avoid=self._context.workers.to_avoid(),
            migration=migrating is not None,
            needs_prefill=self._retries.needs_prefill,
            no_handoff=self._retries.no_handoff,
            isolated=self._isolated,
            patient=self._patient,
            call=request.call_id,
            suspects=self._retries.suspects,
            near=self._near,
            adapter=request.adapter,
            age=time.monotonic() - self._arrival,
            traceparent=request.traceparent,
        )
        if migrating and migrating.decode:
            route.avoid.append(migrating.decode.worker.peer.incarnation)
        route_id = scheduler.route(route, on_placement)

        def obsolete() -> bool:
            return self._end is not None or (migrating is not None and not migrating.can_migrate)

        await self._signal.until(lambda: placements or obsolete())
        if obsolete():
            scheduler.release(scheduler_pb2.Release(id=route_id))
            return None
        return placements[0]

    async def _run_attempt(self, placement: scheduler_pb2.Placement) -> worker_pb2.Finish | None:
        """Returns what ended the attempt, or None if the sequence is over."""
        context, request, length = self._context, self.request, self._length
        workers = {
            "kvbaton.decode_worker": placement.decode.id,
            "kvbaton.prefill_worker": placement.prefill.id,
        }
        stages = Stages(request.traceparent, workers | {"kvbaton.position": self._length})
        stages.enter("dispatch")
        if placement.fingerprint != self._placement.fingerprint and not self._output:
            # The prompt's logprobs must all come from the weights that sample the first token.
            self.logprobs = SequenceLogprobs(self.logprobs.first_position)
        self._placement, self.fingerprint = placement, placement.fingerprint
        self._early.clear()
        attempt = self._attempt = Attempt(
            context.scheduler,
            context.workers,
            self._signal,
            self._on_token,
            self._on_logprobs,
            self._on_usage,
            lambda start, worker: self._inputs.add_to(start, self._output, worker),
        )
        attempt.begin(placement, self._start_command())

        def over() -> bool:
            return self._end is not None or attempt.failure is not None

        def should_migrate() -> bool:
            return attempt.should_migrate and not self._isolated

        def settled(migrations: int) -> bool:
            return over() or attempt.migrations > migrations

        def samples_can_start() -> bool:
            waited_for = self._group is not None and self._group.waits_for(self)
            return waited_for and bool(self._output) and attempt.prefill is None

        while (
            await self._signal.until(lambda: over() or samples_can_start() or should_migrate()) and not over()
        ):
            if samples_can_start():
                self._start_next_samples()
                continue
            target = await self._place(migrating=attempt)
            if target and not target.refusal:
                attempt.migrate(target, self._start_command())
                stages.event("migration")
            await self._signal.until(partial(settled, attempt.migrations), MIGRATION_RETRY_SECONDS)
        failure = None if self._end else attempt.failure
        computed = failure is None and self._output
        attempt.close(
            self._inputs.blocks(self._output) if computed else [], self._length - length if computed else 0
        )
        self._attempt = None  # it refers to us, and a cycle would keep the request in memory
        MIGRATIONS.inc(attempt.migrations)
        cause = failure.detail if failure else None
        if failure and failure.outcome == worker_pb2.OUTCOME_INVALID:  # its detail may quote the request
            cause = f"invalid {failure.field}"
        stages.close(cause)
        return failure

    def _start_command(self) -> worker_pb2.Start:
        request = self.request
        start = worker_pb2.Start(
            request_id=request.request_id,
            prompt_length=len(request.prompt),
            max_length=self._attempt_length(),
            priority=request.priority,
            tenant=request.tenant,
            weight=request.weight,
            cache_salt=request.cache_salt,
            traceparent=request.traceparent,
            logprobs=request.logprobs,
            adapter=request.adapter,
            second_text=request.second_text,
            dp_rank=request.data_parallel_rank,
            isolated=self._isolated,
            multi_sequence=bool(request.call_id),
            recall_key=request.recall_key,
        )
        if request.logprobs:
            missing = self.logprobs.next_in_prompt
            start.logprobs.first_position = (
                missing if missing < len(request.prompt) else self._first_unscored()
            )
        return start

    def _attempt_length(self) -> int:
        """An isolated sequence has a worker to itself, so it runs there only until it has proved harmless."""
        return min(self._max_length, self._length + HEALTHY_TOKENS) if self._isolated else self._max_length
