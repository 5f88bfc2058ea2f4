"""Where the replicas of another service are."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any

from kvbaton.errors import StartupError

from .lifecycle import spawn


def check_address(address: str, flag: str) -> None:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise StartupError(f"{flag} takes host:port, not {address!r}")
    if ":" in host and not re.fullmatch(r"\[[^][]+\]", host):
        raise StartupError(f"{flag} takes an IPv6 address in brackets, as [::1]:7000, not {address!r}")


class Replicas:
    """The value of a flag such as --kvstore. Making one checks it, and starts nothing."""

    def __init__(self, text: str, flag: str) -> None:
        self._endpoints = None
        if "://" in text:
            named = re.fullmatch(r"k8s://([a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?):([0-9]{1,5})", text.strip())
            if not named or not 0 < int(named[3]) < 65536:
                raise StartupError(f"{flag} takes host:port or k8s://service:port, not {text!r}")
            from kvbaton.rpc.endpoint_slices import Endpoints

            self._endpoints = Endpoints(named[1], int(named[3]), flag)
            return
        self._fixed = list(dict.fromkeys(part.strip() for part in text.split(",") if part.strip()))
        for address in self._fixed or [text]:
            check_address(address, flag)

    async def changes(self) -> AsyncIterator[list[str]]:
        """Yield every replica's `host:port`, at first and after each change. Never ends."""
        if self._endpoints:
            async for addresses in self._endpoints.changes():
                yield addresses
        yield self._fixed
        await asyncio.Event().wait()

    async def for_each(self, attend: Callable[[str], Coroutine[Any, Any, None]]) -> None:
        """Run `attend(address)` for each replica, and cancel it when that replica goes."""
        running: dict[str, asyncio.Task[None]] = {}
        try:
            async for addresses in self.changes():
                for gone in running.keys() - addresses:
                    running.pop(gone).cancel()
                running |= {
                    address: spawn(attend(address)) for address in addresses if address not in running
                }
        finally:
            for task in running.values():
                task.cancel()
