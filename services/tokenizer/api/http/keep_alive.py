"""Keeps a stream's connection in use while it has nothing to show, as during a long tool call or a cold start."""

import time
from collections.abc import Callable

from ...cold_start import WhileHeld
from .exchange import HttpExchange

QUIET_SECONDS = 5.0  # well below the idle timeouts of proxies and clients
COMMENT = b": keep-alive\n\n"
# Once OpenAI's Python SDK has seen an id, it takes every empty line for an event, and fails on one without data.
COMMENT_AFTER_IDS = b": keep-alive\n"


class KeepAlive:
    """One for each stream. `event` makes the API's own event that says nothing."""

    def __init__(self, event: Callable[[], bytes] = lambda: COMMENT) -> None:
        self._event = event
        self._last_sent = time.monotonic()

    def fill(self, events: bytes) -> bytes:
        """Pass each delta's events through this. If there have been none for a while, it gives the keep-alive."""
        now = time.monotonic()
        if not events and now - self._last_sent < QUIET_SECONDS:
            return b""
        self._last_sent = now
        return events or self._event()

    def sender(self, exchange: HttpExchange) -> WhileHeld:
        """Sends the keep-alive whenever it is called and one is due."""

        async def send() -> None:
            if event := self.fill(b""):
                await exchange.send_events(event)

        return send
