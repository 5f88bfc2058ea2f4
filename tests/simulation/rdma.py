"""One-sided reads, as UCX makes them: the owner of the pages is not asked, and a read cannot be cancelled."""

import asyncio
from collections import Counter

from kvbaton.v1.worker_pb2 import UcxPool
from kvbaton.worker.kv_transfer.transport import TransportError


class Fabric:
    def __init__(self, network):
        self.network = network
        self.agents = []
        self.seconds = network.world.rng.choice(
            [0.001, 0.001, 0.1]
        )  # the longest that the bytes usually take
        # By the reader's name: the seconds by which a read may be late, and the share of reads that are damaged.
        self.stalls, self.damage = Counter(), Counter()


class Agent:
    def __init__(self, fabric, pool):
        self.fabric, self.pool, self.process = fabric, pool, asyncio.get_running_loop()
        self.offer = UcxPool(base=len(fabric.agents))
        fabric.agents.append(self)

    async def connect(self, peer):
        return Link(self, self.fabric.agents[peer.base])


class Link:
    path = "rc_mlx5"

    def __init__(self, reader, owner):
        self._reader, self._owner = reader, owner

    async def read(self, room, theirs, ours, cuts=None):
        """The bytes are taken at one moment, and land at a later one."""
        reader, owner = self._reader, self._owner
        await self._travel(reader, owner)
        if not owner.process.alive:
            raise TransportError("the peer is gone")
        data = owner.pool.read(theirs)
        await self._travel(owner, reader)
        damage, rng = reader.fabric.damage[reader.process.name], reader.process.world.rng
        if damage and data and rng.random() < damage:
            data = bytes([data[0] ^ 1]) + data[1:]
        reader.pool.write(ours, data)

    def close(self):
        """Reads that are under way go on."""

    async def _travel(self, source, target):
        fabric, process = self._reader.fabric, self._reader.process
        arrival = fabric.network.arrival(source.process.name, target.process.name)
        seconds = process.world.delay(fabric.seconds + fabric.stalls[process.name])
        await asyncio.sleep(arrival - process.time() + seconds)
