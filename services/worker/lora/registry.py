"""Keeps the catalog's adapters in this worker's places for them."""

import asyncio
import logging
from collections.abc import Callable, Mapping

import grpc

from kvbaton.checkpoint import load_roots
from kvbaton.cluster.desired_state import Adapter
from kvbaton.errors import RequestError

from ..protocol.controls import Controls

log = logging.getLogger(__name__)


class LoraRegistry:
    def __init__(self, controls: Controls, places: int, roots: str | None, tensors: asyncio.Lock) -> None:
        self.places: dict[str, int] = {}  # by identity
        self.names: dict[str, str] = {}  # by identity, of those that the catalog lists
        self.errors: dict[str, RequestError] = {}  # by identity
        self._controls = controls
        self._count = places
        self._roots = roots
        self._tensors = tensors

    async def follow(self, wanted: Mapping[str, Adapter], in_use: Callable[[], set[int]]) -> None:
        """Load what is missing. What has failed is tried again once it is taken out of `errors`."""
        listed = {adapter.identity: name for name, adapter in wanted.items()}
        self.errors = {identity: error for identity, error in self.errors.items() if identity in listed}
        busy = in_use()
        self.places = {key: place for key, place in self.places.items() if key in listed or place in busy}
        for identity, name in listed.items():
            if identity not in self.places and identity not in self.errors:
                try:
                    await self._load(name, wanted[name])
                    log.info("loaded the adapter %r", name)
                except RequestError as error:
                    self.errors[identity] = error
                    log.warning("cannot load the adapter %r: %s", name, error.message)
        self.names = {identity: name for identity, name in listed.items() if identity in self.places}

    async def _load(self, name: str, adapter: Adapter) -> None:
        free = set(range(1, self._count + 1)).difference(self.places.values())
        if not free:
            message = f"there is no room for the adapter {name!r}: --max-adapters is {self._count}"
            raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, message)

        def load() -> None:
            folder = load_roots.find(adapter.source, self._roots, load_roots.ADAPTER_FILES, "source").folder
            self._controls.load_adapter(min(free), folder)
            if load_roots.adapter_identity(name, folder) != adapter.identity:
                message = f"the files in {adapter.source} have changed since they were loaded as {name!r}"
                raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, message, field="source")

        async with self._tensors:
            await asyncio.to_thread(load)
        self.places[adapter.identity] = min(free)
