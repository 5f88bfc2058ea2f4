"""The Records service, over any database that can hold them."""

import logging
import math
from collections.abc import Awaitable
from typing import Protocol, TypeVar

import grpc

from kvbaton.cluster.desired_state import KEY_PREFIX as DESIRED_STATE_PREFIX
from kvbaton.v1.records_pb2 import ReadRequest, ReadResponse, WriteRequest, WriteResponse

log = logging.getLogger(__name__)
T = TypeVar("T")
FORMAT = 1
WAIT_SECONDS = 3.0  # for the database; less than a caller waits, so that it learns the cause
LONGEST_LIFETIME = 1e10  # seconds; Valkey refuses an expiry that overflows, and would not undo the write
RECORD_BYTES = 512  # about what a record takes beside its values
FULL = "its storage is full"
BROKEN = "its database refuses; the KV store's log has the cause"


class Unavailable(Exception):
    """The database cannot be used now. The message names it, and holds no secret."""

    def __init__(self, message: str, lasting: str = "") -> None:
        """`lasting` is the cause, in words for a client, if a short wait cannot cure it."""
        super().__init__(message)
        self.lasting = lasting


class Database(Protocol):
    """A new version is the clock in microseconds, or one more than the last if that is higher.

    So no version is ever reused, even after the database was lost or restored.
    """

    name: str

    async def open(self) -> None:
        """Raises StartupError for what waiting cannot cure."""

    async def read(self, request: ReadRequest) -> ReadResponse: ...

    async def write(self, request: WriteRequest) -> WriteResponse: ...

    async def close(self) -> None: ...


def folder_of(key: str) -> str:
    return key.rpartition("/")[0]


def other_format(found: object) -> str:
    return f"its records have format {found}, and this version of kvbaton reads format {FORMAT}"


class RecordsService:
    """Versioned records with compare-and-swap writes."""

    def __init__(self, database: Database, desired_states: Database) -> None:
        self._database = database
        self._desired_states = desired_states
        self._failing: set[str] = set()  # on a full disk, reading goes on while writing fails

    async def Read(self, request: ReadRequest, context: grpc.aio.ServicerContext) -> ReadResponse:
        if not request.key:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "key must not be empty")
        return await self._answer("reading", self._database_of(request.key).read(request), context)

    async def Write(self, request: WriteRequest, context: grpc.aio.ServicerContext) -> WriteResponse:
        if mistake := _mistake(request):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, mistake)
        request.lifetime_seconds = min(request.lifetime_seconds, LONGEST_LIFETIME)
        return await self._answer("writing", self._database_of(request.key).write(request), context)

    def _database_of(self, key: str) -> Database:
        return self._desired_states if key.startswith(DESIRED_STATE_PREFIX) else self._database

    async def _answer(self, action: str, work: Awaitable[T], context: grpc.aio.ServicerContext) -> T:
        """Where the database is goes to the log only, since an error's text reaches the clients of the API."""
        try:
            response = await work
        except Unavailable as error:
            if action not in self._failing:
                log.warning("records are unavailable for %s: %s", action, error)
            self._failing.add(action)
            if error.lasting:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, error.lasting)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "its database does not answer")
        if action in self._failing:
            log.info("records are available again for %s", action)
        self._failing.discard(action)
        return response


def _mistake(request: WriteRequest) -> str | None:
    if not request.key:
        return "key must not be empty"
    if not 0 <= request.lifetime_seconds < math.inf:
        return f"lifetime_seconds must be a number of at least 0, not {request.lifetime_seconds}"
    if request.delete and request.put:
        return "delete and put exclude each other"
    return None
