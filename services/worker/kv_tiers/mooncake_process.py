"""Mooncake's client, in a process of its own.

In the worker's process it would stall the engine, because it holds the GIL while it connects and while it closes.
It also cannot cancel a transfer, whose bytes may land after the call has failed. A process can be killed.
"""

import json
import mmap
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from .storage import StorageError

_CHANNELS = 5  # the most calls at once: a writer's and four readers'
_CHANNEL_BYTES = 32 * 2**20
_MOST_OBJECTS = 256  # in one call
# The user's own values of these variables win.
_ENVIRONMENT = {
    "MC_STORE_CLIENT_SETUP_RETRIES": "1",
    "MC_STORE_CLIENT_METRIC": "0",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
}


class Channel(NamedTuple):
    socket: socket.socket
    offset: int  # of its part of the shared buffer
    objects: np.ndarray  # that part, with a row for each object


class ClientProcess:
    def __init__(self, object_bytes: int) -> None:
        self.batch = max(1, min(_CHANNEL_BYTES // object_bytes, _MOST_OBJECTS))
        self._idle: SimpleQueue[Channel] = SimpleQueue()
        pairs = [socket.socketpair() for _ in range(_CHANNELS)]
        for ours, _ in pairs:  # not on killing it, when other threads may still use them
            weakref.finalize(self, ours.close)
        theirs = [pair[1].detach() for pair in pairs]
        buffer = os.memfd_create("kvbaton-mooncake")
        try:
            os.ftruncate(buffer, _CHANNELS * self.batch * object_bytes)
            parts = np.frombuffer(mmap.mmap(buffer, 0), np.uint8).reshape(_CHANNELS, self.batch, object_bytes)
            # Without -P, the package `mooncake` would be taken for our module of that name.
            program = [sys.executable, "-P", str(Path(__file__).with_name("mooncake_client.py"))]
            # Mooncake logs several lines for each object that fails, so its log is shown only on request.
            log = None if "MC_LOG_LEVEL" in os.environ else subprocess.DEVNULL
            self._process = subprocess.Popen(
                [*program, *map(str, (buffer, object_bytes, *theirs))],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(buffer, *theirs),
                env=_ENVIRONMENT | dict(os.environ),
            )
        finally:
            for descriptor in (buffer, *theirs):
                os.close(descriptor)
        for index, ((ours, _), part) in enumerate(zip(pairs, parts, strict=True)):
            self._idle.put(Channel(ours, index * part.size, part))
        self._killed = False

    @property
    def alive(self) -> bool:
        return not self._killed and self._process.poll() is None

    @contextmanager
    def channel(self) -> Iterator[Channel]:
        channel = self._idle.get()
        try:
            yield channel
        finally:
            self._idle.put(channel)

    def call(self, channel: Channel, seconds: float, method: str, *arguments: Any) -> Any:
        """Call a method of `mooncake_client.Client`. If it takes longer than `seconds`, the process is killed."""
        try:
            channel.socket.settimeout(seconds)
            channel.socket.sendall(json.dumps([method, *arguments]).encode() + b"\n", socket.MSG_NOSIGNAL)
            line = b""
            while not line.endswith(b"\n"):
                if not (part := channel.socket.recv(2**16)):
                    raise ConnectionResetError
                line += part
        except OSError as error:
            self.kill()
            late = isinstance(error, TimeoutError)
            raise StorageError(f"no answer in {seconds:g} s" if late else "its client has ended") from error
        answer = json.loads(line)
        if "error" in answer:
            raise StorageError(answer["error"])
        return answer["result"]

    def kill(self) -> None:
        """The calls under way then fail."""
        self._killed = True
        self._process.kill()
        self._process.wait()
