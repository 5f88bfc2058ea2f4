"""Sleep and wake: frees a worker's weights or KV cache, and allocates them again."""

import gc
from collections.abc import Callable, Set

import torch

from kvbaton.cluster.desired_state import MEMORY_TAGS
from kvbaton.rpc.lifecycle import crash

from ..distributed.collectives import Ranks
from ..kvcache.pool import PagePool
from ..kvcache.sizing import GIB, free_bytes
from ..model_loader.parameters import Parameters
from ..protocol.refusals import invalid, out_of_memory


class SleepMode:
    """Tracks which memory is released, and undoes a wake-up that does not fit."""

    def __init__(
        self,
        params: Parameters,
        pool: PagePool,
        drop_graphs: Callable[[], None],
        get_ready: Callable[[], None],
        ranks: Ranks,
    ) -> None:
        """`get_ready` is called on a GPU, once all its memory is back. Ranks refuse together or not at all."""
        self._ranks = ranks
        self._params, self._pool, self._drop_graphs, self._get_ready = params, pool, drop_graphs, get_ready
        self._on_gpu = params.device.type == "cuda"
        self._released: frozenset[str] = frozenset()

    def set_released(self, tags: Set[str]) -> None:
        if unknown := sorted(tags - set(MEMORY_TAGS)):
            message = f"there is no tag {unknown[0]!r}; there are {', '.join(MEMORY_TAGS)}"
            raise invalid(message, "tags")
        with self._params.lock:
            if "weights" in tags - self._released:
                self._check_host_memory()
            if tags - self._released:
                self._release(self._released | tags)
            if not (wanted := self._released - tags):
                return
            if not self._resume(wanted):
                self._release(self._released)
                free = self._ranks.all_reduce_min(free_bytes(self._params.device))
                where = self._params.device if self._ranks.sizes.ranks == 1 else "one rank's device"
                raise out_of_memory(
                    f"{', '.join(sorted(wanted))} cannot be resumed: {where} has only {free / GIB:.1f} GiB free",
                )
            self._released = frozenset(tags)

    def _check_host_memory(self) -> None:
        needed = -self._ranks.all_reduce_min(-self._params.nbytes) * self._ranks.sizes.ranks
        free = self._ranks.all_reduce_min(free_bytes(torch.device("cpu")))
        if self._on_gpu and needed > free:
            raise out_of_memory(
                f"released weights are kept in {needed / GIB:.1f} GiB of host memory, and {free / GIB:.1f} is free",
            )

    def _release(self, tags: frozenset[str]) -> None:
        if self._on_gpu:
            torch.cuda.synchronize(self._params.device)
        self._drop_graphs()  # they point into the weights and the pool
        if "kv_cache" in tags:
            self._pool.release()
        if "weights" in tags:
            self._params.offload()
        self._released = tags
        if self._on_gpu:
            gc.collect()  # a failed resume leaves tensors in the frames of its traceback
            torch.cuda.empty_cache()

    def _resume(self, tags: frozenset[str]) -> bool:
        """Returns whether every rank had enough memory."""

        def take_memory() -> None:
            if "kv_cache" in tags:  # first, so that nothing else shares the allocation that UCX registers
                self._pool.allocate()
            if "weights" in tags:
                self._params.reload()

        if not self._ranks.all_reduce_min(_fits(take_memory)):
            return False
        if self._on_gpu and tags == self._released and not _fits(self._get_ready):
            if self._ranks.sizes.ranks > 1:  # the others are waiting for it in a collective
                crash(MemoryError(f"{self._params.device} has no memory left for a step"))
            return False
        if "weights" in tags:
            self._params.drop_host_copies()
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
