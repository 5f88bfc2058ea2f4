"""One rank's pages in host memory, and the copies between them and its KV pool."""

import math
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

import numpy as np
import torch

from ..kernels import pinned
from .allocator import paired_runs
from .pool import PagePool
from .sizing import HostBudget, free_bytes

# Pinning one holds up kernel launches for up to 3 ms. A copy cannot span two.
_SLAB_BYTES = 64 << 20
# A step's own inputs and tokens queue behind a copy in the same direction. These take 0.3 and 0.6 ms.
_SAVE_BYTES, _LOAD_BYTES = 16 << 20, 32 << 20
# A step that loads by layers runs without a CUDA graph, which only a load of this size hides.
_LAYERWISE_BYTES = 256 << 20
_LAYER_GROUPS = 12
_LEAST_PIECE_BYTES = 1 << 19  # on average; smaller ones take longer to queue than to copy
Pairs = list[tuple[int, int]]  # (page, host page)
Arrival = tuple[int, torch.cuda.Event]  # of the layers from this one on, up to the next


class Stack(NamedTuple):
    """A page that is nothing but [kv head, layer, ...]."""

    heads: int
    layers: int


class HostPool:
    """The address space is taken at once, and memory as `pin` asks for it; on a CPU, as it is written."""

    def __init__(self, pool: PagePool, budget: HostBudget, *, shared: bool = False) -> None:
        """With `shared`, another process can map `path`. Such memory takes three times as long to pin."""
        self.pages, self.path = budget.nbytes // pool.page_bytes, ""
        self._pool, self._least_free = pool, budget.least_free
        aligned = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, pool.page_bytes)
        self._slab_pages = aligned * max(1, _SLAB_BYTES // (aligned * pool.page_bytes))
        size = (self.pages + -self.pages % aligned or aligned) * pool.page_bytes
        if shared:
            os.ftruncate(descriptor := os.memfd_create("host-cache"), size)
            self.path, region = f"/proc/{os.getpid()}/fd/{descriptor}", mmap.mmap(descriptor, size)
        else:
            region = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self._array = np.frombuffer(region, np.uint8).reshape(-1, pool.page_bytes)
        self._tensor = torch.from_numpy(self._array)
        self._slabs: list[int] = []  # the addresses of those that are pinned
        self._arriving: list[Arrival] = []
        self._unqueued: Iterator[Arrival] = iter(())
        self._streams: dict[str, torch.cuda.Stream] = {}
        if pool.device.type == "cuda":
            self._streams = {
                name: torch.cuda.Stream(pool.device) for name in ("pin", "save", "load", "layers")
            }
            region.madvise(mmap.MADV_DONTFORK)
            with suppress(OSError):  # a kernel without huge pages only pins more slowly
                region.madvise(mmap.MADV_HUGEPAGE)
            weakref.finalize(self, pinned.unpin, self._slabs, self._streams["save"], region).atexit = False

    # Beside the steps, on any thread. These return when the work is done.

    def memory(self) -> np.ndarray:
        """[host page, bytes]"""
        return self._array

    def pin(self) -> int:
        """Take some more memory, unless the machine is short of it. Returns how many pages can be used."""
        if not self._streams:
            return self.pages
        slab = self._array[len(self._slabs) * self._slab_pages :][: self._slab_pages].reshape(-1)
        if slab.size and free_bytes(torch.device("cpu")) - slab.size >= self._least_free:
            slab[:: mmap.PAGESIZE] = 0  # the driver would fault the pages in under its lock
            if pinned.pin(slab.ctypes.data, slab.size, self._streams["pin"]):
                self._slabs.append(slab.ctypes.data)
        return min(len(self._slabs) * self._slab_pages, self.pages)

    def copy(self, pairs: Pairs, *, save: bool) -> None:
        """No step in flight may write these pages."""
        stream, queued = self._streams.get("save" if save else "load"), 0
        most = max(1, (_SAVE_BYTES if save else _LOAD_BYTES) // self._pool.page_bytes)
        on_stream: AbstractContextManager[object] = torch.cuda.stream(stream) if stream else nullcontext()
        with on_stream:
            for page, host_page, count in self._runs(pairs, most):
                if stream and queued + count > most:
                    stream.synchronize()
                    queued = 0
                if stream and save and not queued:  # a request waits for a load, and the two slow each other
                    stream.wait_stream(self._streams["layers"])
                    stream.wait_stream(self._streams["load"])
                self._queue(page, host_page, count, save=save)
                queued += count
            if stream:
                stream.synchronize()

    # In order with the steps, on their thread.

    def swap(self, pairs: Pairs, *, save: bool) -> None:
        for run in self._runs(pairs, self._slab_pages):
            self._queue(*run, save=save)

    def swap_in(self, pairs: Pairs, stack: Stack | None) -> bool:
        """Returns whether the pages arrive a few layers at a time. Then call `await_layer` before using one."""
        runs = list(self._runs(pairs, self._slab_pages))
        least = max(_LAYERWISE_BYTES, len(runs) * _LAYER_GROUPS * _LEAST_PIECE_BYTES)
        if not (self._streams and stack) or len(pairs) * self._pool.page_bytes < least:
            self.swap(pairs, save=False)
            return False
        self._streams["layers"].wait_stream(torch.cuda.current_stream())
        # Only the first layers are queued now, or the step's inputs would be uploaded after all of them.
        self._unqueued = self._queue_layers(runs, stack)
        self._arriving.append(next(self._unqueued))
        return True

    def await_layer(self, layer: float = math.inf) -> None:
        """Make what is queued from now on wait for this layer of the stack; by default, for all."""
        self._arriving += self._unqueued
        while self._arriving and self._arriving[0][0] <= layer:
            torch.cuda.current_stream().wait_event(self._arriving.pop(0)[1])

    def _queue_layers(self, runs: list[tuple[int, int, int]], stack: Stack) -> Iterator[Arrival]:
        heads, stream, pitch = stack.heads, self._streams["layers"], self._pool.page_bytes // stack.heads
        layer_bytes, layers = pitch // stack.layers, -(-stack.layers // _LAYER_GROUPS)
        rows = [(host_page * heads, page * heads, count * heads) for page, host_page, count in runs]
        for first in range(0, stack.layers, layers):
            columns = range(first * layer_bytes, min(pitch, (first + layers) * layer_bytes))
            pinned.copy_columns(
                self._tensor.data_ptr(), self._pool.tensor.data_ptr(), pitch, rows, columns, stream
            )
            yield first, stream.record_event()

    def _runs(self, pairs: Pairs, most: int) -> Iterator[tuple[int, int, int]]:
        for page, host_page, count in paired_runs(pairs):
            while count:
                size = min(count, most, self._slab_pages - host_page % self._slab_pages)
                yield page, host_page, size
                page, host_page, count = page + size, host_page + size, count - size

    def _queue(self, page: int, host_page: int, count: int, *, save: bool) -> None:
        on_device = self._pool.as_bytes[page : page + count]
        on_host = self._tensor[host_page : host_page + count]
        target, source = (on_host, on_device) if save else (on_device, on_host)
        target.copy_(source, non_blocking=True)
