"""Node 0 of a worker with several: gathers its followers, and loads the model on the ranks of all."""

import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

import msgspec

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.parallel import ranks_per_node
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import StartupError

from ...engine.loaded_model import LoadedModel
from ..children import start_child
from ..multiprocess import load_ranks
from ..processes import RankProcesses, results
from ..rank_worker import RankWorker, Rendezvous
from .agreement import check_same, describe_node
from .messages import BEAT_SECONDS, Beat, Notice, line

log = logging.getLogger(__name__)
_FAREWELL_SECONDS = 2.0


def load_across_nodes(
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    thread: ThreadPoolExecutor,
    digests: Callable[[], dict[str, str]],
) -> LoadedModel:
    """As `load_group`. It waits for the other nodes for as long as they take."""
    followers = Followers(settings, checkpoint)
    ranks = RankProcesses(settings, checkpoint, followers.rank_sockets)

    def close() -> None:
        ranks.close()
        followers.close(sys.exception())  # a worker closes its model on the way out of an error too

    try:
        addresses = followers.gather()
        devices = results(ranks.submit_all(ranks.everyone, RankWorker.describe_device))
        for rank, device in enumerate(devices):
            check_same({"the device": devices[0]}, rank // ranks_per_node(settings), {"the device": device})
        port = ranks.submit(0, RankWorker.open_store, addresses[0]).result()
        model = load_ranks(settings, ranks, thread, Rendezvous(addresses, port))
        followers.compare(digests())
    except BaseException:
        close()
        raise
    return replace(model, close=close)


class Followers:
    """The leader's side of the other nodes."""

    def __init__(self, settings: WorkerSettings, checkpoint: Checkpoint) -> None:
        each, self._beat = 1 + ranks_per_node(settings), Beat("loading")
        report, *pairs = [socket.socketpair() for _ in range(1 + each * (settings.nnodes - 1))]
        given = [theirs for _, theirs in (report, *pairs)]
        facts = describe_node(settings, checkpoint)
        self._hub = start_child(f"{__package__}.hub", [end.fileno() for end in given], (settings, facts))
        for end in given:
            end.close()
        self._report = Connection(report[0].detach())
        self.rank_sockets = [ours for at, (ours, _) in enumerate(pairs) if at % each]
        self._sockets = {node: ours for node, (ours, _) in enumerate(pairs[::each], 1)}
        self._digests = {node: Future[dict[str, str]]() for node in self._sockets}
        self._listeners: list[threading.Thread] = []

    def gather(self) -> list[str]:
        """Returns the address of each node, once all are there."""
        try:
            outcome = self._report.recv()
        except EOFError:
            raise StartupError("the process that listens on --master-port has ended") from None
        if isinstance(outcome, StartupError):
            raise outcome
        log.info("its nodes are at %s", ", ".join(outcome))
        for node in self._sockets:
            threading.Thread(target=self._repeat, args=(node,), name=f"node-{node}", daemon=True).start()
            self._listeners.append(
                listener := threading.Thread(target=self._listen, args=(node,), daemon=True)
            )
            listener.start()
        return outcome

    def compare(self, digests: dict[str, str]) -> None:
        """Call it once all ranks have loaded. If the nodes have read the same weights, they become ready."""
        self._beat = Beat("loaded")
        for node, theirs in self._digests.items():
            check_same(_named(digests), node, _named(theirs.result()))
        self._beat = Beat("ready")

    def close(self, error: BaseException | None) -> None:
        self._beat = Beat("failed", str(error) or repr(error)) if error else Beat("drained")
        deadline = time.monotonic() + _FAREWELL_SECONDS
        for listener in self._listeners:
            listener.join(max(0, deadline - time.monotonic()))
        self._hub.kill()
        self._hub.wait()

    def _repeat(self, node: int) -> None:
        with suppress(OSError):  # the node's ranks are gone too, which ends the worker
            while True:
                self._sockets[node].sendall(line(self._beat))
                time.sleep(BEAT_SECONDS)

    def _listen(self, node: int) -> None:
        with suppress(OSError), self._sockets[node].makefile("rb") as lines:
            for notice in (msgspec.json.decode(each, type=Notice) for each in lines):
                if notice.digests is not None:
                    self._digests[node].set_result(notice.digests)
                if notice.leaving:
                    log.info("node %d is told to stop, so all do", node)
                    os.kill(os.getpid(), signal.SIGTERM)
        if not self._digests[node].done():
            self._digests[node].set_exception(StartupError(f"node {node} is gone"))


def _named(digests: dict[str, str]) -> dict[str, str]:
    return {f"the digest of the {name}": value for name, value in digests.items()}
