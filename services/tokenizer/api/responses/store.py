"""Stored responses, in the metadata store, so that they outlive any process and every API server has them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import grpc
import msgspec

from kvbaton.cluster.records_client import Records
from kvbaton.errors import RequestError
from kvbaton.v1.records_pb2 import ReadRequest, WriteRequest

from ...admission.budget import Account
from . import ids
from .builder import Response, failed
from .items import Item
from .record import Versioned, attempts, decode_versioned, key_of
from .threads import History, Position, Threads

ORPHAN_SECONDS = 60.0  # without a sign of life, after which a background response's server counts as dead
_STATE, _RESPONSE, _OUTPUT = "state", "response", "output"


class State(Versioned):
    """The small field of a response's record."""

    input: Position
    expires: float
    size: int = 0  # of the response and its output
    # Of a background response.
    seen: float | None = None  # when its server last wrote; None once it has ended
    blocks: int | None = None  # fields of events; None if it is not streamed

    @property
    def running(self) -> bool:
        return self.seen is not None


@dataclass(slots=True)
class Stored:
    """A response's record, as it was last read or written."""

    id: str
    state: State
    version: int = 0
    name: str = "response_id"  # of the field or parameter that gave the id


class ResponseStore:
    """A response has a record of its own, and its input is in a thread."""

    def __init__(self, records: Records, ttl: float) -> None:
        self.ttl = ttl
        self._records = records
        self._threads = Threads(records)

    async def create(
        self,
        response: Response,
        history: History,
        added: list[Item],
        account: Account,
        *,
        streams: bool = False,
    ) -> Stored:
        """Its input is `history` and then `added`. `streams` is for a background response whose events are kept."""
        expires = time.time() + self.ttl
        position = await self._threads.extend(history, added, expires, account)
        stored = Stored(response["id"], State(position, expires, blocks=0 if streams else None))
        if not await self.update(stored, response):  # the key is new, so a first try wrote it
            return await self.find(stored.id)
        return stored

    async def update(self, stored: Stored, response: Response | None = None, events: bytes = b"") -> bool:
        """Returns False, and leaves `stored` as it is, if the record has changed since that was read."""
        state, put = msgspec.structs.replace(stored.state), {}
        if response is not None:
            put[_RESPONSE] = msgspec.json.encode(response | {"output": []})
            put[_OUTPUT] = msgspec.json.encode(response["output"])
            state.size = sum(map(len, put.values()))
        state.seen = time.time() if response is None or response["status"] == "in_progress" else None
        if events and state.blocks is not None:
            put[_block(state.blocks)] = events
            state.blocks += 1
        write = WriteRequest(
            key=key_of("response", stored.id),
            version=stored.version,
            put=put | {_STATE: msgspec.json.encode(state)},
            lifetime_seconds=max(0.001, state.expires - time.time()),  # 0 would keep it for ever
        )
        result = await self._records.write(write)
        if result.written:
            stored.state, stored.version = state, result.version
        return result.written

    async def renew(self, stored: Stored) -> None:
        """Count the lifetime from now, as of the next `update`."""
        stored.state.expires = time.time() + self.ttl
        await self._threads.keep(stored.state.input, stored.state.expires)

    async def find(self, response_id: str, name: str = "response_id") -> Stored:
        """Raises NOT_FOUND. A background response whose server has died is marked as failed first."""
        async for _ in attempts():
            stored = await self.peek(response_id, name)
            if stored.state.seen is None or time.time() - stored.state.seen < ORPHAN_SECONDS:
                break
            response = msgspec.json.decode((await self._fields(stored, [_RESPONSE]))[0])
            if await self.update(stored, failed(response, "the server that ran the response has stopped")):
                break
        return stored

    async def peek(self, response_id: str, name: str = "response_id") -> Stored:
        if self.ttl and ids.is_response_id(response_id):
            record = await self._records.read(
                ReadRequest(key=key_of("response", response_id), names=[_STATE])
            )
            if record.version:
                return Stored(
                    response_id, decode_versioned(record.fields[_STATE], State), record.version, name
                )
        raise self.unknown(name)

    async def response(self, stored: Stored, account: Account) -> Response:
        account.admit_input(stored.state.size)
        response, output = await self._fields(stored, [_RESPONSE, _OUTPUT])
        # Large values pass through without being parsed.
        fields: Response = msgspec.json.decode(response, type=dict[str, msgspec.Raw])
        return fields | {"status": msgspec.json.decode(fields["status"]), "output": msgspec.Raw(output)}

    async def output(self, stored: Stored, account: Account) -> list[Item]:
        (data,) = await self._fields(stored, [_OUTPUT])
        account.admit_input(len(data))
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
            stored = await self.find(response_id)
            response = msgspec.json.decode((await self._fields(stored, [_RESPONSE]))[0])
            if not response["background"]:
                message = "only a response with `background: true` can be cancelled"
                raise RequestError(grpc.StatusCode.INVALID_ARGUMENT, message, field=stored.name)
            if not stored.state.running or await self.update(stored, response | {"status": "cancelled"}):
                break
        return stored

    async def delete(self, response_id: str) -> None:
        stored = await self.peek(response_id)
        await self._threads.keep(stored.state.input, 0)  # first, so that a caller can try again if this fails
        write = WriteRequest(key=key_of("response", response_id), version=stored.version, delete=True)
        async for _ in attempts():
            if (result := await self._records.write(write)).written or not result.version:
                return
            write.version = result.version

    def unknown(self, name: str) -> RequestError:
        cause = (
            "it may have expired, been deleted or been made with `store: false`"
            if self.ttl
            else "this server has --response-ttl 0, so send whole items, with `store: false`"
        )
        return RequestError(
            grpc.StatusCode.NOT_FOUND, f"{name} names nothing that is stored; {cause}", field=name
        )

    async def _fields(self, stored: Stored, names: list[str]) -> list[bytes]:
        fields = (
            await self._records.read(ReadRequest(key=key_of("response", stored.id), names=names))
        ).fields
        if len(fields) < len(names):
            raise self.unknown(stored.name)
        return [fields[name] for name in names]


def _block(index: int) -> str:
    return f"events:{index}"
