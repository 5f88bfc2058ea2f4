"""The desired state: the adapters, weights and pause that every worker of a model should have.

It is one durable record, which services poll. Flags and the stored format call it the catalog.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping
from typing import Literal, NoReturn

import grpc
import msgspec

from kvbaton.errors import RequestError
from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1.records_pb2 import ReadRequest, WriteRequest

from .fingerprint import fingerprint_id
from .records_client import Records

log = logging.getLogger(__name__)
FORMAT = 1
KEY_PREFIX = "catalog/"
POLL_SECONDS = 1.0
CALM_SECONDS = 4.0  # between polls; admin calls notify workers at once, so these only repair a missed call
SAMPLE = "weights_sample"  # the fingerprint field by which the first release keyed updates
MEMORY_TAGS = ("weights", "kv_cache", "cuda_graph")  # what a worker can release


class Adapter(msgspec.Struct):
    """A LoRA adapter that workers should load."""

    identity: str
    source: str
    state: Literal["loading", "ready", "unloading"]  # requests may name it only while it is ready


class WeightUpdate(msgspec.Struct):
    """The latest update."""

    update: str  # its number, a dash and a random word
    version: str
    previous: str  # the update whose weights it changes; empty for the checkpoint's own
    source: str = ""  # set if it is a whole checkpoint, which a worker can read again
    identity: str = ""  # of that checkpoint's files


class DesiredState(msgspec.Struct):
    """The stored record."""

    format: int = FORMAT
    adapters: dict[str, Adapter] = {}  # by name
    # By the weights that a worker started with, so that an upgrade to another checkpoint starts afresh.
    weights: dict[str, WeightUpdate] = {}
    paused: bool = False

    def update_for(self, fingerprint: Mapping[str, str]) -> WeightUpdate | None:
        """The latest update of the weights that such a worker started with."""
        return self.weights.get(fingerprint.get("weights", "")) or self.weights.get(
            fingerprint.get(SAMPLE, "?")
        )


class _Format(msgspec.Struct):
    format: int


class DesiredStateClient:
    """Reads, polls and changes the desired state of one model."""

    def __init__(self, records: Records, model: Mapping[str, str]) -> None:
        self.contents = DesiredState()
        self.known = False  # whether it has ever been read
        self.on_change: Callable[[], object] = lambda: None
        self._records = records
        self._key = KEY_PREFIX + fingerprint_id(model)
        self._version = 0
        self._changed = Signal()
        self._reading = asyncio.Lock()  # so that an older answer never follows a newer one

    async def refresh(self) -> DesiredState:
        async with self._reading:
            record = await self._records.read(ReadRequest(key=self._key, unless_version=self._version))
            if record.version != self._version or not self.known:
                self.contents = _decode(record.fields["contents"]) if record.version else DesiredState()
                self._version, self.known = record.version, True
                self._changed.set()
                self.on_change()
            return self.contents

    async def change(self, edit: Callable[[DesiredState], object]) -> None:
        """`edit` may be called more than once, and may then find its own change there."""
        while True:
            contents = _decode(msgspec.json.encode(await self.refresh()))
            edit(contents)
            put = {"contents": msgspec.json.encode(contents)}
            if (
                await self._records.write(WriteRequest(key=self._key, version=self._version, put=put))
            ).written:
                await self.refresh()
                return

    async def follow(self, *, names_adapters: bool = False) -> NoReturn:
        """A service that lets requests name adapters must learn of an unload within `POLL_SECONDS`."""
        failures = 0
        while True:
            try:
                await self.refresh()
                failures = 0
            except RequestError as error:
                failures += 1
                if failures == 10:
                    log.warning("adapters, weight updates and pauses cannot be followed: %s", error.message)
            await asyncio.sleep(POLL_SECONDS if self.known else POLL_SECONDS / 10)
            if self.known and not failures:
                await self._changed.until(
                    lambda: names_adapters and self.contents.adapters, CALM_SECONDS - POLL_SECONDS
                )


def _decode(data: bytes) -> DesiredState:
    if (found := msgspec.json.decode(data, type=_Format).format) > FORMAT:
        message = f"the catalog has format version {found}; this release reads up to {FORMAT}"
        raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, message)
    return msgspec.json.decode(data, type=DesiredState)
