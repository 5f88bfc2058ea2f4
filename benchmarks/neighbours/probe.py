"""The bystanders, in a process of their own, so that the sender's work does not show in their times."""

import multiprocessing
import threading
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from kvbaton.client import Client

from .models import CONTEXT


class Reading(NamedTuple):
    """What the bystanders saw during one case."""

    silence: float  # the longest wait of a stream for its next token
    small_request: float  # the longest that a request of two tokens took, over either API
    errors: list[str]


class Probe:
    """Runs ordinary streams and small requests beside the heavy ones, and times them."""

    def __init__(self, url: str, address: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_watch, args=(url, address, theirs), daemon=True)
        self._process.start()

    def read(self) -> Reading:
        """Since the last reading."""
        self._pipe.send(None)
        return self._pipe.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


class _Stopwatch:
    def __init__(self) -> None:
        self._longest = 0.0
        self._since: float | None = None

    def start(self) -> None:
        self.stop()
        self._since = time.monotonic()

    def stop(self) -> None:
        self._longest, self._since = self._so_far(), None

    def take(self) -> float:
        """A wait that has not ended counts too."""
        longest, self._longest = self._so_far(), 0.0
        return longest

    def _so_far(self) -> float:
        since = self._since
        return max(self._longest, 0.0 if since is None else time.monotonic() - since)


def _watch(url: str, address: str, pipe: Connection) -> None:
    client, silences, small = Client(address), [_Stopwatch(), _Stopwatch()], _Stopwatch()
    errors: list[str] = []
    request = urllib.request.Request(f"{url}/v1/completions", b'{"prompt": "a", "max_tokens": 2}')

    def stream(silence: _Stopwatch, length: int) -> None:
        """Two of them differ in length, so that one runs while the other waits for its first token."""
        for _ in client.stream("a", max_tokens=length, ignore_eos=True):
            silence.start()
        silence.stop()

    def ask() -> None:
        for send in (
            lambda: client.generate("a", max_tokens=2),
            lambda: urllib.request.urlopen(request).read(),
        ):
            small.start()
            send()
            small.stop()
            time.sleep(0.1)

    def repeat(work: Callable[[], None]) -> None:
        while True:
            try:
                work()
            except Exception as error:
                errors.append(repr(error))
                time.sleep(0.5)

    for work in (
        partial(stream, silences[0], CONTEXT - 8),
        partial(stream, silences[1], CONTEXT * 5 // 7),
        ask,
    ):
        threading.Thread(target=repeat, args=(work,), daemon=True).start()
    while True:
        pipe.recv()
        pipe.send(Reading(max(each.take() for each in silences), small.take(), errors[:]))
        errors.clear()
