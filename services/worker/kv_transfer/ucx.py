"""One-sided reads of a peer's pool by UCX, through NIXL."""

import asyncio
import importlib
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from time import monotonic, sleep
from typing import Any, TypeVar

from kvbaton.rpc.lifecycle import may_fail_unseen
from kvbaton.v1.worker_pb2 import UcxPool

from ..kvcache.allocator import paired_runs
from ..kvcache.reshard import Cuts
from .transport import TransportError
from .ucx_log import UcxLog, read_path

T = TypeVar("T")


@dataclass(frozen=True)
class Memory:
    """Where a pool is in memory."""

    base: int
    size: int
    page_bytes: int
    gpu: int | None


class Ucx:
    """This worker's NIXL agent, with its pool registered. Every call into NIXL runs on one thread."""

    def __init__(
        self, name: str, locate: Callable[[], Memory], net_devices: str, enter_device: Callable[[], object]
    ) -> None:
        """`name` must be new at each start. Raises TransportError if UCX cannot work here."""
        self._locate = locate
        self.users: Counter[str] = Counter()  # links and reads, by remote agent
        self._paths: dict[tuple[bool, ...], str] = {}
        self._last_path = "ucx"
        self._thread = ThreadPoolExecutor(1, "ucx", initializer=enter_device)
        self._log = UcxLog()
        os.environ["UCX_NET_DEVICES"] = net_devices
        os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")  # or GPU reads crawl over tcp
        os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")  # or a dead peer's pool stays allocated
        try:
            # The public wrapper offers no way to stop the progress thread from spinning.
            self.nixl: Any = importlib.import_module("nixl_cu13._bindings")
        except ImportError as error:
            raise TransportError(f"NIXL cannot be loaded: {error}") from None
        self.offer = self._thread.submit(self._guarded, lambda: self._start(name)).result()

    def _start(self, name: str) -> UcxPool:
        config = self.nixl.nixlAgentConfig()
        config.useProgThread = True  # peers' first reads, and all over tcp, need the sender to make progress
        config.pthrDelay = 100_000  # µs that the thread may sleep; traffic wakes it sooner
        config.syncMode = self.nixl.NIXL_THREAD_SYNC_STRICT
        self.agent = self.nixl.nixlAgent(name, config)
        self._backend = self.agent.createBackend("UCX", {})
        return self._register()

    async def register(self) -> UcxPool:
        """Register the pool again, at its current address."""
        self.offer = await self.call(self._register)
        return self.offer

    async def deregister(self) -> None:
        await self.call(lambda: self.agent.deregisterMem(self._regions, [self._backend]))

    def _register(self) -> UcxPool:
        memory = self.memory = self._locate()
        region = [(memory.base, memory.size, memory.gpu or 0, "")]
        self._regions = self.nixl.nixlRegDList(self.segment(memory.gpu), region)
        self.agent.registerMem(self._regions, [self._backend])
        machine, processes = _whereabouts()
        return UcxPool(
            metadata=self.agent.getLocalMD(),
            base=memory.base,
            page_bytes=memory.page_bytes,
            gpu=memory.gpu,
            machine=machine,
            processes=processes,
        )

    def segment(self, gpu: int | None) -> Any:
        return self.nixl.DRAM_SEG if gpu is None else self.nixl.VRAM_SEG

    def call(self, work: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, self._guarded, work)

    def _guarded(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except Exception as error:  # NIXL's errors share no base class
            self._log.new_lines()
            raise TransportError(f"UCX: {error}") from None

    async def connect(self, peer: UcxPool) -> "UcxLink":
        def attach() -> str:
            name = self.agent.loadRemoteMD(peer.metadata)
            self.users[name] += 1
            return name

        return UcxLink(self, await self.call(attach), peer)

    def detach(self, name: str) -> None:
        """On NIXL's thread: one user of a remote agent is done. The last unmaps the peer's memory."""
        self.users[name] -= 1
        if not self.users[name]:
            del self.users[name]
            self.agent.invalidateRemoteMD(name)

    def path_to(self, peer: UcxPool) -> str:
        """Call after the first read from a peer.

        UCX logs a path only when it first uses it, so silence means the path of a peer that is placed alike.
        """
        alike = (
            peer.machine == self.offer.machine,
            peer.processes == self.offer.processes,
            peer.HasField("gpu"),
        )
        logged = read_path(self._log.new_lines(), "host" if self.memory.gpu is None else "cuda")
        self._last_path = self._paths[alike] = logged or self._paths.get(alike, self._last_path)
        return self._last_path


class UcxLink:
    """Reads the pool of one of a peer's ranks, with no work for that peer's Python."""

    def __init__(self, ucx: Ucx, agent: str, peer: UcxPool) -> None:
        self.path = ""
        self._ucx = ucx
        self._agent = agent
        self._peer = peer

    async def read(self, room: int, theirs: list[int], ours: list[int], cuts: Cuts = None) -> None:
        ucx, began, handle = self._ucx, monotonic(), None

        def start() -> Any:
            nonlocal handle
            handle = self._prepare(theirs, ours, cuts)
            return self._watch(ucx.agent.postXferReq(handle, b""), handle)

        def end() -> None:
            if handle is not None:
                try:
                    ucx.agent.releaseXferReq(handle)
                finally:
                    ucx.detach(self._agent)  # the read's own hold on the agent

        try:
            status = await ucx.call(start)
            while status == ucx.nixl.NIXL_IN_PROG:
                # A transfer cannot be cancelled. One from a frozen peer is watched until that resumes or dies.
                await asyncio.sleep(min((monotonic() - began) / 20, 0.1))
                status = await ucx.call(lambda: ucx.agent.getXferStatus(handle))
        finally:
            may_fail_unseen(ucx.call(end))  # it fails if the peer is dead, and NIXL has then done it already
        if status != ucx.nixl.NIXL_SUCCESS:
            raise TransportError(f"UCX: {status}")
        self.path = self.path or await ucx.call(lambda: ucx.path_to(self._peer))

    def close(self) -> None:
        may_fail_unseen(self._ucx.call(lambda: self._ucx.detach(self._agent)))

    def _prepare(self, theirs: list[int], ours: list[int], cuts: Cuts) -> Any:
        ucx, peer, memory = self._ucx, self._peer, self._ucx.memory
        size, pairs = memory.page_bytes, zip(theirs, ours, strict=True)
        if cuts:
            pieces = [
                (a * peer.page_bytes + i, b * size + j, length) for a, b in pairs for i, j, length in cuts
            ]
        else:
            pieces = [(a * size, b * size, count * size) for a, b, count in paired_runs(pairs)]
        remote = [(peer.base + offset, length, peer.gpu) for offset, _, length in pieces]
        local = [(memory.base + offset, length, memory.gpu or 0) for _, offset, length in pieces]
        handle = ucx.agent.createXferReq(
            ucx.nixl.NIXL_READ,
            ucx.nixl.nixlXferDList(ucx.segment(memory.gpu), local),
            ucx.nixl.nixlXferDList(ucx.segment(peer.gpu if peer.HasField("gpu") else None), remote),
            self._agent,
            b"",
            [],
        )
        ucx.users[self._agent] += 1
        return handle

    def _watch(self, status: Any, handle: Any) -> Any:
        """Poll more often than the event loop's timers can, for about as long as a GPU needs for a chunk.

        This is done once for each read, because it occupies NIXL's thread, which other reads need too.
        """
        deadline = monotonic() + 0.004
        while status == self._ucx.nixl.NIXL_IN_PROG and monotonic() < deadline:
            sleep(0.00002)
            status = self._ucx.agent.getXferStatus(handle)
        return status


def _whereabouts() -> tuple[str, str]:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip(), os.readlink("/proc/self/ns/pid")
