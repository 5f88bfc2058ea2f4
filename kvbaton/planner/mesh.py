"""Takes requests through the scheduler's real `Router` and simulated workers, as an API server would."""

import random
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvbaton.cluster.prefix_hash import PEER, indexed
from kvbaton.config.settings import TargetSettings
from kvbaton.kvstore.members import gather_seconds
from kvbaton.loadgen.workload import Request
from kvbaton.scheduler.queueing.ticket import Ticket
from kvbaton.scheduler.router import TICK_SECONDS, Router
from kvbaton.scheduler.routing.candidates import Need
from kvbaton.scheduler.routing.placement import Miss
from kvbaton.v1.mesh_pb2 import ROLE_DECODE, ROLE_PREFILL, ROLE_UNIFIED, Role

from .cache import Index
from .clock import Clock
from .deployment import Deployment
from .engine import Listener
from .job import Job, block_hashes
from .worker import Worker

FRONT_SECONDS = 0.005  # that HTTP and the calls between services add to a first token
ROOM_SECONDS = 0.005  # that the calls of a handoff add to its transfer


@dataclass
class Outcome:
    # TTFT and TPOT, by request.
    latencies: dict[int, tuple[float, float | None]] = field(default_factory=dict)
    refused: int = 0
    last_sent: float = 0.0
    seconds: float = 0.0  # until the last request ended
    open_seconds: float = 0.0  # of all requests together
    handoffs: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    role_changes: int = 0
    roles: Counter[str] = field(default_factory=Counter)  # when the last request was sent


def simulate(deployment: Deployment, requests: Sequence[Request], seed: int = 0) -> Outcome:
    """`requests` are in order of arrival."""
    return Mesh(deployment, requests, seed).run()


class Mesh:
    def __init__(self, deployment: Deployment, requests: Sequence[Request], seed: int) -> None:
        self._clock, self._index, self._outcome = Clock(), Index(), Outcome()
        layout, targets = deployment.layout, TargetSettings(**vars(deployment.targets))
        self._router = Router(layout.settings, targets, random.Random(seed))
        roles = (
            [ROLE_UNIFIED] * layout.unified + [ROLE_PREFILL] * layout.prefill + [ROLE_DECODE] * layout.decode
        )
        listener = Listener(self._on_chunk, self._finish)
        self._workers = {
            str(name): Worker(str(name), role, deployment, self._clock, self._index, listener)
            for name, role in enumerate(roles)
        }
        self._beat_seconds = gather_seconds(len(roles))
        self._requests, self._unsent, self._open, self._queued = requests, len(requests), 0, 0
        self._sessions: dict[str, deque[int]] = {}  # those with an open turn, and the turns that wait for it

    def run(self) -> Outcome:
        for worker in self._workers.values():
            self._router.fleet.update(worker.heartbeat())
        self._clock.at(self._requests[0].at, self._arrive, 0)
        self._tick()
        self._clock.run()
        return self._outcome

    # The client

    def _arrive(self, number: int) -> None:
        if number + 1 < len(self._requests):
            self._clock.at(self._requests[number + 1].at, self._arrive, number + 1)
        if (session := self._requests[number].session) in self._sessions:
            self._sessions[session].append(number)
            return
        if session:
            self._sessions[session] = deque()
        self._send(number)

    def _send(self, number: int) -> None:
        now, request = self._clock.now, self._requests[number]
        job, blocks, answer = Job(number, request, now), [], None
        if request.blocks:
            job.keys = list(indexed(blocks := block_hashes(request)))
            answer = self._index.lookup(job.keys, now) if job.keys and len(self._workers) > 1 else None
        need = Need(request.input_tokens, request.output_tokens, blocks, answer=answer)
        job.ticket = Ticket(need, {}, "", 0, now, job)
        self._router.add(job.ticket)
        self._unsent, self._open, self._queued = self._unsent - 1, self._open + 1, self._queued + 1
        if not self._unsent:
            self._outcome.last_sent = now
            roles = (Role.Name(each.member.role) for each in self._workers.values())
            self._outcome.roles.update(each.removeprefix("ROLE_").lower() for each in roles)
        self._serve()

    def _close(self, job: Job) -> None:
        self._open, self._outcome.seconds = self._open - 1, self._clock.now
        self._outcome.open_seconds += self._clock.now - job.sent
        if session := job.request.session:
            if self._sessions[session]:
                self._clock.after(0, self._send, self._sessions[session].popleft())
            else:
                del self._sessions[session]

    # The scheduler

    def _serve(self) -> None:
        for ticket, result in list(self._router.serve(self._clock.now)) if self._queued else ():
            self._queued -= 1
            if isinstance(result, Miss):
                self._outcome.refused += 1
                self._close(ticket.owner)
            else:
                ticket.owner.choice = result
                decode = self._touch(result.decode.incarnation)
                decode.claim(ticket.owner, self._reserved if result.prefill else self._admitted, decodes=True)

    def _tick(self) -> None:
        for view, role in self._router.tick(self._clock.now):
            self._outcome.role_changes += 1
            self._touch(view.incarnation).member.role = role
        self._serve()
        if self._unsent or self._open:
            self._clock.after(TICK_SECONDS, self._tick)

    def _touch(self, name: str) -> Worker:
        """A worker that is about to change. It sends heartbeats until it is idle again."""
        if not (worker := self._workers[name]).beating:
            worker.beating = True
            self._clock.after(FRONT_SECONDS, self._beat, worker)
        return worker

    def _beat(self, worker: Worker) -> None:
        self._router.fleet.update(worker.heartbeat())
        worker.beating = not worker.idle
        if worker.beating:
            self._clock.after(self._beat_seconds, self._beat, worker)
        self._serve()

    # The workers

    def _pair(self, job: Job) -> tuple[Worker, Worker]:
        """The worker that computes its prompt, and the one that generates. They may be the same."""
        prefill, decode = job.choice.prefill or job.choice.decode, job.choice.decode
        return self._workers[prefill.incarnation], self._workers[decode.incarnation]

    def _reserved(self, job: Job, cached: int) -> None:
        """The decode worker has pages for a handoff."""
        job.on_decode = cached
        self._outcome.handoffs += 1
        self._touch(job.choice.prefill.incarnation).claim(job, self._admitted, decodes=False)

    def _admitted(self, job: Job, cached: int) -> None:
        source = job.choice.source
        if source and source.worker.costs[PEER] < 1:
            lender = self._workers[source.worker.incarnation]
            if (lent := lender.cache.reach(job.keys).host) > cached:
                self._clock.at(self._pair(job)[0].read(lender, lent - cached), self._compute, job, lent)
                return
        self._compute(job, cached)

    def _compute(self, job: Job, cached: int) -> None:
        prefill, decode = self._pair(job)
        self._outcome.prompt_tokens += job.request.input_tokens
        self._outcome.cached_tokens += cached
        self._on_chunk(job, cached)
        prefill.engine.add_prompt(job, cached, decodes=prefill is decode)

    def _on_chunk(self, job: Job, computed: int) -> None:
        prefill, decode = self._pair(job)
        if prefill is not decode and computed > job.on_decode:
            job.transferred, job.on_decode = decode.read(prefill, computed - job.on_decode), computed
        if computed == job.request.input_tokens:
            job.first_token = self._clock.now
            prefill.publish(job)
            if prefill is decode:
                self._end_prefill(job)
            else:
                self._clock.at(job.transferred + ROOM_SECONDS, self._end_prefill, job)

    def _end_prefill(self, job: Job) -> None:
        prefill, decode = self._pair(job)
        self._router.end_prefill(job.choice, self._clock.now)
        if prefill is not decode:
            prefill.release(job)
            decode.publish(job)
        if job.request.output_tokens == 1:
            self._finish(job)
        elif prefill is not decode:
            decode.engine.add_stream(job)
        self._serve()

    def _finish(self, job: Job) -> None:
        now, tokens = self._clock.now, job.request.output_tokens
        tpot = (now - job.first_token) / (tokens - 1) if tokens > 1 else None
        self._outcome.latencies[job.number] = job.first_token - job.sent + FRONT_SECONDS, tpot
        self._pair(job)[1].release(job)
        self._router.end(job.ticket, job.choice, now, tokens)
        job.ticket = None  # it refers back to the job
        self._close(job)
        self._serve()
