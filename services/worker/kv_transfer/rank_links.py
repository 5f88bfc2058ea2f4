"""All links from this worker's ranks to those of one peer."""

import asyncio
from itertools import product

from kvbaton.rpc.lifecycle import may_fail_unseen
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from ..kvcache.reshard import Copy, ReshardPlan
from .link_speed import LinkSpeed
from .transport import SLOW_PATHS, Link


class RankLinks:
    """The links to one peer, with the plans that map its pages to ours and ours to its."""

    stub: WorkerStub  # unset in a worker's links to itself

    def __init__(self, receive_plan: ReshardPlan, send_plan: ReshardPlan) -> None:
        self.links: dict[tuple[int, int], Link] = {}  # by (their rank, our rank)
        self.speed = LinkSpeed()  # links to other workers share theirs
        self.probes: list[Copy] = []  # of the probe page, between the first DP ranks
        self.receive_plan, self.send_plan = receive_plan, send_plan
        self.reads: set[asyncio.Future[None]] = set()  # that have not ended

    def pairs(self, their_ranks: int, our_ranks: int) -> list[tuple[int, int]]:
        """The links that it needs: any of our DP ranks may read from any of theirs."""
        plan = self.receive_plan
        firsts = product(range(0, their_ranks, plan.their_shards), range(0, our_ranks, plan.our_shards))
        return [(their + a, our + b) for their, our in firsts for a, b in plan.pairs()]

    @property
    def path(self) -> str:
        """Links may differ, and the slowest counts."""
        paths = {link.path for link in self.links.values()}
        return next((path for path in SLOW_PATHS if path in paths), max(paths))

    def read(self, room: int, copies: list[Copy]) -> "asyncio.Future[None]":
        """As `Link.read`: it ends only once every rank's reads have, and fails if any has."""
        self.reads.add(read := asyncio.ensure_future(self._read(room, copies)))
        read.add_done_callback(self.reads.discard)
        return may_fail_unseen(read)

    async def _read(self, room: int, copies: list[Copy]) -> None:
        reads = [self.links[copy[:2]].read(room, *copy[2:]) for copy in copies]
        if len(reads) == 1:
            return await reads[0]
        for outcome in await asyncio.gather(*reads, return_exceptions=True):
            if outcome is not None:
                raise outcome

    def close(self) -> None:
        for link in self.links.values():
            link.close()
