"""Reads, changes and watches one session's record, which other API servers may be changing too."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

import grpc

from kvbaton.cluster.records_client import Records
from kvbaton.errors import RequestError
from kvbaton.rpc.lifecycle import spawn
from kvbaton.v1.records_pb2 import ReadRequest, WriteRequest

from .record import TREE, decode_tree, encode_tree
from .turns import FORMAT, ORPHAN_SECONDS, Tree, refusal

POLL_SECONDS = 0.4
WRITE_ATTEMPTS = 40
_CONTENDED = "the session is being changed by too many requests at once; try again"

Abort = Callable[[], None]
# Changes a tree, and returns the fields to write beside it, or None if there is nothing to write.
Edit = Callable[[Tree], dict[str, bytes] | None]


def _unknown(name: str) -> RequestError:
    return refusal(grpc.StatusCode.NOT_FOUND, name, "names no session; it may have expired or been closed")


class SessionLink:
    """One session's record, and its turns that run in this process. It lives for as long as it is in use."""

    def __init__(self, records: Records, key: str) -> None:
        self.running: dict[str, Abort] = {}
        self._records = records
        self._key = key
        self._lock = asyncio.Lock()  # so that only other processes can win a race
        self._watched = False
        self._outages = 0

    async def create(self, ttl: float) -> None:
        # The key is new, so if this is reported as not written, a first try wrote it and its response was lost.
        put = {TREE: encode_tree(Tree(FORMAT, ttl))}
        await self._records.write(WriteRequest(key=self._key, put=put, lifetime_seconds=ttl))

    async def delete(self) -> None:
        async with self._locked():
            version, _ = await self._read("session_id")
            for attempt in range(WRITE_ATTEMPTS):
                response = await self._records.write(
                    WriteRequest(key=self._key, version=version, delete=True)
                )
                if response.written or not (version := response.version):
                    return self._abort_all_but(None)
                await _back_off(attempt)
        raise _unavailable(_CONTENDED)

    async def change(self, edit: Edit, name: str = "session_id") -> Tree:
        """A write's response may be lost, so `edit` must be idempotent."""
        async with self._locked():
            for attempt in range(WRITE_ATTEMPTS):
                version, tree = await self._read(name)
                stored = {turn for turn, node in tree.turns.items() if node.finished}
                now = time.time()
                for turn in filter(tree.runs, self.running):
                    tree.turns[turn].seen = now
                tree.forget_orphans(now)
                put = edit(tree)
                if put is not None:
                    put, remove = put | {TREE: encode_tree(tree)}, stored - tree.turns.keys()
                    write = WriteRequest(
                        key=self._key, version=version, put=put, remove=remove, lifetime_seconds=tree.ttl
                    )
                    if not (await self._records.write(write)).written:
                        await _back_off(attempt)
                        continue
                self._abort_all_but(tree)
                return tree
        raise _unavailable(_CONTENDED)

    async def additions(self, turns: list[str], name: str) -> list[bytes]:
        fields = (await self._records.read(ReadRequest(key=self._key, names=turns))).fields if turns else {}
        if len(fields) < len(turns):
            problem = "names a session that no longer has the turn that this one follows"
            raise refusal(grpc.StatusCode.FAILED_PRECONDITION, name, problem)
        return [fields[turn] for turn in turns]

    def watch(self, turn: str, abort: Abort, ttl: float) -> None:
        self.running[turn] = abort
        if not self._watched:
            self._watched = True
            spawn(self._poll(renewal=min(ttl, ORPHAN_SECONDS) / 4))

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[None]:
        """Fail fast in an outage. Otherwise each waiter for the lock would wait out the store's timeout in turn."""
        before = self._outages
        async with self._lock:
            if self._outages - before > 1:
                raise _unavailable("the KV store's records cannot be reached")
            try:
                yield
            except RequestError as error:
                self._outages += error.code == grpc.StatusCode.UNAVAILABLE
                raise

    async def _read(self, name: str) -> tuple[int, Tree]:
        record = await self._records.read(ReadRequest(key=self._key, names=[TREE]))
        if not record.version:
            self._abort_all_but(None)
            raise _unknown(name)
        return record.version, decode_tree(record.fields[TREE], name)

    def _abort_all_but(self, tree: Tree | None) -> None:
        """Only under the lock: a tree that was read outside it may be older than a turn."""
        for turn in list(self.running):
            if (tree is None or turn not in tree.turns) and (abort := self.running.pop(turn, None)):
                abort()

    async def _poll(self, renewal: float) -> None:
        """Learn of turns that other API servers remove, and keep the session from expiring during a long generation."""
        version, renewed = 0, time.monotonic()
        await asyncio.sleep(min(POLL_SECONDS, renewal))
        while self.running:
            # An outage stops no running stream, and at shutdown the channels may close first.
            with suppress(RequestError, grpc.aio.UsageError):
                if time.monotonic() - renewed >= renewal:
                    await self.change(lambda tree: {})
                    renewed = time.monotonic()
                else:
                    version = await self._check_for_changes(version)
            await asyncio.sleep(min(POLL_SECONDS, renewal))
        self._watched = False

    async def _check_for_changes(self, known: int) -> int:
        async with self._locked():
            record = await self._records.read(ReadRequest(key=self._key, names=[TREE], unless_version=known))
            if not record.version:
                self._abort_all_but(None)
            elif record.version != known:
                self._abort_all_but(decode_tree(record.fields[TREE], "session_id"))
            return record.version


async def _back_off(attempt: int) -> None:
    await asyncio.sleep(random.uniform(0, min(0.005 * 2**attempt, 0.2)))


def _unavailable(message: str) -> RequestError:
    return RequestError(grpc.StatusCode.UNAVAILABLE, message, retry_after=1)
