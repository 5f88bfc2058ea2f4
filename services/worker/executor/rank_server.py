"""The loop of a rank's process: runs each of the leader's calls on the thread that it belongs on."""

import asyncio
import inspect
import logging
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from kvbaton.errors import RequestError, StartupError

from ..engine.engine import result_of
from ..kv_transfer.transport import TransportError
from .messages import Call, Reply, decode
from .rank_worker import RankWorker

log = logging.getLogger(__name__)
_METHODS = {name: method for name, method in vars(RankWorker).items() if not name.startswith("_")}
_INLINE = RankWorker.ping, RankWorker.drop
# These run on the thread that launches steps.
_BETWEEN_STEPS = RankWorker.describe_device, RankWorker.load, RankWorker.apply, RankWorker.set_released
_QUOTE_REQUESTS = RankWorker.compile_grammar, RankWorker.make_processor  # so their errors are not logged


class RankServer:
    """Serves one `RankWorker`. Coroutines run on an event loop, and unlisted methods beside the steps."""

    def __init__(self, worker: RankWorker, leader: Connection) -> None:
        self._worker, self._leader, self._sending = worker, leader, threading.Lock()
        self._launcher, self._waiter = (
            ThreadPoolExecutor(1, "step-launcher"),
            ThreadPoolExecutor(1, "step-waiter"),
        )
        self._background, self._loop = ThreadPoolExecutor(32, "background"), asyncio.new_event_loop()

    def serve(self) -> None:
        """Returns when the leader is gone."""
        threading.Thread(target=self._loop.run_forever, name="loop", daemon=True).start()
        with suppress(EOFError, OSError):
            while True:
                self._start(decode(self._leader.recv_bytes(), Call))

    def _start(self, call: Call) -> None:
        method = _METHODS[call.method]
        work = partial(method, self._worker, *call.args, **call.kwargs)
        if method is RankWorker.execute:
            launched = self._launcher.submit(work)
            self._waiter.submit(self._reply, call, lambda: result_of(launched.result()))
        elif method in _INLINE:
            self._reply(call, work)
        else:
            self._submit(method, work).add_done_callback(lambda done: self._reply(call, done.result))

    def _submit(self, method: Callable[..., Any], work: Callable[[], Any]) -> Future[Any]:
        if inspect.iscoroutinefunction(method):
            return asyncio.run_coroutine_threadsafe(work(), self._loop)
        return (self._launcher if method in _BETWEEN_STEPS else self._background).submit(work)

    def _reply(self, call: Call, result: Callable[[], Any]) -> None:
        try:
            data = pickle.dumps(Reply(call.number, result()))
        except (RequestError, StartupError, TransportError) as error:
            data = pickle.dumps(Reply(call.number, error=error))
        except Exception as error:  # the leader may lack the module that defines it
            if _METHODS[call.method] not in _QUOTE_REQUESTS:
                log.exception("%s failed", call.method)
            data = pickle.dumps(Reply(call.number, error=RuntimeError(f"{error!r}")))
        with self._sending, suppress(OSError):
            self._leader.send_bytes(data)
