"""Gives a worker's memory back, and takes it again."""

import gc
from collections.abc import Callable, Set

import torch
from grpc import StatusCode

from kvbaton.errors import RequestError

from ..cache.pool import PagePool
from ..controls import TAGS
from ..models.store import Store
from .memory import GIB, free_bytes


class Residency:
    def __init__(
        self, store: Store, pool: PagePool, drop_graphs: Callable[[], None], get_ready: Callable[[], None]
    ) -> None:
        """`get_ready` is called on a GPU, once all its memory is back."""
        self._store, self._pool, self._drop_graphs, self._get_ready = store, pool, drop_graphs, get_ready
        self._on_gpu = store.device.type == "cuda"
        self._released: frozenset[str] = frozenset()

    def set_released(self, tags: Set[str]) -> None:
        if unknown := sorted(tags - set(TAGS)):
            message = f"there is no tag {unknown[0]!r}; there are {', '.join(TAGS)}"
            raise RequestError(StatusCode.INVALID_ARGUMENT, message, field="tags")
        with self._store.lock:
            if "weights" in tags - self._released:
                self._check_host_room()
            if tags - self._released:
                self._release(self._released | tags)
            if not (wanted := self._released - tags):
                return
            if not self._resume(wanted):
                self._release(self._released)
                raise RequestError(
                    StatusCode.RESOURCE_EXHAUSTED,
                    f"{', '.join(sorted(wanted))} cannot be resumed: {self._store.device} has only "
                    f"{free_bytes(self._store.device) / GIB:.1f} GiB free",
                )
            self._released = frozenset(tags)

    def _check_host_room(self) -> None:
        needed, free = self._store.nbytes, free_bytes(torch.device("cpu"))
        if self._on_gpu and needed > free:
            raise RequestError(
                StatusCode.RESOURCE_EXHAUSTED,
                f"released weights are kept in {needed / GIB:.1f} GiB of host memory, and {free / GIB:.1f} is free",
            )

    def _release(self, tags: frozenset[str]) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._store.device)
        self._drop_graphs()  # they point into the weights and the pool
        if "kv_cache" in tags:
            self._pool.release()
        if "weights" in tags:
            self._store.park()
        self._released = tags
        if self._on_gpu:
            gc.collect()  # a failed resume leaves tensors in the frames of its traceback
            torch.cuda.empty_cache()

    def _resume(self, tags: frozenset[str]) -> bool:
        """Returns whether there was room."""
        try:
            if "kv_cache" in tags:  # first, so that nothing else shares the allocation that UCX registers
                self._pool.allocate()
            if "weights" in tags:
                self._store.fetch()
            if self._on_gpu and tags == self._released:
                self._get_ready()
        except RuntimeError as error:  # only torch's GPU allocator has a type of its own for this
            words = ("out of memory", "allocate memory", "ALLOC_FAILED")
            if isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words):
                return False
            raise
        if "weights" in tags:
            self._store.unpark()
        return True
