"""The shared tier on a Mooncake Store, whose store nodes hold the pages.

An object is a page and then its checksum. Its name is `kvbaton/VERSION/PAGE_BYTES/NAMESPACE/FLUSH/KEY`.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from threading import Lock

import numpy as np

from kvbaton.errors import StartupError
from kvbaton.rpc.server import is_loopback

from .checksum import checksum
from .mooncake_process import ClientProcess
from .mooncake_url import MooncakeUrl
from .storage import Scope, StorageError

VERSION = 1
CALL_SECONDS = 10.0  # a call that takes longer ends the client
CONNECT_SECONDS = 20.0
RECONNECT_SECONDS = 1.0  # the pause after a failure to connect
_CHECKSUM_BYTES = 8
# Mooncake's codes for an object that is missing, is still being written, or whose lease ran out in the read.
_MISSES = {-703, -704, -707}
_CODES = {-200: "no store node has room", -800: "a transfer failed", -900: "its master does not answer"}


class MooncakeStorage:
    """A `Storage`. Mooncake evicts by itself, and does not say how much of it is ours."""

    capacity = 0
    used = 0

    def __init__(self, url: str, host: str, page_bytes: int) -> None:
        self._url = MooncakeUrl.parse(url)
        if not find_spec("mooncake"):
            raise StartupError("--shared-cache needs Mooncake: pip install 'kvbaton[mooncake]'")
        self._host, self._page_bytes = host, page_bytes
        self._scope: Scope | None = None
        self._outdated: set[Scope] = set()  # flushed, and not yet removed
        self._process: ClientProcess | None = None
        self._connected: ClientProcess | None = None
        self._connecting = Lock()
        self._connect_from = 0.0
        self._closed = False

    def open(self, scope: Scope) -> None:
        old = self._scope
        self._scope = scope = scope._replace(flush=scope.flush or (old.flush if old else ""))
        if old and old.flush != scope.flush:
            self._outdated.add(old)
        self._outdated.discard(scope)
        with self._client() as client, client.channel() as channel:
            for each in list(self._outdated):
                self._outdated.discard(each)
                with suppress(StorageError):  # nobody reads them, so the store evicts them in time
                    client.call(channel, CALL_SECONDS, "remove_matching", "^" + self._prefix(each))

    def find(self, keys: Sequence[bytes]) -> list[bool]:
        """It renews their leases, by which the store evicts. Their order within one call has no effect."""
        scope = self._scope
        if not scope or not keys:
            return [False] * len(keys)
        with self._client() as client, client.channel() as channel:
            codes = client.call(channel, CALL_SECONDS, "find", self._names(scope, keys))
            _check(codes, set())
        return [code == 1 and scope == self._scope for code in codes]

    def read(self, keys: Sequence[bytes], pages: Sequence[np.ndarray]) -> list[bool]:
        scope = self._scope
        if not scope or not keys:
            return [False] * len(keys)
        names = self._names(scope, keys)
        codes: list[int] = []
        good: list[bool] = []
        with self._client() as client, client.channel() as channel:
            for start in range(0, len(names), client.batch):
                batch = names[start : start + client.batch]
                codes += client.call(channel, CALL_SECONDS, "get", batch, channel.offset)
                for index, row in zip(range(start, len(codes)), channel.objects, strict=False):
                    good.append(codes[index] == len(row) and self._unpack(names[index], row, pages[index]))
            if damaged := [
                name for name, code, ok in zip(names, codes, good, strict=True) if code >= 0 and not ok
            ]:
                client.call(channel, CALL_SECONDS, "remove", damaged)
            if not any(good):  # or a lost store node would cost the pages of the others
                _check(codes, _MISSES)
        return [ok and scope == self._scope for ok in good]

    def write(self, keys: Sequence[bytes], pages: Sequence[np.ndarray]) -> None:
        scope = self._scope
        if not scope or not keys:
            return
        names = self._names(scope, keys)
        with self._client() as client, client.channel() as channel:
            for start in range(0, len(names), client.batch):
                batch = names[start : start + client.batch]
                for name, page, row in zip(batch, pages[start:], channel.objects, strict=False):
                    row[: self._page_bytes] = page
                    row[self._page_bytes :] = _trailer(name, page)
                _check(client.call(channel, CALL_SECONDS, "put", batch, channel.offset), set())

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()

    def _prefix(self, scope: Scope) -> str:
        return f"kvbaton/{VERSION}/{self._page_bytes}/{scope.namespace}/{scope.flush}/"

    def _names(self, scope: Scope, keys: Sequence[bytes]) -> list[str]:
        prefix = self._prefix(scope)
        return [prefix + key.hex() for key in keys]

    def _unpack(self, name: str, row: np.ndarray, page: np.ndarray) -> bool:
        """The copy is what is checked, as the client can still write to the row."""
        page[:] = row[: self._page_bytes]
        return np.array_equal(row[self._page_bytes :], _trailer(name, page))

    @contextmanager
    def _client(self) -> Iterator[ClientProcess]:
        try:
            client = self._connected
            yield client if client and client.alive else self._connect()
        except (StorageError, OSError) as error:
            raise StorageError(f"Mooncake at {self._url.master}: {error}") from error

    def _connect(self) -> ClientProcess:
        """Other calls fail meanwhile, and do not wait."""
        if time.monotonic() < self._connect_from or not self._connecting.acquire(blocking=False):
            raise StorageError("not connected")
        try:
            if self._connected and self._connected.alive:
                return self._connected
            self._process = client = ClientProcess(self._page_bytes + _CHECKSUM_BYTES)
            try:
                if self._closed:
                    raise StorageError("closed")
                # Over tcp, nobody has to connect to a client that holds no objects.
                on_loopback = self._url.protocol == "tcp" or is_loopback(self._host)
                with client.channel() as channel:
                    if client.call(channel, CONNECT_SECONDS, "connect", self._host, *self._url, on_loopback):
                        raise StorageError(f"cannot connect by {self._url.protocol}")
            except StorageError:
                client.kill()
                self._connect_from = time.monotonic() + RECONNECT_SECONDS
                raise
            self._connected = client
            return client
        finally:
            self._connecting.release()


def _trailer(name: str, page: np.ndarray) -> np.ndarray:
    return np.frombuffer(checksum(name.encode(), page).to_bytes(_CHECKSUM_BYTES, "little"), np.uint8)


def _check(codes: list[int], harmless: set[int]) -> None:
    for code in codes:
        if code < 0 and code not in harmless:
            raise StorageError(_CODES.get(code, f"error {code}"))
