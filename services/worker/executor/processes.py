"""The leader's hold on its ranks: starts them, calls them, and ends the worker when one is dead or silent."""

import logging
import os
import pickle
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from kvbaton.errors import StartupError

from .calls import Answer, Call, Held, Where, encode

log = logging.getLogger(__name__)
_PING_SECONDS = 0.5


class Processes:
    """Any thread may call the ranks. Calls reach each in the order in which they were made."""

    def __init__(self, size: int) -> None:
        self.everyone = range(size)
        self._numbers = count()
        self._outboxes: list[SimpleQueue[bytes | None]] = [SimpleQueue() for _ in self.everyone]
        self._waiting: list[dict[int, Future[Any]]] = [{} for _ in self.everyone]
        self._watched, self._closed = False, threading.Event()
        self._gone: StartupError | None = None
        pairs, meeting = [socket.socketpair() for _ in self.everyone], os.memfd_create("ranks")
        given = [meeting, *(theirs.fileno() for _, theirs in pairs)]
        command = [sys.executable, "-P", "-m", str(__package__), *map(str, given)]
        self._first = subprocess.Popen(command, pass_fds=given, stdin=subprocess.DEVNULL)
        os.close(meeting)
        for rank, (ours, theirs) in enumerate(pairs):
            theirs.close()
            line = Connection(ours.detach())
            for work in (self._write, self._read):
                threading.Thread(target=work, args=(rank, line), name=f"rank-{rank}", daemon=True).start()

    def send(
        self, ranks: Iterable[int], where: Where, target: Held | None, method: str, *arguments: Any
    ) -> list[Future[Any]]:
        return self._send(ranks, Call(next(self._numbers), where, target, method, arguments, False))

    def call(
        self, ranks: Iterable[int], where: Where, target: Held | None, method: str, *arguments: Any
    ) -> list[Any]:
        return results(self.send(ranks, where, target, method, *arguments))

    def make(
        self, ranks: Iterable[int], where: Where, target: Held | None, method: str, *arguments: Any
    ) -> tuple[Held, list[Future[Any]]]:
        """The ranks keep what the call returns. The Held is of use once the futures are done."""
        held, ranks = Held(next(self._numbers)), list(ranks)
        futures = self._send(ranks, Call(held.number, where, target, method, arguments, True))
        weakref.finalize(held, self.send, ranks, Where.AT_ONCE, None, "forget", held.number).atexit = False
        return held, futures

    def watch(self, patience: float) -> None:
        """From now on a lost rank ends this process. Until now, it has failed the calls."""
        self._watched = True
        if self._gone:
            raise self._gone
        threading.Thread(target=self._ping, args=(patience,), name="rank-pings", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._first.kill()  # the others go with it
        self._first.wait()
        for outbox in self._outboxes:
            outbox.put(None)

    def _send(self, ranks: Iterable[int], call: Call) -> list[Future[Any]]:
        """This takes no lock, because the garbage collector may call it at any point."""
        data, futures = encode(call), []
        for rank in ranks:
            futures.append(future := Future[Any]())
            future.set_running_or_notify_cancel()
            self._waiting[rank][call.number] = future
            self._outboxes[rank].put(data)
            if self._gone:
                self._fail(rank)
        return futures

    def _write(self, rank: int, line: Connection) -> None:
        with suppress(OSError):  # the reader sees it too
            while (data := self._outboxes[rank].get()) is not None:
                line.send_bytes(data)

    def _read(self, rank: int, line: Connection) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._settle(rank, pickle.loads(line.recv_bytes()))
        self._lose(f"rank {rank} has ended")
        self._fail(rank)

    def _settle(self, rank: int, answer: Answer) -> None:
        if future := self._waiting[rank].pop(answer.number, None):
            future.set_exception(answer.error) if answer.error else future.set_result(answer.value)

    def _fail(self, rank: int) -> None:
        for number in list(self._waiting[rank]):
            self._settle(rank, Answer(number, error=self._gone))

    def _ping(self, patience: float) -> None:
        # Counting checks, not seconds, spares a worker that was frozen whole and has been thawed.
        pings, missed = list[Future[Any]](), 0
        while not self._closed.wait(_PING_SECONDS):
            if silent := [rank for rank, ping in enumerate(pings) if not ping.done()]:
                missed += 1
                if missed * _PING_SECONDS >= patience:
                    self._lose(f"rank {silent[0]} has been silent for {patience:g} s (--peer-timeout)")
            else:
                pings, missed = self.send(self.everyone, Where.AT_ONCE, None, "ping"), 0

    def _lose(self, reason: str) -> None:
        self._gone = self._gone or StartupError(reason)
        if self._watched and not self._closed.is_set():
            log.critical("%s; exiting, so that the requests resume elsewhere", reason)
            self._first.kill()
            os._exit(1)


def results(futures: list[Future[Any]]) -> list[Any]:
    """The first failure is raised at once: the other ranks may be waiting for the one that has failed."""
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]
