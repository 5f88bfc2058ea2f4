"""Stored inputs. A chain of responses shares one record, its thread, to which each adds only what is new.

So storage grows in step with a conversation, and a history of any length takes two reads. A thread lives as long as
its latest response, so no response depends on an ancestor that may have expired or been deleted.
"""

import secrets
import time
from typing import NamedTuple

import msgspec

from kvbaton.cluster.records_client import Records
from kvbaton.v1.records_pb2 import ReadRequest, WriteRequest

from ...admission.budget import Account
from ...admission.shape import Shape
from ...protocol.tenant import Tenant
from .items import Item
from .record import Versioned, attempts, decode_versioned, key_of

_INDEX = "index"


class Position(msgspec.Struct, frozen=True):
    """A response's input: the turns of a thread, up to and including one."""

    thread: str
    turn: str


class History(NamedTuple):
    """The items at a position."""

    position: Position | None
    items: list[Item]


class _Turn(msgspec.Struct, array_like=True):
    name: str  # of the field with its items
    size: int
    needed_until: float  # by its own response


class _Index(Versioned):
    turns: list[_Turn]


class Threads:
    """Reads and extends threads."""

    def __init__(self, records: Records, tenant: Tenant, quota_bytes: int) -> None:
        self._records, self._tenant, self._quota_bytes = records, tenant, quota_bytes

    async def read(self, position: Position, account: Account) -> History | None:
        key = key_of(self._tenant, "thread", position.thread)
        _, turns = await self._index(key)
        names = [turn.name for turn in turns]
        if position.turn not in names:
            return None
        names = names[: names.index(position.turn) + 1]
        account.admit_input(sum(turn.size for turn in turns[: len(names)]))
        fields = (await self._records.read(ReadRequest(key=key, names=names))).fields
        if len(fields) < len(names):
            return None
        items, parsed_bytes = await account.offload(_decode, [fields[name] for name in names])
        account.take(parsed_bytes)
        return History(position, items)

    async def extend(self, history: History, added: list[Item], until: float, account: Account) -> Position:
        """Add a turn after the history. If another follows it already, a new thread starts with a copy of it."""
        name = secrets.token_hex(8)
        if history.position:
            data = await account.offload(msgspec.json.encode, added)
            if await self._append(history.position, _Turn(name, len(data), until), data):
                return Position(history.position.thread, name)
        position = Position(secrets.token_hex(16), name)
        data = await account.offload(msgspec.json.encode, history.items + added)
        # The key is new, so if this is reported as not written, a first try wrote it and its response was lost.
        await self._write(
            key_of(self._tenant, "thread", position.thread), 0, [_Turn(name, len(data), until)], {name: data}
        )
        return position

    async def keep(self, position: Position, until: float) -> None:
        """Change how long a turn is needed. One that is not needed is removed once no needed turn follows it."""
        key = key_of(self._tenant, "thread", position.thread)
        async for _ in attempts():
            version, turns = await self._index(key)
            own = next((turn for turn in turns if turn.name == position.turn), None)
            if own is None or own.needed_until == until:
                return
            own.needed_until = until
            if await self._write(key, version, turns, {}):
                return

    async def _append(self, after: Position, turn: _Turn, data: bytes) -> bool:
        key = key_of(self._tenant, "thread", after.thread)
        async for _ in attempts():
            version, turns = await self._index(key)
            if turn in turns:  # an earlier try wrote it
                break
            if not turns or turns[-1].name != after.turn:
                return False
            if await self._write(key, version, [*turns, turn], {turn.name: data}):
                break
        return True

    async def _index(self, key: str) -> tuple[int, list[_Turn]]:
        record = await self._records.read(ReadRequest(key=key, names=[_INDEX]))
        return record.version, decode_versioned(record.fields[_INDEX], _Index).turns if record.version else []

    async def _write(self, key: str, version: int, turns: list[_Turn], put: dict[str, bytes]) -> bool:
        now, remove = time.time(), []
        while turns and turns[-1].needed_until <= now:
            remove.append(turns.pop().name)
        write = WriteRequest(key=key, version=version, delete=True)
        if turns:
            write = WriteRequest(
                key=key,
                version=version,
                put=put | {_INDEX: msgspec.json.encode(_Index(turns))},
                remove=remove,
                lifetime_seconds=max(turn.needed_until for turn in turns) - now,
                quota_bytes=self._quota_bytes,
            )
        return (await self._records.write(write)).written


def _decode(turns: list[bytes]) -> tuple[list[Item], int]:
    """The items, and the memory that they take. A history has the limits of a body that holds it all."""
    shape = Shape("the history of previous_response_id")
    for data in turns:
        shape.add_json(data)
    return [item for data in turns for item in msgspec.json.decode(data, type=list[Item])], shape.parsed_bytes
