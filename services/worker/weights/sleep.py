"""Gives a worker's memory back, and takes it again."""

import gc
from collections.abc import Callable, Set

import torch
from grpc import StatusCode

from kvbaton.cluster.desired_state import MEMORY_TAGS
from kvbaton.errors import RequestError
from kvbaton.rpc.lifecycle import crash

from ..distributed.collectives import Ranks
from ..kvcache.pool import PagePool
from ..kvcache.sizing import GIB, free_bytes
from ..model_loader.parameters import Parameters


class SleepMode:
    def __init__(
        self,
        store: Parameters,
        pool: PagePool,
        drop_graphs: Callable[[], None],
        get_ready: Callable[[], None],
        ranks: Ranks,
    ) -> None:
        """`get_ready` is called on a GPU, once all its memory is back. Ranks refuse together or not at all."""
        self._ranks = ranks
        self._store, self._pool, self._drop_graphs, self._get_ready = store, pool, drop_graphs, get_ready
        self._on_gpu = store.device.type == "cuda"
        self._released: frozenset[str] = frozenset()

    def set_released(self, tags: Set[str]) -> None:
        if unknown := sorted(tags - set(MEMORY_TAGS)):
            message = f"there is no tag {unknown[0]!r}; there are {', '.join(MEMORY_TAGS)}"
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
                free = self._ranks.least(free_bytes(self._store.device))
                where = self._store.device if self._ranks.sizes.ranks == 1 else "one rank's device"
                raise RequestError(
                    StatusCode.RESOURCE_EXHAUSTED,
                    f"{', '.join(sorted(wanted))} cannot be resumed: {where} has only {free / GIB:.1f} GiB free",
                )
            self._released = frozenset(tags)

    def _check_host_room(self) -> None:
        needed = -self._ranks.least(-self._store.nbytes) * self._ranks.sizes.ranks
        free = self._ranks.least(free_bytes(torch.device("cpu")))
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
        """Returns whether there was room on every rank."""

        def take_memory() -> None:
            if "kv_cache" in tags:  # first, so that nothing else shares the allocation that UCX registers
                self._pool.allocate()
            if "weights" in tags:
                self._store.fetch()

        if not self._ranks.least(_fits(take_memory)):
            return False
        if self._on_gpu and tags == self._released and not _fits(self._get_ready):
            if self._ranks.sizes.ranks > 1:  # the others are waiting for it in a collective
                crash(MemoryError(f"{self._store.device} has no room for a step"))
            return False
        if "weights" in tags:
            self._store.unpark()
        return True


def _fits(work: Callable[[], None]) -> bool:
    try:
        work()
    except RuntimeError as error:  # only torch's GPU allocator has a type of its own for this
        words = ("out of memory", "allocate memory", "ALLOC_FAILED")
        if isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words):
            return False
        raise
    return True
