"""Tenants' limits. They hold for all API servers together, since each tells the others what it has let through."""

import asyncio
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import grpc

from kvbaton.errors import RateLimited
from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1.scheduler_pb2 import TenantUsage, UsageReport

from . import metrics
from .dispatch.engine_client import EngineClient
from .protocol.tenant import Tenant

REPORT_SECONDS = 0.05
RENEW_SECONDS, LEASE_SECONDS = 1.0, 3.0  # open calls are reported again so often, and count for so long
# A client that has just ended a call on another API server can be here before that server's report.
NEWS_SECONDS = 0.25
# A call that resumes a stream may go this many times beyond a limit. It is charged all the same, since anyone can
# claim to resume.
RESUME_FACTOR = 2


@dataclass(slots=True)
class _Bucket:
    """A leaky bucket. It holds a minute's allowance, and takes a minute to lose that much."""

    per_minute: int = 0
    level: float = 0.0
    drained: float = 0.0

    def add(self, amount: int, per_minute: int) -> None:
        now = time.monotonic()
        left = max(0.0, self.level - (now - self.drained) * self.per_minute / 60)
        if per_minute < self.per_minute:  # what was within the old limit is no debt under the new one
            left *= per_minute / self.per_minute
        self.per_minute, self.level, self.drained = per_minute, max(0.0, left + amount), now

    def seconds_until_room(self, per_minute: int, factor: int) -> float:
        self.add(0, per_minute)
        return (self.level + 1 - factor * per_minute) * 60 / per_minute


@dataclass(slots=True)
class _Buckets:
    requests: _Bucket = field(default_factory=_Bucket)
    tokens: _Bucket = field(default_factory=_Bucket)


class RateLimits:
    """Admits calls that run the model, or refuses them with the time after which they would be admitted."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._id = secrets.randbits(64)
        self._buckets = defaultdict[str, _Buckets](_Buckets)
        self._open = Counter[str]()
        self._open_elsewhere: dict[int, tuple[float, dict[str, int]]] = {}  # by sender, with an expiry
        self._unreported = defaultdict[str, TenantUsage](TenantUsage)
        self._timer: asyncio.TimerHandle | None = None
        self._news = Signal()
        engine.on_usage = self._hear

    @asynccontextmanager
    async def admit(self, tenant: Tenant, *, resumed: bool) -> AsyncIterator[None]:
        """The call counts as open until the block ends."""
        name, factor = tenant.name, RESUME_FACTOR if resumed else 1
        if tenant.max_concurrency:
            most = factor * tenant.max_concurrency
            if self._open[name] < most <= self._open_anywhere(name):
                await self._news.until(lambda: self._open_anywhere(name) < most, NEWS_SECONDS)
            if self._open_anywhere(name) >= most:
                raise _refusal(tenant, "max_concurrency", 1)
        self.check_tokens(tenant, resumed=resumed)
        if per_minute := tenant.requests_per_minute:
            if (wait := self._buckets[name].requests.seconds_until_room(per_minute, factor)) > 0:
                raise _refusal(tenant, "requests_per_minute", wait)
            self._charge(tenant, requests=1)
        counted = 1 if name else 0  # even without a limit, since one may be set while the call is open
        self._count_open(name, counted)
        try:
            yield
        finally:
            self._count_open(name, -counted)

    def check_tokens(self, tenant: Tenant, *, resumed: bool) -> None:
        """Any room admits a call of any size. What it takes beyond that room delays the next one."""
        if per_minute := tenant.tokens_per_minute:
            bucket, factor = self._buckets[tenant.name].tokens, RESUME_FACTOR if resumed else 1
            if (wait := bucket.seconds_until_room(per_minute, factor)) > 0:
                raise _refusal(tenant, "tokens_per_minute", wait)

    def charge_tokens(self, tenant: Tenant, tokens: int) -> None:
        """A negative number is a refund."""
        if tenant.tokens_per_minute:
            self._charge(tenant, tokens=tokens)

    def _charge(self, tenant: Tenant, requests: int = 0, tokens: int = 0) -> None:
        usage, buckets = self._unreported[tenant.name], self._buckets[tenant.name]
        usage.requests += requests
        usage.tokens += tokens
        usage.requests_per_minute = tenant.requests_per_minute or 0
        usage.tokens_per_minute = tenant.tokens_per_minute or 0
        buckets.requests.add(requests, usage.requests_per_minute)
        buckets.tokens.add(tokens, usage.tokens_per_minute)
        self._report_within(REPORT_SECONDS)

    def _count_open(self, name: str, change: int) -> None:
        if change:
            self._open[name] += change
            self._report_within(REPORT_SECONDS)

    def _open_anywhere(self, name: str) -> int:
        now = time.monotonic()
        self._open_elsewhere = {key: each for key, each in self._open_elsewhere.items() if each[0] > now}
        return self._open[name] + sum(counts.get(name, 0) for _, counts in self._open_elsewhere.values())

    def _report_within(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        if self._timer and self._timer.when() <= loop.time() + seconds:
            return
        if self._timer:
            self._timer.cancel()
        self._timer = loop.call_later(seconds, self._report)

    def _report(self) -> None:
        self._timer, self._open = None, +self._open
        self._engine.share_usage(UsageReport(sender=self._id, used=self._unreported, open=self._open))
        self._unreported.clear()
        if self._open:
            self._report_within(RENEW_SECONDS)

    def _hear(self, report: UsageReport) -> None:
        for name, usage in report.used.items():
            self._buckets[name].requests.add(usage.requests, usage.requests_per_minute)
            self._buckets[name].tokens.add(usage.tokens, usage.tokens_per_minute)
        self._open_elsewhere.pop(report.sender, None)
        if report.open:
            self._open_elsewhere[report.sender] = time.monotonic() + LEASE_SECONDS, dict(report.open)
        self._news.set()


def _refusal(tenant: Tenant, limit: str, seconds: float) -> RateLimited:
    metrics.TENANT_LIMITED.labels(tenant.name, limit).inc()
    message = f"tenant {tenant.name} has reached its {limit} of {getattr(tenant, limit)}"
    return RateLimited(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_after=seconds)
