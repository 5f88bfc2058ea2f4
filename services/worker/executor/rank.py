"""The process of a rank. It holds tensors and no policy, and does what its leader calls for."""

import asyncio
import gc
import inspect
import logging
import os
import pickle
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any

import torch.distributed as dist

from kvbaton.checkpoint.checkpoint import Checkpoint
from kvbaton.config.parallel import ParallelSizes
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import RequestError, StartupError
from kvbaton.observability.telemetry import start_logging

from ..distributed.collectives import Ranks
from ..engine.engine import result_of
from ..kernels.device import device_of_rank, open_device
from ..kv_transfer.transport import TransportError
from ..sampling import plugins
from ..startup.load import load
from .calls import Answer, Call, Where, decode

log = logging.getLogger(__name__)


class Rank:
    def __init__(self, rank: int, line: Connection, meeting: int) -> None:
        self._rank, self._line, self._meeting = rank, line, meeting
        self._kept: dict[int, Any] = {}
        self._making: set[int] = set()  # calls whose results are still wanted
        self._lock, self._sending = threading.Lock(), threading.Lock()
        self._launcher = ThreadPoolExecutor(1, "step-launcher")
        self._waiter, self._beside = ThreadPoolExecutor(1, "step-waiter"), ThreadPoolExecutor(32, "beside")
        self._loop = asyncio.new_event_loop()

    def serve(self) -> None:
        """Until the leader is gone."""
        threading.Thread(target=self._loop.run_forever, name="loop", daemon=True).start()
        with suppress(EOFError, OSError):
            while True:
                self._start(decode(self._line.recv_bytes(), self._kept.get))

    def load(self, settings: WorkerSettings, checkpoint: Checkpoint) -> tuple[Any, ...]:
        sizes = ParallelSizes.of(settings)
        start_logging(f"{settings.id or settings.role} rank {self._rank}", settings.log_level)
        log.info("running as process %d", os.getpid())
        threads = max(1, (settings.threads or len(os.sched_getaffinity(0))) // sizes.ranks)
        device, spare = device_of_rank(settings, self._rank), settings.spare_threads // sizes.ranks
        settings = replace(settings, device=device, threads=threads, spare_threads=spare)
        ranks = Ranks(sizes, self._rank)
        ranks.meet(dist.FileStore(f"/proc/self/fd/{self._meeting}", sizes.ranks), open_device(settings))
        plugins.load()
        model_info, self.runner, self.rank_pool = load(settings, checkpoint, ranks)
        gc.freeze()
        sys.setswitchinterval(0.0005)
        return (
            model_info,
            self.rank_pool.pool.page_bytes,
            self.rank_pool.slices,
            self.rank_pool.ucx and self.rank_pool.ucx.offer,
        )

    def ping(self) -> None:
        """Answered by the thread that reads calls."""

    def forget(self, number: int) -> None:
        with self._lock:
            self._making.discard(number)
            self._kept.pop(number, None)

    def take(self, source: Any, name: str | None = None) -> Any:
        """An attribute of a kept object, or without a name, its next item."""
        return getattr(source, name) if name else next(source, None)

    def _start(self, call: Call) -> None:
        def work() -> Any:
            return attrgetter(call.method)(self if call.target is None else call.target)(*call.arguments)

        if call.keeps:
            self._making.add(call.number)
        if call.where is Where.AT_ONCE:
            self._answer(call, work)
            return
        if call.where is Where.LOOP:
            done: Future[Any] = asyncio.run_coroutine_threadsafe(_awaited(work), self._loop)
        else:
            done = (self._beside if call.where is Where.BESIDE else self._launcher).submit(work)
        if call.where is Where.STEP:
            self._waiter.submit(self._answer, call, partial(_step_result, done))
        else:
            done.add_done_callback(lambda future: self._answer(call, future.result))

    def _answer(self, call: Call, result: Callable[[], Any]) -> None:
        try:
            value = result()
            data = pickle.dumps(Answer(call.number, None if call.keeps else value))
        except (RequestError, StartupError, TransportError) as error:
            value, data = None, pickle.dumps(Answer(call.number, error=error))
        except Exception as error:  # the leader lacks the modules of other kinds
            if not call.keeps:
                log.exception("%s failed", call.method)
            value, data = None, pickle.dumps(Answer(call.number, error=RuntimeError(f"{error!r}")))
        with self._lock:
            if call.number in self._making:
                self._kept[call.number] = value
        with self._sending, suppress(OSError):
            self._line.send_bytes(data)


async def _awaited(work: Callable[[], Any]) -> Any:
    value = work()
    return await value if inspect.isawaitable(value) else value


def _step_result(launched: Future[Any]) -> Any:
    return result_of(launched.result())
