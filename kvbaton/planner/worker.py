"""A simulated worker: its KV pool, the requests that wait for it, its link, and what its heartbeats say."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from kvbaton.cluster.prefix_hash import HOST, INDEX_TOKENS, PEER
from kvbaton.config.settings import EngineSettings
from kvbaton.v1.mesh_pb2 import WORKER_STATE_READY, Member, Role

from .cache import Cache, Index
from .clock import Clock
from .deployment import Deployment
from .engine import Engine, Listener
from .job import Job

_PAGE = EngineSettings.page_size


@dataclass(slots=True)
class Claim:
    """A request's part of the pool."""

    job: Job
    tokens: int  # with those reserved for its output
    on_admitted: Callable[[Job, int], None]  # with the tokens that the caches had
    shared: int = 0  # this many of its first blocks are in the cache


class Worker:
    def __init__(
        self, name: str, role: Role, deployment: Deployment, clock: Clock, index: Index, listener: Listener
    ) -> None:
        spec = deployment.worker
        self.engine = Engine(clock, spec, deployment.pacing, listener)
        self.cache = Cache(name, spec.host_tokens, index)
        self.member = _describe(name, role, deployment)
        self.beating = False
        self._spec, self._clock, self._link_speed = spec, clock, deployment.link_speed
        self._waiting: deque[Claim] = deque()
        self._admitted: dict[Job, Claim] = {}
        self._own_tokens = 0  # of the admitted claims, outside the cache
        self._reading = self._sending = 0.0  # until when each direction of its link is busy

    @property
    def idle(self) -> bool:
        return not (self._admitted or self._waiting)

    def claim(self, job: Job, on_admitted: Callable[[Job, int], None], *, decodes: bool) -> None:
        """Queue for the pool. A real reserve moves along with the stream, and this one is its mean."""
        output, reserve = decodes * (job.request.output_tokens - 1), self._spec.reserve_tokens
        grown = output if output <= reserve else output - (output - reserve) ** 2 // (2 * output)
        self._waiting.append(Claim(job, job.request.input_tokens + grown, on_admitted))
        self._admit()

    def publish(self, job: Job) -> None:
        """Its prompt's KV is here."""
        self._share(self._admitted[job], len(job.keys))

    def release(self, job: Job) -> None:
        claim = self._admitted.pop(job)
        self._own_tokens -= claim.tokens - claim.shared * INDEX_TOKENS
        self.cache.release(job.keys[: claim.shared])
        self._admit()

    def read(self, peer: "Worker", tokens: int) -> float:
        """When the KV of so many tokens will have come. Transfers queue at both ends."""
        now, seconds = self._clock.now, tokens * self._spec.token_bytes / self._link_speed
        self._reading = max(now, self._reading) + seconds
        peer._sending = max(now, peer._sending) + seconds
        return max(self._reading, peer._sending)

    def heartbeat(self) -> Member:
        self.member.beat += 1
        (member := Member()).CopyFrom(self.member)
        load, waiting = member.load, self._waiting
        load.streams, load.stream_tokens = self.engine.streams
        load.running = min(len(self._admitted), load.streams + bool(self.engine.prefill_tokens))
        load.waiting = len(self._admitted) + len(waiting) - load.running
        load.prefill_tokens, load.kv_tokens = self.engine.prefill_tokens, self._used_tokens
        load.pages_held = load.kv_tokens // _PAGE
        for claim in waiting:
            load.kv_tokens += claim.tokens
            if (claim.job.choice.prefill or claim.job.choice.decode).incarnation == member.peer.incarnation:
                load.prefill_tokens += claim.job.request.input_tokens
        return member

    @property
    def _used_tokens(self) -> int:
        return self._own_tokens + self.cache.held_tokens

    def _admit(self) -> None:
        spec, cache = self._spec, self.cache
        while self._waiting and len(self._admitted) < spec.max_running:
            claim, cached, loaded = self._waiting[0], 0, 0
            keys = claim.job.keys
            if self._admitted and self._used_tokens + claim.tokens - cache.in_use(keys) > spec.kv_tokens:
                return
            self._admitted[claim.job] = self._waiting.popleft()
            self._own_tokens += claim.tokens
            if keys:
                reach = cache.reach(keys)
                cached, loaded = reach.host, reach.host - reach.pool
                self._share(claim, cached // INDEX_TOKENS)
            cache.trim(spec.kv_tokens - self._used_tokens)
            self._clock.after(
                loaded * spec.token_bytes / spec.host_speed, claim.on_admitted, claim.job, cached
            )

    def _share(self, claim: Claim, blocks: int) -> None:
        self.cache.hold(claim.job.keys[claim.shared : blocks])
        self._own_tokens -= (blocks - claim.shared) * INDEX_TOKENS
        claim.shared = blocks


def _describe(name: str, role: Role, deployment: Deployment) -> Member:
    spec = deployment.worker
    speeds = {HOST: spec.host_speed, PEER: deployment.link_speed}
    tiers = [
        {"name": tier, "cost": spec.token_bytes / each / spec.costs.token} for tier, each in speeds.items()
    ]
    return Member(
        peer={"id": name, "incarnation": name, "tp": spec.tp},
        role=role,
        deployed_role=role,
        state=WORKER_STATE_READY,
        max_length=spec.max_length,
        pages=spec.kv_tokens // _PAGE,
        page_size=_PAGE,
        page_bytes=round(_PAGE * spec.token_bytes),
        max_running=spec.max_running,
        reserve_tokens=spec.reserve_tokens,
        prefix_cache=True,
        step_costs=spec.costs.encode(),
        link_speed=deployment.link_speed,
        load={"tiers": tiers},
    )
