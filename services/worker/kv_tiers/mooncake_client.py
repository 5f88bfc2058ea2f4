"""The program that runs Mooncake's client for a worker. `mooncake_process.py` starts it, and says why.

It runs as a script and imports nothing of kvbaton, so it starts quickly. Each channel is a socket that carries
a line of JSON for a call and one for its answer. Objects pass through a buffer that the worker shares.
"""

import ctypes
import json
import mmap
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from threading import Thread
from typing import Any

_FULL = -200
_EVICTION_SECONDS = 0.5


class Client:
    def __init__(self, buffer: int, object_bytes: int) -> None:
        self._buffer = mmap.mmap(buffer, 0)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))
        self._object_bytes = object_bytes
        self._store: Any = None

    def connect(self, host: str, master: str, protocol: str, devices: str, on_loopback: bool) -> int:
        if ":" in host:  # or Mooncake would write addresses without brackets, and fail to read them
            os.environ.setdefault("MC_USE_IPV6", "1")
        from mooncake.store import MooncakeDistributedStore

        self._store = MooncakeDistributedStore()
        # It gives the store no memory, and asks store nodes for their metadata directly.
        if status := self._store.setup(host, "P2PHANDSHAKE", 0, 0, protocol, devices, master):
            return status
        if on_loopback:
            _keep_listeners_on_loopback()
        return self._store.register_buffer(self._address, len(self._buffer))

    def find(self, names: list[str]) -> list[int]:
        return self._store.batch_is_exist(names)

    def get(self, names: list[str], offset: int) -> list[int]:
        return self._store.batch_get_into(names, *self._places(len(names), offset))

    def put(self, names: list[str], offset: int) -> list[int]:
        """A full store refuses an object, and only then evicts, in the background."""
        addresses, sizes = self._places(len(names), offset)
        codes = self._store.batch_put_from(names, addresses, sizes)
        deadline = time.monotonic() + _EVICTION_SECONDS
        while _FULL in codes and time.monotonic() < deadline:
            time.sleep(0.01)
            refused = [index for index, code in enumerate(codes) if code == _FULL]
            again = [[values[index] for index in refused] for values in (names, addresses, sizes)]
            for index, code in zip(refused, self._store.batch_put_from(*again), strict=True):
                codes[index] = code
        return codes

    def remove(self, names: list[str]) -> list[int]:
        return self._store.batch_remove(names, force=True)

    def remove_matching(self, pattern: str) -> int:
        return self._store.remove_by_regex(pattern, force=True)

    def _places(self, count: int, offset: int) -> tuple[list[int], list[int]]:
        size = self._object_bytes
        return [self._address + offset + index * size for index in range(count)], [size] * count


def _keep_listeners_on_loopback() -> None:
    """Mooncake listens on every interface, and lets whoever connects read and write registered memory."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(descriptor)) as each:
                    listens = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    if listens and each.family != socket.AF_UNIX:
                        each.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def _serve(client: Client, descriptor: int) -> None:
    channel = socket.socket(fileno=descriptor)
    for line in channel.makefile("rb"):
        method, *arguments = json.loads(line)
        try:
            answer = {"result": getattr(client, method)(*arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        channel.sendall(json.dumps(answer).encode() + b"\n")


def main() -> None:
    for each in (signal.SIGINT, signal.SIGTERM):  # a worker that drains still needs its client
        signal.signal(each, signal.SIG_IGN)
    buffer, object_bytes, *channels = map(int, sys.argv[1:])
    client = Client(buffer, object_bytes)
    for channel in channels:
        Thread(target=_serve, args=(client, channel), daemon=True).start()
    hangup = select.poll()
    hangup.register(channels[0], select.POLLRDHUP)
    hangup.poll()  # until the worker is gone
    os._exit(0)


if __name__ == "__main__":
    main()
