"""Shows host pages as a storage holds them: in the layout of a single rank, so that any worker can read them."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ..kv_transfer.transport import RankPool
from ..kvcache.reshard import PageLayout, ReshardPlan, bundle_size
from ..kvcache.spec import KVCacheSpec


class StoredPages:
    """For one DP rank. With one shard they are the host pages themselves. The calls block, and take whole bundles."""

    def __init__(self, shards: list[RankPool], unsharded: PageLayout, spec: KVCacheSpec) -> None:
        self.page_bytes, self._spec = unsharded.page_bytes, spec
        self._memory = [each.host.memory() for each in shards]
        self._plan = ReshardPlan([unsharded.slices], [each.slices for each in shards])

    def gather(self, kind: int, host_pages: list[int]) -> list[np.ndarray]:
        if self._plan.alike:
            return [self._memory[0][page] for page in host_pages]
        whole = np.zeros((len(host_pages), self.page_bytes), np.uint8)
        for memory, in_shard, in_whole in self._pieces(kind, host_pages):
            whole[in_whole] = memory[in_shard]
        return list(whole)

    @contextmanager
    def filling(self, kind: int, host_pages: list[int]) -> Iterator[list[np.ndarray]]:
        """What is written to these arrays is in the host pages afterwards."""
        if self._plan.alike:
            yield self.gather(kind, host_pages)
            return
        whole = np.empty((len(host_pages), self.page_bytes), np.uint8)
        yield list(whole)
        for memory, in_shard, in_whole in self._pieces(kind, host_pages):
            memory[in_shard] = whole[in_whole]

    def _pieces(
        self, kind: int, host_pages: list[int]
    ) -> Iterator[tuple[np.ndarray, tuple[list[int], slice], tuple[slice, slice]]]:
        bundle = bundle_size(self._spec, kind)
        for route in self._plan.routes[kind]:
            ours, theirs = host_pages[route.our_page :: bundle], slice(route.their_page, None, bundle)
            for cut in route.cuts or ():
                in_shard, in_whole = (slice(at, at + cut.length) for at in (cut.ours, cut.theirs))
                yield self._memory[route.our_shard], (ours, in_shard), (theirs, in_whole)
