"""One sequence from submission to its last token, over as many attempts as it takes."""

import logging
import time
from dataclasses import dataclass

from grpc import StatusCode
from prometheus_client import Counter

from kvbaton.blocks import block_hashes
from kvbaton.errors import RequestError
from kvbaton.lifecycle import Signal
from kvbaton.telemetry import Stages
from kvbaton.v1 import scheduler_pb2, worker_pb2

from ..job import FinishReason, Job, Rejected
from .attempt import Attempt
from .retries import GiveUp, Retries
from .scheduler_link import SchedulerLink
from .worker_links import WorkerLinks

log = logging.getLogger(__name__)
MIGRATION_RETRY_SECONDS = 1.0
FAILOVERS = Counter("kvbaton_failovers", "Attempts that failed and were followed by another")
MIGRATIONS = Counter("kvbaton_migrations", "Running sequences that moved to another worker with their pages")


@dataclass(frozen=True)
class Routes:
    """What every flight of a tokenizer uses."""

    scheduler: SchedulerLink
    workers: WorkerLinks
    max_attempts: int
    outage_timeout: float


class Flight:
    """A TokenStream. Tokens come from several workers; their positions put them in order."""

    def __init__(self, job: Job, routes: Routes, leader: "Flight | None" = None) -> None:
        self.finish_reason: FinishReason | None = None
        self.cached_tokens = 0
        self.retractions = 0
        self.weight_version = ""
        self.scores: dict[int, worker_pb2.Score] = {}
        self.job = job
        self._routes = routes
        self._tokens = list(job.prompt)
        self._returned = len(job.prompt)
        self._max_length = len(job.prompt) + max(1, job.max_tokens)  # workers always sample
        self._unscored = job.scoring.first_position if job.scoring else 0  # in the prompt
        self._stop_tokens = frozenset(job.choice.stop_token_ids)
        self._early: dict[int, int] = {}  # tokens that overtook an earlier one, by position
        self._end: FinishReason | Exception | None = None
        self._retries = Retries(routes.max_attempts, routes.outage_timeout)
        self._arrival = time.monotonic()
        self._attempt: Attempt | None = None
        self._readable = Signal()
        self._signal = Signal()
        # What the prefix cache tells apart, as far as placement needs to guess it.
        self._salt = job.adapter + job.cache_salt + "".join(inlay.digest.hex() for inlay in job.inlays[:1])
        self._placement = scheduler_pb2.Placement()
        self._followers: list[Flight] = []  # other samples, which wait until this one's prompt is computed
        self._following = leader is not None
        self._near: list[str] = []
        if leader:
            leader._followers.append(self)

    async def next(self) -> list[int]:
        while self._returned == len(self._tokens) and self._end is None:
            self._readable.clear()
            await self._readable.wait()
        tokens, self._returned = self._tokens[self._returned :], len(self._tokens)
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
        for follower in self._followers:
            follower._near = [self._placement.decode.incarnation, self._placement.prefill.incarnation]
            follower._following, follower._placement = False, self._placement
            follower._signal.set()
        self._followers.clear()

    def _on_token(self, position: int, token: int) -> None:
        self.weight_version = self._placement.weight_version
        if self._followers:
            self._signal.set()
        if not self.job.max_tokens:
            self._finish("length")
        elif position > len(self._tokens):
            self._early[position] = token
        while position == len(self._tokens) and self._end is None:
            self._tokens.append(token)
            self._readable.set()
            if token in self._stop_tokens:
                self._finish("stop")
            elif len(self._tokens) == self._max_length:
                self._finish("length")
            elif position + 1 in self._early:
                position, token = position + 1, self._early.pop(position + 1)
        if self._attempt:
            self._attempt.prefill_done()

    def _on_score(self, score: worker_pb2.Score) -> None:
        if score.position == self._unscored < len(self.job.prompt):
            self._unscored += 1
            for follower in self._followers:
                follower._on_score(score)
        elif score.position < len(self._tokens):  # a worker that took over has scored it again
            return
        self.scores[score.position] = score

    def _forget_scores(self) -> None:
        """The prompt's scores must all be of the weights that make the first token."""
        for flight in (self, *self._followers):
            flight.scores.clear()
            flight._unscored = self.job.scoring.first_position if self.job.scoring else 0

    def _on_tally(self, tally: worker_pb2.Tally) -> None:
        self.retractions += tally.retractions
        if tally.cached_tokens and len(self._tokens) == len(self.job.prompt):
            self.cached_tokens = tally.cached_tokens

    async def fly(self) -> None:
        try:
            await self._signal.until(lambda: self._end or not self._following)
            while self._end is None:
                if pause := await self._try_once():
                    await self._signal.until(lambda: self._end, pause)
        except GiveUp as error:
            self._finish(RequestError(StatusCode.UNAVAILABLE, str(error), retry_after=1.0))
        self._let_followers_go()

    async def _try_once(self) -> float:
        """Place the sequence and run it. Returns the seconds to wait before the next try."""
        retries, length, asked_at = self._retries, len(self._tokens), time.monotonic()
        placement = await self._place()
        if placement is None:
            return 0.0
        if placement.refusal == scheduler_pb2.REFUSAL_QUEUE_FULL:
            self._finish(RequestError(StatusCode.RESOURCE_EXHAUSTED, placement.detail, retry_after=1.0))
            return 0.0
        if placement.refusal:
            return retries.after_refusal(placement.detail, asked_at, time.monotonic())
        ending = await self._run_attempt(placement)
        if ending is None:
            return 0.0
        if ending.outcome == worker_pb2.OUTCOME_INVALID:
            self._finish(Rejected(ending.field, ending.detail))
            return 0.0
        workers = {placement.decode.incarnation, placement.prefill.incarnation}
        pause = retries.after_attempt(ending, workers, len(self._tokens) - length, time.monotonic())
        if ending.outcome == worker_pb2.OUTCOME_FAILED:
            FAILOVERS.inc()
            log.warning(
                "request %r resumes at token %d: %s", self.job.request_id, len(self._tokens), ending.detail
            )
        return pause

    async def _place(self, leaving: Attempt | None = None) -> scheduler_pb2.Placement | None:
        """Returns None if the sequence ends, or the attempt that is `leaving` its worker fails, in the meantime."""
        job, scheduler = self.job, self._routes.scheduler
        answers: list[scheduler_pb2.Placement] = []

        def answer(placement: scheduler_pb2.Placement) -> None:
            answers.append(placement)
            self._signal.set()

        ask = scheduler_pb2.Ask(
            length=len(self._tokens),
            max_new_tokens=self._max_length - len(self._tokens),
            priority=job.priority,
            blocks=block_hashes(self._salt, self._tokens),
            fingerprint=self._placement.fingerprint if leaving or len(self._tokens) > len(job.prompt) else "",
            avoid=self._routes.workers.to_avoid(),
            migration=leaving is not None,
            needs_prefill=self._retries.needs_prefill,
            no_handoff=self._retries.no_handoff,
            suspects=self._retries.suspects,
            near=self._near,
            adapter=job.adapter,
            age=time.monotonic() - self._arrival,
            traceparent=job.traceparent,
        )
        if leaving and leaving.home:
            ask.avoid.append(leaving.home.link.peer.incarnation)
        number = scheduler.ask(ask, answer)

        def moot() -> bool:
            return self._end is not None or (
                leaving is not None and (bool(leaving.failure) or not leaving.home)
            )

        await self._signal.until(lambda: answers or moot())
        if moot():
            scheduler.release(scheduler_pb2.Release(id=number))
            return None
        return answers[0]

    async def _run_attempt(self, placement: scheduler_pb2.Placement) -> worker_pb2.Ending | None:
        """Returns what ended the attempt, or None if the sequence is over."""
        routes, job = self._routes, self.job
        workers = {
            "kvbaton.decode_worker": placement.decode.id,
            "kvbaton.prefill_worker": placement.prefill.id,
        }
        stages = Stages(job.traceparent, workers | {"kvbaton.position": len(self._tokens)})
        stages.enter("dispatch")
        if placement.fingerprint != self._placement.fingerprint and len(self._tokens) == len(job.prompt):
            self._forget_scores()
        self._placement = placement
        self._early.clear()
        attempt = self._attempt = Attempt(
            routes.scheduler, routes.workers, self._signal, self._on_token, self._on_score, self._on_tally
        )
        attempt.begin(placement, self._start())

        def over() -> bool:
            return self._end is not None or attempt.failure is not None

        def prompt_is_home() -> bool:
            return bool(self._followers) and len(self._tokens) > len(job.prompt) and attempt.source is None

        while (
            await self._signal.until(lambda: over() or prompt_is_home() or attempt.should_move) and not over()
        ):
            if prompt_is_home():
                self._let_followers_go()
                continue
            target = await self._place(leaving=attempt)
            if target and not target.refusal:
                attempt.move(target, self._start())
                stages.event("migration")
            moves = attempt.migrations
            await self._signal.until(lambda: over() or attempt.migrations > moves, MIGRATION_RETRY_SECONDS)  # noqa: B023
        failure = None if self._end else attempt.failure
        computed = failure is None and len(self._tokens) > len(job.prompt)
        attempt.close(block_hashes(self._salt, self._tokens) if computed else [])
        MIGRATIONS.inc(attempt.migrations)
        stages.close(failure.detail if failure else None)
        return failure

    def _start(self) -> worker_pb2.Start:
        job = self.job
        start = worker_pb2.Start(
            request_id=job.request_id,
            token_ids=self._tokens,
            prompt_length=len(job.prompt),
            max_length=self._max_length,
            choice=job.choice,
            priority=job.priority,
            cache_salt=job.cache_salt,
            traceparent=job.traceparent,
            scoring=job.scoring,
            adapter=job.adapter,
            inlays=job.inlays,
            second_text=job.second_text,
            replica=job.replica,
        )
        if job.scoring:
            in_prompt = self._unscored < len(job.prompt)
            start.scoring.first_position = self._unscored if in_prompt else len(self._tokens)
        return start
