"""One sequence from submission to its last token, over as many attempts as it takes."""

import logging
import time
from array import array
from dataclasses import dataclass, field

from grpc import StatusCode
from prometheus_client import Counter

from kvbaton.errors import InvalidOption, RequestError
from kvbaton.observability.telemetry import Stages
from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1 import scheduler_pb2, worker_pb2

from ..admission.cost import OUTPUT_TOKEN_BYTES, SCORE_BYTES
from ..protocol.engine_request import EngineRequest, FinishReason
from ..protocol.logprobs import Scores
from .attempt import Attempt
from .retries import HEALTHY_TOKENS, Deadly, GiveUp, Retries
from .scheduler_client import SchedulerClient
from .shared_inputs import Parts, Payload
from .worker_client import WorkerClients

log = logging.getLogger(__name__)
MIGRATION_RETRY_SECONDS = 1.0
WAVE_TOKENS = 2**18  # samples start in waves of so many prompt tokens, since a worker looks each prompt up
FAILOVERS = Counter("kvbaton_failovers", "Attempts that failed and were followed by another")
MIGRATIONS = Counter("kvbaton_migrations", "Running sequences that moved to another worker with their pages")


@dataclass(frozen=True)
class Routes:
    """What every flight of a tokenizer uses."""

    scheduler: SchedulerClient
    workers: WorkerClients
    max_attempts: int
    outage_timeout: float
    parts: Parts = field(default_factory=dict)


class RequestStream:
    """A TokenStream. Tokens come from several workers; their positions put them in order."""

    def __init__(self, job: EngineRequest, routes: Routes, leader: "RequestStream | None" = None) -> None:
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = 0
        self.retractions = 0
        self.weight_version = ""
        self.scores = Scores(job.scoring.first_position if job.scoring else 0)
        self.job = job
        self._routes = routes
        self._payload = Payload(job, routes.parts)
        self._output = array("i")
        self._length = len(job.prompt)  # with the output
        self._returned = 0  # of the output
        self._max_length = len(job.prompt) + max(1, job.max_tokens)  # workers always sample
        self._early: dict[int, int] = {}  # tokens that overtook an earlier one, by position
        self._end: FinishReason | Exception | None = None
        self._retries = Retries(routes.max_attempts, routes.outage_timeout, routes.workers.dead)
        self._isolated = False  # in this attempt
        self._arrival = time.monotonic()
        self._attempt: Attempt | None = None
        self._readable = Signal()
        self._signal = Signal()
        self._placement = scheduler_pb2.Placement()
        self._followers: list[
            RequestStream
        ] = []  # other samples, which wait until this one's prompt is computed
        self._following = leader is not None
        self._near: list[str] = []
        if leader:
            leader._followers.append(self)

    async def next(self) -> list[int]:
        while self._returned == len(self._output) and self._end is None:
            self._readable.clear()
            await self._readable.wait()
        tokens, self._returned = self._output[self._returned :].tolist(), len(self._output)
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

    def _let_followers_go(self) -> None:
        """One wave of them. Its first member leads the rest."""
        waiting, self._followers = [each for each in self._followers if each._end is None], []
        count = max(1, WAVE_TOKENS // len(self.job.prompt))
        for follower in waiting[:count]:
            follower._near = [self._placement.decode.incarnation, self._placement.prefill.incarnation]
            follower._following, follower._placement = False, self._placement
            follower.scores.prompt = self.scores.prompt[:]
            follower._signal.set()
        if waiting:
            waiting[0]._followers = waiting[count:]

    def _on_token(self, position: int, token: int) -> None:
        self.weight_version = self._placement.weight_version
        if self._followers:
            self._signal.set()
        if not self.job.max_tokens:
            self._finish("length")
        elif position > self._length:
            self._early[position] = token
        while position == self._length and self._end is None:
            self._output.append(token)
            self._length += 1
            self.job.meter(OUTPUT_TOKEN_BYTES)
            self._readable.set()
            if token in self._payload.stop_tokens:
                self._finish("stop")
            elif self._length == self._max_length:
                self._finish("length")
            elif position + 1 in self._early:
                position, token = position + 1, self._early.pop(position + 1)
        if self._attempt:
            self._attempt.release_prefill()

    def _on_logprobs(self, score: worker_pb2.PositionLogprobs) -> None:
        scores = self.scores
        if score.position == scores.next_in_prompt < len(self.job.prompt):
            scores.prompt.append(score.SerializeToString())
        elif score.position >= self._length:  # if not, a worker that took over has scored it again
            data = scores.output[score.position] = score.SerializeToString()
            self.job.meter(SCORE_BYTES + len(data))

    def _on_usage(self, usage: worker_pb2.Usage) -> None:
        self.retractions += usage.retractions
        if usage.cached_tokens and not self._output:
            self.cached_tokens = usage.cached_tokens

    async def fly(self) -> None:
        try:
            await self._signal.until(lambda: self._end or not self._following)
            while self._end is None:
                if pause := await self._try_once():
                    await self._signal.until(lambda: self._end, pause)
        except Deadly as error:  # not UNAVAILABLE, which clients would send again
            message = f"workers die when they run this request, even alone: {error}"
            self._finish(RequestError(StatusCode.INVALID_ARGUMENT, message))
        except GiveUp as error:
            self._finish(RequestError(StatusCode.UNAVAILABLE, str(error), retry_after=1.0))
        self._let_followers_go()
        self._payload.close()
        self.job.on_end()

    async def _try_once(self) -> float:
        """Place the sequence and run it. Returns the seconds to wait before the next try."""
        retries, length, asked_at = self._retries, self._length, time.monotonic()
        self._isolated = retries.isolated
        placement = await self._place()
        if placement is None:
            return 0.0
        if placement.refusal == scheduler_pb2.REFUSAL_QUEUE_FULL:
            self._finish(RequestError(StatusCode.RESOURCE_EXHAUSTED, placement.detail, retry_after=1.0))
            return 0.0
        if placement.refusal:
            return retries.after_refusal(placement.detail, asked_at, time.monotonic())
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
                "request %r resumes at token %d: %s", self.job.request_id, self._length, finish.detail
            )
        return pause

    async def _place(self, leaving: Attempt | None = None) -> scheduler_pb2.Placement | None:
        """Returns None if the sequence ends, or the attempt that is `leaving` its worker fails, in the meantime."""
        job, scheduler = self.job, self._routes.scheduler
        answers: list[scheduler_pb2.Placement] = []

        def answer(placement: scheduler_pb2.Placement) -> None:
            answers.append(placement)
            self._signal.set()

        ask = scheduler_pb2.RouteRequest(
            length=self._length,
            max_new_tokens=self._attempt_length() - self._length,
            priority=job.priority,
            blocks=self._payload.blocks(self._output),
            fingerprint=self._placement.fingerprint if leaving or self._output else "",
            avoid=self._routes.workers.to_avoid(),
            migration=leaving is not None,
            needs_prefill=self._retries.needs_prefill,
            no_handoff=self._retries.no_handoff,
            isolated=self._isolated,
            call=job.wide_call,
            suspects=self._retries.suspects,
            near=self._near,
            adapter=job.adapter,
            age=time.monotonic() - self._arrival,
            traceparent=job.traceparent,
        )
        if leaving and leaving.decode:
            ask.avoid.append(leaving.decode.worker.peer.incarnation)
        number = scheduler.ask(ask, answer)

        def moot() -> bool:
            return self._end is not None or (leaving is not None and not leaving.can_migrate)

        await self._signal.until(lambda: answers or moot())
        if moot():
            scheduler.release(scheduler_pb2.Release(id=number))
            return None
        return answers[0]

    async def _run_attempt(self, placement: scheduler_pb2.Placement) -> worker_pb2.Finish | None:
        """Returns what ended the attempt, or None if the sequence is over."""
        routes, job = self._routes, self.job
        workers = {
            "kvbaton.decode_worker": placement.decode.id,
            "kvbaton.prefill_worker": placement.prefill.id,
        }
        stages = Stages(job.traceparent, workers | {"kvbaton.position": self._length})
        stages.enter("dispatch")
        if placement.fingerprint != self._placement.fingerprint and not self._output:
            # The prompt's scores must all be of the weights that make the first token.
            self.scores = Scores(self.scores.first_position)
        self._placement = placement
        self._early.clear()
        attempt = self._attempt = Attempt(
            routes.scheduler,
            routes.workers,
            self._signal,
            self._on_token,
            self._on_logprobs,
            self._on_usage,
            lambda start, link: self._payload.complete(start, self._output, link),
        )
        attempt.begin(placement, self._start())

        def over() -> bool:
            return self._end is not None or attempt.failure is not None

        def should_migrate() -> bool:
            return attempt.should_migrate and not self._isolated

        def prompt_is_home() -> bool:
            return bool(self._followers and self._output) and attempt.prefill is None

        while await self._signal.until(lambda: over() or prompt_is_home() or should_migrate()) and not over():
            if prompt_is_home():
                self._let_followers_go()
                continue
            target = await self._place(leaving=attempt)
            if target and not target.refusal:
                attempt.migrate(target, self._start())
                stages.event("migration")
            moves = attempt.migrations
            await self._signal.until(lambda: over() or attempt.migrations > moves, MIGRATION_RETRY_SECONDS)  # noqa: B023
        failure = None if self._end else attempt.failure
        computed = failure is None and self._output
        attempt.close(self._payload.blocks(self._output) if computed else [])
        self._attempt = None  # it refers to us, and a cycle would keep the job in memory
        MIGRATIONS.inc(attempt.migrations)
        cause = failure.detail if failure else None
        if failure and failure.outcome == worker_pb2.OUTCOME_INVALID:  # its detail may quote the request
            cause = f"invalid {failure.field}"
        stages.close(cause)
        return failure

    def _start(self) -> worker_pb2.Start:
        job = self.job
        start = worker_pb2.Start(
            request_id=job.request_id,
            prompt_length=len(job.prompt),
            max_length=self._attempt_length(),
            priority=job.priority,
            cache_salt=job.cache_salt,
            traceparent=job.traceparent,
            scoring=job.scoring,
            adapter=job.adapter,
            second_text=job.second_text,
            replica=job.replica,
            isolated=self._isolated,
            multi_sequence=bool(job.wide_call),
        )
        if job.scoring:
            unscored = self.scores.next_in_prompt
            start.scoring.first_position = unscored if unscored < len(job.prompt) else self._length
        return start

    def _attempt_length(self) -> int:
        """In isolation it has a worker to itself, so it stays only until it has proved harmless."""
        return min(self._max_length, self._length + HEALTHY_TOKENS) if self._isolated else self._max_length
