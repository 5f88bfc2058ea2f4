"""Stored responses, in the metadata store, so that they outlive any process and every API server has them."""

import secrets
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import grpc
import msgspec

from kvbaton.cluster.records_client import Records
from kvbaton.errors import RequestError
from kvbaton.v1.records_pb2 import ReadRequest, ReadResponse, WriteRequest

from ...admission.budget import Account
from ...protocol.resume import Mark
from ...protocol.tenant import Tenant
from . import ids
from .builder import Response
from .items import Item
from .record import Versioned, attempts, decode_versioned, key_of
from .threads import History, Position, Threads

ORPHAN_SECONDS = 8.0  # without a sign of life, after which a background response's server counts as dead
_STATE, _HEAD, _OUTPUT = "state", "head", "output"  # the head is the response without its output
_JOB = "job"


class Job(msgspec.Struct):
    """What another server needs to run a background response. It is stored only while that runs."""

    body: bytes
    request_id: str
    key: bytes  # and `started`, of its CallIdentity
    started: float


class Progress(msgspec.Struct, frozen=True):
    """How far the stored events and tokens of a background response go."""

    events: int = 0
    mark: Mark | None = None
    fingerprint: str = ""


class Addition(NamedTuple):
    """What one write adds to a background response."""

    events: bytes
    token_ids: "array[int]"
    progress: Progress


class State(Versioned):
    """The small field of a response's record."""

    input: Position
    expires: float
    head_bytes: int = 0
    output_bytes: int = 0
    resumable: bool = False  # a client may resume its stream, which would store it again
    # Of a background response.
    seen: float | None = None  # when its server last wrote; None once it has ended
    blocks: int | None = None  # fields of events; None if it is not streamed
    # Random. A server that takes the response over replaces it, which shuts out the one before.
    runner: str = ""
    takeovers: int = 0  # since the last new token
    token_blocks: int = 0  # fields of tokens
    progress: Progress = Progress()

    @property
    def running(self) -> bool:
        return self.seen is not None

    @property
    def orphaned(self) -> bool:
        return self.seen is not None and time.time() - self.seen >= ORPHAN_SECONDS


@dataclass(slots=True)
class Stored:
    """A response's record, as it was last read or written."""

    id: str
    state: State
    version: int = 0
    name: str = "response_id"  # of the field or parameter that gave the id


class ResponseStore:
    """One tenant's responses. Each has a record of its own, and its input is in a thread."""

    def __init__(self, records: Records, ttl: float, quota_bytes: int, tenant: Tenant) -> None:
        self.ttl, self.tenant = ttl, tenant
        self._records, self._quota_bytes = records, quota_bytes
        self._threads = Threads(records, tenant, quota_bytes)

    async def create(
        self,
        response: Response,
        history: History,
        added: list[Item],
        account: Account,
        job: Job | None = None,
        *,
        streams: bool = False,
        resumable: bool = False,
    ) -> Stored:
        """Its input is `history` and then `added`. A background one has a `job`, and `streams` keeps its events."""
        expires = time.time() + self.ttl
        position = await self._threads.extend(history, added, expires, account)
        state = State(position, expires, blocks=0 if streams else None, runner=_new_runner() if job else "")
        state.resumable = resumable
        stored = Stored(response["id"], state)
        put = {_JOB: msgspec.msgpack.encode(job)} if job else {}
        await self._write(stored, msgspec.structs.replace(state), response, put)
        return stored

    async def update(
        self, stored: Stored, response: Response | None = None, added: Addition | None = None
    ) -> bool:
        """Returns False, and leaves `stored` as it is, if the record has changed since that was read."""
        state, put = msgspec.structs.replace(stored.state), {}
        if added:
            state.progress = added.progress
            if added.events and state.blocks is not None:
                put[_block(state.blocks)] = added.events
                state.blocks += 1
            if added.token_ids:
                put[_token_block(state.token_blocks)] = msgspec.msgpack.encode(added.token_ids.tolist())
                state.token_blocks, state.takeovers = state.token_blocks + 1, 0
        return await self._write(stored, state, response, put)

    async def claim(self, stored: Stored) -> bool:
        """Become the runner of a background response. Returns as `update` does."""
        state = msgspec.structs.replace(
            stored.state, runner=_new_runner(), takeovers=stored.state.takeovers + 1
        )
        return await self._write(stored, state, None, {})

    async def job(self, stored: Stored, account: Account) -> tuple[Job, list[int]]:
        """Of a running background response, with its tokens so far."""
        data, *blocks = await self._fields(stored, _job_fields(stored.state))
        account.admit_input(len(data))
        token_ids = [token for block in blocks for token in msgspec.msgpack.decode(block, type=list[int])]
        return msgspec.msgpack.decode(data, type=Job), token_ids

    async def renew(self, stored: Stored) -> None:
        """Count the lifetime from now, as of the next `update`."""
        stored.state.expires = time.time() + self.ttl
        await self._threads.keep(stored.state.input, stored.state.expires)

    async def peek(self, response_id: str, name: str = "response_id") -> Stored:
        """Raises NOT_FOUND."""
        if self.ttl and ids.is_response_id(response_id):
            record = await self._read(response_id, [_STATE])
            if record.version:
                state = decode_versioned(record.fields[_STATE], State)
                return Stored(response_id, state, record.version, name)
        raise self.unknown(name)

    async def response(self, stored: Stored, account: Account) -> Response:
        account.admit_input(stored.state.head_bytes + stored.state.output_bytes)
        head, output = await self._fields(stored, [_HEAD, _OUTPUT])
        return _decode_head(head) | {"output": msgspec.Raw(output)}

    async def head(self, stored: Stored) -> Response:
        return _decode_head(*await self._fields(stored, [_HEAD]))

    async def output(self, stored: Stored, account: Account) -> list[Item]:
        account.admit_input(stored.state.output_bytes)
        (data,) = await self._fields(stored, [_OUTPUT])
        return await account.offload(msgspec.json.Decoder(list[Item]).decode, data)

    async def input(self, stored: Stored, account: Account) -> History:
        if (history := await self._threads.read(stored.state.input, account)) is None:
            raise self.unknown(stored.name)
        return history

    async def events(self, stored: Stored, blocks: Sequence[int]) -> list[bytes]:
        return await self._fields(stored, [_block(index) for index in blocks])

    async def cancel(self, response_id: str) -> Stored:
        """Its server sees the change, and stops. A response that has ended stays as it is."""
        async for _ in attempts():
            stored = await self.peek(response_id)
            head = await self.head(stored)
            if not head["background"]:
                message = "only a response with `background: true` can be cancelled"
                raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message, field=stored.name)
            if not stored.state.running or await self.update(stored, head | {"status": "cancelled"}):
                break
        return stored

    async def delete(self, response_id: str) -> None:
        stored = await self.peek(response_id)
        # These come first, so that a caller can try again if one fails.
        await self._threads.keep(stored.state.input, 0)
        if stored.state.resumable:
            await self._leave_tombstone(stored)
        write = WriteRequest(
            key=key_of(self.tenant, "response", response_id), version=stored.version, delete=True
        )
        async for _ in attempts():
            if (result := await self._records.write(write)).written or not result.version:
                return
            write.version = result.version

    async def was_deleted(self, response_id: str) -> bool:
        """Known of a resumable response, until it would have expired."""
        return bool(
            (await self._records.read(ReadRequest(key=key_of(self.tenant, "deleted", response_id)))).version
        )

    def unknown(self, name: str) -> RequestError:
        cause = (
            "it may have expired, been evicted or deleted, or been made with `store: false`"
            if self.ttl
            else "this server has --response-ttl 0, so send whole items, with `store: false`"
        )
        return RequestError(
            grpc.StatusCode.NOT_FOUND, f"{name} names nothing that is stored; {cause}", field=name
        )

    async def _leave_tombstone(self, stored: Stored) -> None:
        write = WriteRequest(
            key=key_of(self.tenant, "deleted", stored.id),
            put={_STATE: msgspec.json.encode(Versioned())},
            lifetime_seconds=max(0.001, stored.state.expires - time.time()),
            quota_bytes=self._quota_bytes,
        )
        await self._records.write(write)

    async def _write(
        self, stored: Stored, state: State, response: Response | None, put: dict[str, bytes]
    ) -> bool:
        if response is not None:
            put[_HEAD] = msgspec.json.encode(response | {"output": []})
            put[_OUTPUT] = msgspec.json.encode(response["output"])
            state.head_bytes, state.output_bytes = len(put[_HEAD]), len(put[_OUTPUT])
        state.seen = time.time() if response is None or response["status"] == "in_progress" else None
        unneeded = set(_job_fields(state)) if state.runner and not state.running else set()
        put = {name: data for name, data in put.items() if name not in unneeded}
        write = WriteRequest(
            key=key_of(self.tenant, "response", stored.id),
            version=stored.version,
            put=put | {_STATE: msgspec.json.encode(state)},
            remove=unneeded,
            lifetime_seconds=max(0.001, state.expires - time.time()),  # 0 would keep it for ever
            quota_bytes=0 if state.running else self._quota_bytes,  # evicting it would stop it
        )
        result = await self._records.write(write)
        if result.written:
            stored.state, stored.version = state, result.version
        elif (current := await self.peek(stored.id, stored.name)).state == state:  # only the answer was lost
            stored.state, stored.version = state, current.version
        return stored.state is state

    async def _read(self, response_id: str, names: list[str]) -> ReadResponse:
        return await self._records.read(
            ReadRequest(key=key_of(self.tenant, "response", response_id), names=names)
        )

    async def _fields(self, stored: Stored, names: list[str]) -> list[bytes]:
        fields = (await self._read(stored.id, names)).fields
        if len(fields) < len(names):
            raise self.unknown(stored.name)
        return [fields[name] for name in names]


def _decode_head(data: bytes) -> Response:
    """Only what we act on is parsed. The rest may be large, and passes through."""
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    return fields | {name: msgspec.json.decode(fields[name]) for name in ("status", "background")}


def _block(index: int) -> str:
    return f"events:{index}"


def _token_block(index: int) -> str:
    return f"tokens:{index}"


def _job_fields(state: State) -> list[str]:
    return [_JOB, *map(_token_block, range(state.token_blocks))]


def _new_runner() -> str:
    return secrets.token_hex(8)
