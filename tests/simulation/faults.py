"""What goes wrong, and what operators do meanwhile. Every fault ends by itself."""

import asyncio
import logging
from collections import Counter
from contextlib import contextmanager

from kvbaton.errors import RequestError
from kvbaton.v1 import admin_pb2

from .cluster import ROLES, WorkerNode

log = logging.getLogger(__name__)


class Faults:
    """A run has only some kinds, so that the rare ones meet each other too."""

    def __init__(self, cluster):
        self.counts, self.active, self.last_ended = Counter(), 0, 0.0
        self._cluster, self._network, self._rng = cluster, cluster.network, cluster.world.rng
        anywhere = [self.kill, self.vanish, self.terminate, self.freeze]
        anywhere += [self.partition, self.isolate, self.reset, self.lose_packets]
        on_workers = [self.slow_threads, self.change_role, self.flush, self.pause, self.terminate, self.kill]
        if cluster.engine["transport"] == "ucx":
            on_workers += [self.stall_reads, *[self.damage_reads] * cluster.engine["checksums"]]
        if cluster.has_disks:
            on_workers.append(self.damage_disk)
        kinds = [(each, cluster.nodes) for each in anywhere]
        kinds += [(each, cluster.of(WorkerNode)) for each in on_workers]
        self._kinds = self._rng.sample(kinds, self._rng.randint(2, len(kinds)))
        self._most = self._rng.choice([1, 2, 4])

    def start_one(self):
        if self.active < self._most:
            self.active += 1
            asyncio.create_task(self._inflict()).add_done_callback(lambda done: done.result())

    async def _inflict(self):
        rng, cluster = self._rng, self._cluster
        await asyncio.sleep(rng.random() * 10 * cluster.step_seconds)
        fault, nodes = rng.choice(self._kinds)
        # From a hiccup to twice the time after which a silent peer counts as dead.
        node, seconds = rng.choice(nodes), 2 * cluster.common["peer_timeout"] * rng.random() ** 3
        log.info("%s: %s, for %.3f s", fault.__name__, node.name, seconds)
        self.counts[fault.__name__] += 1
        await fault(node, seconds)
        self.active, self.last_ended = self.active - 1, cluster.world.now

    # Processes

    async def kill(self, node, seconds):
        node.downtime = seconds
        node.process.kill()
        await asyncio.sleep(seconds)

    async def vanish(self, node, seconds):
        """Its machine is lost, so nobody is told."""
        if node.process.alive:
            self._network.vanished.add(node.name)
        await self.kill(node, seconds)

    async def terminate(self, node, seconds):
        process, node.downtime = node.process, seconds
        process.terminate()
        while process.alive:
            await asyncio.sleep(0.1)
        await asyncio.sleep(seconds)

    async def freeze(self, node, seconds):
        (process := node.process).freeze()
        await asyncio.sleep(seconds)
        process.thaw()

    async def slow_threads(self, node, seconds):
        """Its steps, its disk or its copies."""
        kind = self._rng.choice(list(node.process.job_seconds))
        with _raised(node.process.job_seconds, kind, seconds):
            await asyncio.sleep(seconds)
        await asyncio.sleep(seconds)

    # The network

    async def partition(self, node, seconds):
        """Between it and some of the others, in one direction or both."""
        others = self._cluster.nodes
        await self._cut(node, self._rng.sample(others, self._rng.randint(1, len(others) - 1)), seconds)

    async def isolate(self, node, seconds):
        await self._cut(node, self._cluster.nodes, seconds)

    async def _cut(self, node, others, seconds):
        directions = self._rng.choice([(1,), (-1,), (1, -1), (1, -1)])
        for other in others:
            for direction in directions if other is not node else ():
                self._network.cut(*(node.name, other.name)[::direction], self._cluster.world.now + seconds)
        await asyncio.sleep(seconds)

    async def reset(self, node, seconds):
        """Some of its connections break, and what was on its way is lost."""
        for end in [each for each in self._network.ends if each.process is node.process]:
            if self._rng.random() < 0.4:
                end.reset()
        await asyncio.sleep(min(seconds, 1))

    async def lose_packets(self, node, seconds):
        with _raised(self._network.lossy, node.name, self._rng.choice([0.02, 0.3])):
            await asyncio.sleep(seconds)

    # Pages

    async def stall_reads(self, node, seconds):
        with _raised(self._cluster.fabric.stalls, node.name, seconds):
            await asyncio.sleep(seconds / 2)
        await asyncio.sleep(seconds / 2)

    async def damage_reads(self, node, seconds):
        with _raised(self._cluster.fabric.damage, node.name, 0.3):
            await asyncio.sleep(min(seconds, 1))

    async def damage_disk(self, node, seconds):
        for path in sorted(node.disk.glob("*/*")) if node.disk else ():
            with path.open("r+b") as file:
                for _ in range(20 if (size := path.stat().st_size) else 0):
                    file.seek(self._rng.randrange(size))
                    file.write(self._rng.randbytes(1))

    # Operators

    async def change_role(self, node, seconds):
        role = self._rng.choice([*ROLES.values(), "auto"])
        await self._call("SetWorkerRole", admin_pb2.SetWorkerRoleRequest(worker=node.name, role=role))

    async def flush(self, node, seconds):
        await self._call("FlushCache", None)

    async def pause(self, node, seconds):
        await self._call("PauseGeneration", None)
        await asyncio.sleep(min(seconds, 0.5))
        while not await self._call("ContinueGeneration", None):
            await asyncio.sleep(0.5)

    async def _call(self, method, request):
        """Whether it has succeeded."""
        errors = []

        async def call(node):
            try:
                await getattr(type(node.admin), method).__wrapped__(node.admin, request, None)
            except RequestError as error:
                errors.append(error)

        return await self._cluster.on_api_server(call) and not errors


@contextmanager
def _raised(amounts, key, amount):
    amounts[key] += amount
    yield
    amounts[key] = round(amounts[key] - amount, 9)
