"""Starts a worker's rank processes, calls them, and ends the worker when one is dead or silent."""

import logging
import os
import pickle
import socket
import subprocess
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from itertools import count
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, Concatenate, ParamSpec, TypeVar

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.parallel import ranks_per_node
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import RequestError, StartupError

from .children import start_child
from .messages import Call, Handle, Reply, decode
from .rank_worker import RankWorker

log = logging.getLogger(__name__)
_PING_SECONDS = 0.5
P = ParamSpec("P")
R = TypeVar("R")


def start_ranks(
    settings: WorkerSettings, checkpoint: Checkpoint
) -> tuple[subprocess.Popen[bytes], list[socket.socket]]:
    """This node's ranks. Returns the first one's process, with which the others end, and a socket to each."""
    pairs, store_fd = [socket.socketpair() for _ in range(ranks_per_node(settings))], os.memfd_create("ranks")
    given = [store_fd, *(theirs.detach() for _, theirs in pairs)]
    first = start_child(str(__package__), given, (settings, checkpoint))
    for descriptor in given:
        os.close(descriptor)
    return first, [ours for ours, _ in pairs]


class RankProcesses:
    """The leader's side of its ranks. Any thread may call them. Calls reach each rank in order."""

    def __init__(
        self, settings: WorkerSettings, checkpoint: Checkpoint, remote: Sequence[socket.socket] = ()
    ) -> None:
        """`remote` has a socket for each rank on another node."""
        self._first, local = start_ranks(settings, checkpoint)
        self.everyone, self._per_node = range(len(local) + len(remote)), len(local)
        self._numbers = count()
        self._outboxes: list[SimpleQueue[bytes | None]] = [SimpleQueue() for _ in self.everyone]
        self._waiting: list[dict[int, tuple[Future[Any], Call]]] = [{} for _ in self.everyone]
        self._watched, self._closed = False, threading.Event()
        self._gone: StartupError | None = None
        for rank, ours in enumerate([*local, *remote]):
            connection = Connection(ours.detach())
            for work in (self._write, self._read):
                threading.Thread(
                    target=work, args=(rank, connection), name=f"rank-{rank}", daemon=True
                ).start()

    def collective_rpc(
        self, method: Callable[Concatenate[RankWorker, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        """Call a method on every rank. It returns or raises only once all have finished."""
        futures = self.submit_all(self.everyone, method, *args, **kwargs)
        wait(futures)
        return [future.result() for future in futures]

    def submit(
        self, rank: int, method: Callable[Concatenate[RankWorker, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> Future[R]:
        return self.submit_all([rank], method, *args, **kwargs)[0]

    def submit_all(
        self,
        ranks: Iterable[int],
        method: Callable[Concatenate[RankWorker, P], R],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[Future[R]]:
        """This takes no lock, because the garbage collector may call it at any point."""
        call = Call(next(self._numbers), method.__name__, args, kwargs)
        data, futures = pickle.dumps(call, pickle.HIGHEST_PROTOCOL), []
        for rank in ranks:
            futures.append(future := Future[R]())
            future.set_running_or_notify_cancel()
            self._waiting[rank][call.number] = future, call  # so that its handles last until it is answered
            self._outboxes[rank].put(data)
            if self._gone:
                self._fail(rank)
        return futures

    def new_handle(self) -> Handle:
        """The ranks drop what they keep under it when it is garbage collected here."""
        handle = Handle(name := str(next(self._numbers)))
        weakref.finalize(handle, self.submit_all, self.everyone, RankWorker.drop, name).atexit = False
        return handle

    def watch(self, timeout: float) -> None:
        """From now on, a lost rank ends this process. Before this call, it only fails the calls to it."""
        self._watched = True
        if self._gone:
            raise self._gone
        threading.Thread(target=self._ping, args=(timeout,), name="rank-pings", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._first.kill()  # the others go with it
        self._first.wait()
        for outbox in self._outboxes:
            outbox.put(None)

    def _write(self, rank: int, connection: Connection) -> None:
        with suppress(OSError):  # the reader sees it too
            while (data := self._outboxes[rank].get()) is not None:
                connection.send_bytes(data)

    def _read(self, rank: int, connection: Connection) -> None:
        try:
            while True:
                reply = decode(connection.recv_bytes(), Reply)
                if reply.error and (node := rank // self._per_node):
                    reply = reply._replace(error=_on_node(node, reply.error))
                self._settle(rank, reply)
        except (EOFError, OSError):
            self._lose(f"{self._name(rank)} has ended")
        except pickle.UnpicklingError as error:
            self._lose(f"{self._name(rank)} has sent a bad reply: {error}")
        self._fail(rank)

    def _settle(self, rank: int, reply: Reply) -> None:
        if waiting := self._waiting[rank].pop(reply.number, None):
            future, _ = waiting
            future.set_exception(reply.error) if reply.error else future.set_result(reply.value)

    def _fail(self, rank: int) -> None:
        for number in list(self._waiting[rank]):
            self._settle(rank, Reply(number, error=self._gone))

    def _ping(self, timeout: float) -> None:
        # Counting checks, not seconds, spares a worker that was frozen whole and has been thawed.
        pings, missed = list[Future[Any]](), 0
        while not self._closed.wait(_PING_SECONDS):
            if silent := [rank for rank, ping in enumerate(pings) if not ping.done()]:
                missed += 1
                if missed * _PING_SECONDS >= timeout:
                    self._lose(f"{self._name(silent[0])} has been silent for {timeout:g} s (--peer-timeout)")
            else:
                pings, missed = self.submit_all(self.everyone, RankWorker.ping), 0

    def _name(self, rank: int) -> str:
        return f"rank {rank}" + (f" or its node {node}" if (node := rank // self._per_node) else "")

    def _lose(self, reason: str) -> None:
        self._gone = self._gone or StartupError(reason)
        if self._watched and not self._closed.is_set():
            log.critical("%s; exiting, so that the requests resume elsewhere", reason)
            self._first.kill()
            os._exit(1)


def _on_node(node: int, error: Exception) -> Exception:
    """Only that node may lack a file, a GPU or memory."""
    if isinstance(error, RequestError):
        return RequestError(error.code, f"{error.message} (on node {node})", field=error.field)
    return StartupError(f"{error} (on node {node})") if isinstance(error, StartupError) else error


def results(futures: list[Future[R]]) -> list[R]:
    """For calls that run collectives. It raises the first failure at once, since the other ranks may wait for ever."""
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]
