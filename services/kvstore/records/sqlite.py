"""Records in an SQLite file, which the replicas on one machine may share."""

import asyncio
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from kvbaton.errors import StartupError
from kvbaton.rpc.lifecycle import spawn
from kvbaton.v1.records_pb2 import ReadRequest, ReadResponse, WriteRequest, WriteResponse

from .service import BROKEN, FORMAT, FULL, RECORD_BYTES, WAIT_SECONDS, Unavailable, folder_of, other_format

log = logging.getLogger(__name__)
T = TypeVar("T")
SWEEP_SECONDS = 10.0
SWEEP_RECORDS = 100  # in one transaction, so that calls get their turn
APPLICATION = int.from_bytes(b"kvbt")
SCHEMA = [
    "CREATE TABLE records (key TEXT PRIMARY KEY, version INTEGER NOT NULL, expires REAL)",
    "CREATE INDEX expiry ON records (expires) WHERE expires IS NOT NULL",
    """CREATE TABLE fields (
        key TEXT REFERENCES records ON DELETE CASCADE, name TEXT, value BLOB NOT NULL, PRIMARY KEY (key, name)
    )""",
    "CREATE TABLE latest (version INTEGER NOT NULL)",
    "INSERT INTO latest VALUES (0)",
    f"PRAGMA application_id = {APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
]
# Migrates a database that has no table of evictable records. The format stays, since an earlier release keeps the
# table right without knowing it, and so can still share the file or be rolled back to.
EVICTION = [
    """CREATE TABLE evictions (
        age INTEGER PRIMARY KEY AUTOINCREMENT, key TEXT UNIQUE REFERENCES records ON DELETE CASCADE,
        folder TEXT, size INTEGER
    )""",
    "CREATE INDEX eviction_order ON evictions (folder, age)",
    "CREATE TABLE folders (name TEXT PRIMARY KEY, size INTEGER NOT NULL)",
    """CREATE TRIGGER grow_folder AFTER INSERT ON evictions BEGIN
        INSERT INTO folders VALUES (NEW.folder, NEW.size) ON CONFLICT (name) DO UPDATE SET size = size + NEW.size;
    END""",
    """CREATE TRIGGER shrink_folder AFTER DELETE ON evictions BEGIN
        UPDATE folders SET size = size - OLD.size WHERE name = OLD.folder;
    END""",
]


class SqliteRecords:
    """A `Database` in an SQLite file."""

    _db: sqlite3.Connection  # used on `_thread` only

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        self._path = path
        self._thread = ThreadPoolExecutor(1, "records")

    async def open(self) -> None:
        try:
            await self._run(self._open)
        except Unavailable as error:
            raise StartupError(f"--records {error}") from None
        self._sweeping = spawn(self._sweep())

    async def read(self, request: ReadRequest) -> ReadResponse:
        return await self._run(self._read, request)

    async def write(self, request: WriteRequest) -> WriteResponse:
        return await self._run(self._write, request)

    async def close(self) -> None:
        self._sweeping.cancel()
        await self._run(self._db.close)
        self._thread.shutdown(wait=False)

    async def _run(self, work: Callable[..., T], *arguments: Any) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work, *arguments)
        except sqlite3.Error as error:
            raise Unavailable(f"{self.name}: {error}", _lasting_cause(error)) from None
        except OSError as error:
            raise Unavailable(f"{self.name}: {error.strerror}", BROKEN) from None

    async def _sweep(self) -> None:
        while True:
            try:
                while await self._run(self._delete_expired):
                    pass
            except Unavailable as error:
                log.warning("expired records are not deleted yet: %s", error)
            await asyncio.sleep(SWEEP_SECONDS)

    def _open(self) -> None:
        # Never opened here if it exists: closing a descriptor drops all of a process's locks on the file.
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL, 0o600))
        if not self._path.is_file():
            raise sqlite3.DatabaseError("it must be a file")
        self._db = sqlite3.connect(self._path, timeout=WAIT_SECONDS, isolation_level=None)
        try:
            for pragma in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
                self._db.execute(f"PRAGMA {pragma}")
            self._patiently(self._prepare)
            self._patiently(lambda: self._db.execute("PRAGMA journal_mode = WAL"))
        except sqlite3.Error:
            self._db.close()
            raise

    def _patiently(self, step: Callable[[], object]) -> None:
        """While replicas that start together change the journal mode, SQLite reports a lock without waiting."""
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            try:
                step()
                return
            except sqlite3.OperationalError as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def _prepare(self) -> None:
        with self._transaction("IMMEDIATE"):
            application = self._one("PRAGMA application_id")
            if not application and not self._one("SELECT count(*) FROM sqlite_master"):
                for statement in SCHEMA:
                    self._db.execute(statement)
            elif application != APPLICATION:
                raise sqlite3.DatabaseError("it is the database of another program")
            self._check_format()
            if not self._one("SELECT count(*) FROM sqlite_master WHERE name = 'evictions'"):
                for statement in EVICTION:
                    self._db.execute(statement)
            self._db.execute("UPDATE latest SET version = version + 1")  # fails on a read-only file

    def _check_format(self) -> None:
        if (found := self._one("PRAGMA user_version")) != FORMAT:
            raise sqlite3.DatabaseError(other_format(found))

    @contextmanager
    def _transaction(self, kind: str) -> Iterator[None]:
        self._db.execute(f"BEGIN {kind}")
        with self._db:
            yield

    def _one(self, query: str, *values: object) -> Any:
        rows = self._db.execute(query, values).fetchall()
        return rows[0][0] if rows else None

    def _version(self, key: str) -> int:
        self._check_format()
        query = "SELECT version FROM records WHERE key = ? AND (expires IS NULL OR expires > ?)"
        return self._one(query, key, time.time()) or 0

    def _read(self, request: ReadRequest) -> ReadResponse:
        with self._transaction("DEFERRED"):
            version = self._version(request.key)
            if version in (0, request.unless_version):
                return ReadResponse(version=version)
            query = "SELECT name, value FROM fields WHERE key = ?"
            if not request.names:
                return ReadResponse(version=version, fields=dict(self._db.execute(query, [request.key])))
            rows = (self._db.execute(f"{query} AND name = ?", [request.key, name]) for name in request.names)
            return ReadResponse(version=version, fields=dict(row for found in rows for row in found))

    def _write(self, request: WriteRequest) -> WriteResponse:
        key = request.key
        with self._transaction("IMMEDIATE"):
            version = self._version(key)
            if version != request.version:
                return WriteResponse(written=False, version=version)
            if request.delete or not version:  # an expired one may still be there
                self._db.execute("DELETE FROM records WHERE key = ?", [key])
            if request.delete:
                return WriteResponse(written=True)
            now = time.time()
            version = max(self._one("SELECT version FROM latest") + 1, int(now * 1e6))
            self._db.execute("UPDATE latest SET version = ?", [version])
            self._db.execute(
                "INSERT INTO records VALUES (?, ?, ?) "
                "ON CONFLICT (key) DO UPDATE SET version = excluded.version, expires = excluded.expires",
                [key, version, now + request.lifetime_seconds if request.lifetime_seconds else None],
            )
            self._db.executemany(
                "DELETE FROM fields WHERE key = ? AND name = ?", [(key, name) for name in request.remove]
            )
            self._db.executemany(
                "INSERT OR REPLACE INTO fields VALUES (?, ?, ?)",
                [(key, *item) for item in request.put.items()],
            )
            if request.quota_bytes:
                self._evict_for(key, request.quota_bytes)
            return WriteResponse(written=True, version=version)

    def _evict_for(self, key: str, quota: int) -> None:
        size = RECORD_BYTES + self._one("SELECT total(length(value)) FROM fields WHERE key = ?", key)
        folder, oldest = folder_of(key), "SELECT key FROM evictions WHERE folder = ? ORDER BY age LIMIT 1"
        self._db.execute("DELETE FROM evictions WHERE key = ?", [key])
        while (held := self._one("SELECT size FROM folders WHERE name = ?", folder)) and held + size > quota:
            self._db.execute("DELETE FROM records WHERE key = ?", [self._one(oldest, folder)])
        self._db.execute("INSERT INTO evictions (key, folder, size) VALUES (?, ?, ?)", [key, folder, size])

    def _delete_expired(self) -> int:
        with self._transaction("IMMEDIATE"):
            self._check_format()
            deleted = self._db.execute(
                "DELETE FROM records WHERE key IN (SELECT key FROM records WHERE expires <= ? LIMIT ?)",
                [time.time(), SWEEP_RECORDS],
            ).rowcount
        if deleted:
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # the journal holds their bytes too
        return deleted


def _lasting_cause(error: sqlite3.Error) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED", "SQLITE_PROTOCOL")):
        return ""
    return FULL if name == "SQLITE_FULL" else BROKEN
