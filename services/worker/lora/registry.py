"""Keeps this worker's LoRA slots in line with the adapters of the desired state."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from kvbaton.checkpoint import load_roots
from kvbaton.cluster.desired_state import Adapter
from kvbaton.errors import RequestError

from ..protocol.controls import Controls
from ..protocol.refusals import failed_precondition

log = logging.getLogger(__name__)


class LoraRegistry:
    """Which adapter is in which LoRA slot, and which adapters have failed to load."""

    def __init__(self, controls: Controls, count: int, roots: str | None, weights_lock: asyncio.Lock) -> None:
        self.slots: dict[str, int] = {}  # by identity
        self.names: dict[str, str] = {}  # by identity, of those that the desired state lists
        self.errors: dict[str, RequestError] = {}  # by identity
        self._controls = controls
        self._count = count
        self._roots = roots
        self._weights_lock = weights_lock

    async def follow(self, wanted: Mapping[str, Adapter], in_use: Callable[[], set[int]]) -> None:
        """Free the slots that are neither wanted nor `in_use`, and load what is missing.

        An adapter that has failed is tried again once it is taken out of `errors`.
        """
        listed = {adapter.identity: name for name, adapter in wanted.items()}
        self.errors = {identity: error for identity, error in self.errors.items() if identity in listed}
        busy = in_use()
        self.slots = {key: slot for key, slot in self.slots.items() if key in listed or slot in busy}
        for identity, name in listed.items():
            if identity not in self.slots and identity not in self.errors:
                try:
                    await self._load(name, wanted[name])
                    log.info("loaded the adapter %r", name)
                except RequestError as error:
                    self.errors[identity] = error
                    log.warning("cannot load the adapter %r: %s", name, error.message)
        self.names = {identity: name for identity, name in listed.items() if identity in self.slots}

    async def _load(self, name: str, adapter: Adapter) -> None:
        free = set(range(1, self._count + 1)).difference(self.slots.values())
        if not free:
            message = f"there is no free LoRA slot for the adapter {name!r}: --max-adapters is {self._count}"
            raise failed_precondition(message)

        def load() -> None:
            source, folder = load_roots.find(adapter.source, self._roots, load_roots.ADAPTER_FILES, "source")
            self._controls.load_adapter(min(free), folder, source)
            if load_roots.adapter_identity(name, folder) != adapter.identity:
                message = f"the files in {adapter.source} have changed since they were loaded as {name!r}"
                raise failed_precondition(message, "source")

        async with self._weights_lock:
            await asyncio.to_thread(load)
        self.slots[adapter.identity] = min(free)
