"""Holds calls while workers that have scaled to zero start again."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable

from grpc import StatusCode

from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import RequestError

from . import metrics
from .dispatch.engine_client import EngineClient

WhileHeld = Callable[[], Awaitable[object]]
POLL_SECONDS = 0.1
RETRY_SECONDS = 10


class ColdStart:
    """It starts nothing itself. The scaler sees the held calls in a metric, and wakes the workers."""

    def __init__(self, settings: TokenizerSettings, engine: EngineClient) -> None:
        self._timeout = settings.cold_start_timeout
        self._limit = settings.max_held
        self._engine = engine
        self._held = Counter[str]()  # by tenant
        metrics.HELD.set_function(self._held.total)

    @property
    def due(self) -> bool:
        """Whether a call must wait for one. Without a scheduler or a KV store, no new worker could serve it."""
        fleet = self._engine.fleet
        return bool(self._timeout and fleet.stores) and not (fleet.max_length or fleet.resting)

    async def hold(self, tenant: str, abandoned: Callable[[], bool], while_held: WhileHeld | None) -> None:
        """Return once a worker is ready, or the call is abandoned."""
        if self._held[tenant] >= self._limit:
            message = f"workers are starting, and {self._limit} requests wait for them already (--max-held)"
            raise RequestError(StatusCode.RESOURCE_EXHAUSTED, message, retry_after=RETRY_SECONDS)
        deadline = time.monotonic() + self._timeout
        self._held[tenant] += 1
        try:
            while not (self._engine.fleet.max_length or abandoned()):
                if time.monotonic() > deadline:
                    message = f"no worker became ready in {self._timeout:g} s (--cold-start-timeout)"
                    raise RequestError(StatusCode.UNAVAILABLE, message, retry_after=RETRY_SECONDS)
                if while_held:
                    await while_held()
                await asyncio.sleep(POLL_SECONDS)
        finally:
            self._held[tenant] -= 1
