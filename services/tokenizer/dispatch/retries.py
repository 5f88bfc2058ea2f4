"""What a sequence does after a setback. Plain policy: the caller brings the time."""

from dataclasses import dataclass, field

from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.kvstore_pb2 import CAUSE_DISCONNECTED

PAUSE_SECONDS = 0.1
# An attempt that gets this far shows that the request is not what broke the earlier ones.
HEALTHY_TOKENS = 16
# An ask that went unanswered for this long stood in a working queue, which ends any outage before it.
QUEUED_SECONDS = 1.0


class GiveUp(Exception):
    pass


@dataclass
class Retries:
    """Each method returns the seconds to wait before the next ask, or raises GiveUp."""

    max_attempts: int
    outage_timeout: float
    failures: int = 0
    # What the next ask should say.
    suspects: set[str] = field(default_factory=set)
    needs_prefill: bool = False
    no_handoff: bool = False
    _lost_store: bool = False
    _stalled_since: float | None = None

    def after_refusal(self, detail: str, asked_at: float, now: float) -> float:
        """Nothing ran, which says nothing about the request: only time limits this."""
        if self._stalled_since is None or now - asked_at > QUEUED_SECONDS:
            self._stalled_since = now
        if now - self._stalled_since >= self.outage_timeout:
            raise GiveUp(detail)
        return PAUSE_SECONDS

    def after_attempt(self, ending: pb.Ending, workers: set[str], new_tokens: int, now: float) -> float:
        if new_tokens >= HEALTHY_TOKENS:
            self.failures, self.no_handoff, self._lost_store = 0, False, False
        if ending.outcome == pb.OUTCOME_PAUSED:  # the scheduler will hold it
            self._stalled_since = None
            return PAUSE_SECONDS
        if ending.outcome == pb.OUTCOME_REFUSED and not new_tokens:
            return self.after_refusal(ending.detail, now, now)
        self._stalled_since = None
        if ending.outcome == pb.OUTCOME_NEEDS_PREFILL:
            self.needs_prefill = True
        elif ending.cause == CAUSE_DISCONNECTED:  # try another KV store replica, and then do without
            self.no_handoff, self._lost_store = self.no_handoff or self._lost_store, True
        elif ending.outcome != pb.OUTCOME_REFUSED:
            self.failures += 1
            if self.failures == self.max_attempts:
                raise GiveUp(f"{self.failures} attempts failed; the last: {ending.detail}")
            if ending.cause:  # a handoff failed, and either side may be to blame
                self.suspects |= workers
                self.no_handoff = self.no_handoff or self.failures == self.max_attempts - 1
        return 0.0
