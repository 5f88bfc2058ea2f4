"""The retry policy of one sequence. It does no I/O, and the caller passes in the time."""

from collections.abc import Collection
from dataclasses import dataclass, field

from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.kvstore_pb2 import CAUSE_DISCONNECTED

PAUSE_SECONDS = 0.1
# An attempt that gets this far shows that the request is not what broke the earlier ones.
HEALTHY_TOKENS = 16
# A route request that waited this long was in a working queue, so any earlier outage had ended.
QUEUED_SECONDS = 1.0
# After a worker has died in so many attempts in a row, a sequence runs alone until it proves harmless.
DEATHS_BEFORE_ISOLATION = 2


class GiveUp(Exception):
    """The sequence is out of attempts, or an outage has lasted too long."""


class PoisonRequest(GiveUp):
    """The sequence killed a worker that ran nothing else."""


@dataclass
class Retries:
    """A sequence's failures so far. Each method returns the seconds to wait before the next try, or raises GiveUp."""

    max_attempts: int
    outage_timeout: float
    dead: Collection[str] = ()  # incarnations of workers that have died; kept current by the caller
    failures: int = 0
    # What the next route request should say.
    suspects: set[str] = field(default_factory=set)
    needs_prefill: bool = False
    no_handoff: bool = False
    _lost_store: bool = False
    _stalled_since: float | None = None
    _failed_on: list[set[str]] = field(default_factory=list)  # the workers of each failed attempt

    @property
    def isolated(self) -> bool:
        return self._deaths() >= DEATHS_BEFORE_ISOLATION

    def after_refusal(self, detail: str, requested_at: float, now: float) -> float:
        """Nothing ran, so this is not a failed attempt. Only the outage timeout limits it."""
        if self._stalled_since is None or now - requested_at > QUEUED_SECONDS:
            self._stalled_since = now
        if now - self._stalled_since >= self.outage_timeout:
            raise GiveUp(detail)
        return PAUSE_SECONDS

    def after_attempt(self, finish: pb.Finish, workers: set[str], new_tokens: int, now: float) -> float:
        isolated = self.isolated
        if new_tokens >= HEALTHY_TOKENS:
            self.failures, self.no_handoff, self._lost_store, self._failed_on = 0, False, False, []
            if isolated:  # an isolated attempt ends here by design
                return 0.0
        if finish.outcome == pb.OUTCOME_PAUSED:  # the scheduler will hold it
            self._stalled_since = None
            return PAUSE_SECONDS
        if finish.outcome == pb.OUTCOME_REFUSED and not new_tokens:
            return self.after_refusal(finish.detail, now, now)
        self._stalled_since = None
        if finish.outcome == pb.OUTCOME_NEEDS_PREFILL:
            self.needs_prefill = True
        elif finish.cause == CAUSE_DISCONNECTED:  # try another KV store replica, and then do without
            self.no_handoff, self._lost_store = self.no_handoff or self._lost_store, True
        elif finish.outcome != pb.OUTCOME_REFUSED:
            self.failures += 1
            self._failed_on.append(workers)
            if self.failures == self.max_attempts:
                kind = PoisonRequest if isolated and self._lost_any(workers) else GiveUp
                raise kind(f"{self.failures} attempts failed; the last: {finish.detail}")
            if finish.cause:  # a handoff failed, and either side may be to blame
                self.suspects |= workers
                self.no_handoff = self.no_handoff or self.failures == self.max_attempts - 1
                if self._deaths():  # if a peer has died again, that news may come a moment later
                    return PAUSE_SECONDS
        return 0.0

    def _deaths(self) -> int:
        return sum(map(self._lost_any, self._failed_on))

    def _lost_any(self, workers: set[str]) -> bool:
        return any(worker in self.dead for worker in workers)
