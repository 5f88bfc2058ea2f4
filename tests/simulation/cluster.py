"""The real services as simulated processes, with a layout and settings that the seed chooses."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from kvbaton.cluster.step_costs import StepCosts
from kvbaton.config.settings import KvStoreSettings, SchedulerSettings, TokenizerSettings, WorkerSettings
from kvbaton.kvstore import main as kvstore
from kvbaton.rpc.lifecycle import wait_for
from kvbaton.rpc.server import Mesh
from kvbaton.scheduler import main as scheduler
from kvbaton.scheduler.routing.fleet import RequestLoad
from kvbaton.tokenizer.admin.service import AdminService
from kvbaton.tokenizer.dispatch.dispatcher import Dispatcher
from kvbaton.v1.mesh_pb2 import WORKER_STATE_READY
from kvbaton.worker.engine.loaded_model import LoadedModel, ModelInfo
from kvbaton.worker.kv_transfer.transport import RankPool
from kvbaton.worker.worker import Worker
from tests.toy_model import LAYERS, ToyModel, kv_specs

from .answers import toy_weights
from .rdma import Agent, Fabric
from .world import Process

log = logging.getLogger(__name__)
IDENTITY = {"config": "toy"}
LAYOUTS = ("pd", "pdd", "ppdd", "ppdd", "pdu", "uu", "uuu")
ROLES = {"p": "prefill", "d": "decode", "u": "unified"}
ENDLESS = 10**6


class Node:
    """One replica of a service. When its process exits, another starts after `downtime`."""

    def __init__(self, cluster, name):
        self.cluster, self.name, self.port = cluster, name, 2000 + len(cluster.nodes)
        self.address = f"127.0.0.1:{self.port}"
        self.process = self.service = None
        self.downtime = 0.1
        cluster.network.names[self.address] = name
        cluster.nodes.append(self)

    def start(self):
        cluster = self.cluster
        cluster.network.vanished.discard(self.name)
        process = self.process = Process(cluster.world, self.name)
        process.node, process.job_seconds["step"], self.service = self, cluster.step_seconds, None
        process.on_exit[lambda: cluster.driver.call_later(self.downtime, self.start)] = None
        process.main = process.create_task(self.run())
        process.main.add_done_callback(lambda done: done.result() or cluster.driver.call_soon(process.kill))
        log.info("%s starts", self.name)


class StoreNode(Node):
    def run(self):
        cluster = self.cluster
        own = {"records": "records", "room_timeout": cluster.room_timeout}
        return kvstore.run(KvStoreSettings(port=self.port, **cluster.common, **own))

    def leftovers(self):
        return {"rooms": sum(room.live for room in self.service.rooms.rooms.values())}


class SchedulerNode(Node):
    def run(self):
        cluster = self.cluster
        own = {"kvstore": cluster.addresses(StoreNode), **cluster.queueing}
        return scheduler.run(SchedulerSettings(port=self.port, **cluster.common, **own))

    def leftovers(self):
        workers = self.service._fleet.workers.values()
        ready = {each.incarnation for each in workers if each.member.state == WORKER_STATE_READY}
        running = {node.service.peers.me.incarnation for node in self.cluster.of(WorkerNode) if node.service}
        return {
            "queued": len(self.service._queue),
            "placements": sum(each.own != RequestLoad() for each in workers),
            "workers that it has wrong": len(ready ^ running) + len(workers) - len(ready),
            "stores that it misses": len(self.cluster.of(StoreNode)) - len(self.service.stores.up),
        }


class ApiServerNode(Node):
    """The API server from its dispatcher down."""

    async def run(self):
        cluster = self.cluster
        own = {"model": "toy", "scheduler": cluster.addresses(SchedulerNode), **cluster.limits}
        settings = TokenizerSettings(**cluster.common, **own)
        dispatcher = Dispatcher(settings, Mesh(settings), IDENTITY)
        await wait_for(lambda: dispatcher.fleet.max_length, ENDLESS)
        self.service, self.admin = dispatcher, AdminService(settings, dispatcher, Mesh(settings))
        await asyncio.Event().wait()

    def leftovers(self):
        workers = self.service._workers
        return {
            "requests": len(self.service._request_streams),
            "tasks": sum(len(link.worker.tasks) for link in workers._links.values()),
            "routes": sum(len(stream.routes) for stream in self.service.scheduler._streams),
            "workers that it avoids": len(workers.to_avoid()),
        }


class WorkerNode(Node):
    def __init__(self, cluster, name, role, weights=0):
        super().__init__(cluster, name)
        self._weights = weights
        choose, spec = cluster.world.rng.choice, cluster.kv_spec
        tokens = cluster.longest + 2 * spec.page_size
        self.pages = int(max(spec.pages(tokens), tokens // spec.page_size) * choose([1, 1.5, 3, 10]))
        while (
            spec.longest(self.pages, cluster.longest) < cluster.longest
        ):  # a pool with windows keeps some free
            self.pages += 1
        self.host_pages = self.pages * choose([0, 1, 4])
        self.chunk_tokens = choose([16, 64, 256])
        self.disk = Path(name) if self.host_pages and cluster.has_disks else None
        disk_gib = choose([1, 8]) * self.pages * 8 * spec.page_size / 2**30
        self.settings = WorkerSettings(
            model="toy",
            id=name,
            role=role,
            kvstore=cluster.addresses(StoreNode),
            max_running=choose([3, 16, 64, 64]),
            reserve_tokens=choose([1, 8, 64]),
            overlap=choose([True, True, False]),
            dp=choose([1, 1, 1, 1, 2]),
            drain_timeout=choose([1, 120]),
            **({"disk_cache": str(self.disk), "disk_cache_gib": disk_gib} if self.disk else {}),
            **cluster.common,
            **cluster.engine,
        )

    async def run(self):
        cluster, process, settings = self.cluster, self.process, self.settings
        toys = [ToyModel(self.pages, cluster.kv_spec, self.host_pages) for _ in range(settings.dp)]
        agents = [Agent(cluster.fabric, toy) if settings.transport == "ucx" else None for toy in toys]
        sizes = (self.pages, self.host_pages, self.chunk_tokens, ENDLESS)
        fingerprint = {"weights": str(self._weights)}

        def launch(steps):
            with toy_weights(self._weights):
                return [toy.launch(step) for toy, step in zip(toys, steps, strict=True)]

        model = LoadedModel(
            ModelInfo(cluster.kv_spec, *sizes, IDENTITY, fingerprint, LAYERS, step_costs=cluster.step_costs),
            launch,
            ThreadPoolExecutor(1, "step-launcher"),
            [RankPool(toy, [], agent, toy.host) for toy, agent in zip(toys, agents, strict=True)],
            SimpleNamespace(compile_grammar=None),
        )
        worker = self.service = Worker(settings, model, self.port, 0)
        for tier in worker.tiers._storages:
            process.on_exit[partial(_unlock, tier.storage)] = None
        await worker.serve(lambda: process.add_signal_handler(None, worker.leave.set))

    def leftovers(self):
        worker = self.service
        found = {"tasks": len(worker.connections.tasks), "leases": len(worker.sender.leases)}
        for rank, each in enumerate(worker.engine.schedulers):
            held = {"quarantined": each.kv.reservations.quarantined} | each.kv.leaks()
            found |= {f"{kind} of rank {rank}": count for kind, count in held.items()}
            found[f"sequences of rank {rank}"] = not each.idle
        return found


def _unlock(disk):
    """What the kernel does for a process that dies."""
    if not disk._closed:
        disk._folder.close()


class Cluster:
    def __init__(self, network, driver):
        self.world, self.network, self.driver = network.world, network, driver
        self.fabric, self.nodes = Fabric(network), []
        choose = self.world.rng.choice
        self.longest = choose([60, 60, 150, 330])  # the index and loans begin at 256 and 64 tokens
        page_size = choose([1, 2, 4] if self.longest < 100 else [4, 16, 16])
        kind = choose(["full", "full", "full", *kv_specs(1)])
        self.kv_spec = kv_specs(page_size)[kind]
        self.step_seconds = choose([0.003, 0.01, 0.03])
        self.room_timeout, self.has_disks = choose([1, 3, 15]), choose([False, False, True])
        self.common = {"peer_timeout": choose([2, 2, 5])}
        # The toy model cannot take a rejected draft out of a recurrent state.
        drafts = [] if kind == "recurrent" else [{"speculate": "ngram"}, {"speculate": "mtp"}]
        self.engine = {
            "page_size": page_size,
            "transport": choose(["ucx", "ucx", "grpc"]),
            "checksums": choose([True, True, False]),
            **choose([*[{}] * 5, {"layerwise_tokens": 16}, *drafts]),
        }
        adaptive = choose([False, False, False, True])
        costs = StepCosts(((1, self.step_seconds), (256, 4 * self.step_seconds)), 1e-8, 1e-8)
        self.step_costs = costs if adaptive else None
        self.queueing = (
            {"handoff": "auto", "ttft_ms": 1e9, "tpot_ms": 2000 * self.step_seconds}
            if adaptive
            else {"handoff": "always", "local_prefill_tokens": choose([0, 0, 16])}
        )
        # With the default limits, enough faults may end a request. Without them, nothing may.
        self.limits = choose([{}, *[{"max_attempts": ENDLESS, "outage_timeout": ENDLESS}] * 3])
        for node, name in ((StoreNode, "kvstore"), (SchedulerNode, "scheduler"), (ApiServerNode, "api")):
            for index in range(choose([1, 2])):
                node(self, f"{name}-{index}")
        for index, letter in enumerate(choose(LAYOUTS)):
            WorkerNode(self, f"{ROLES[letter]}-{index}", ROLES[letter])
        self.all_weights = choose([*[[0]] * 5, [0, 1]])  # two, as in a rollout of another checkpoint
        for weights in self.all_weights[1:]:
            WorkerNode(self, "stranger", "unified", weights)
        log.info("%s", (kind, self.longest, self.common, self.engine, self.queueing, self.limits))
        kvstore.KvStore = partial(_noted, kvstore.KvStore)
        scheduler.SchedulerService = partial(_noted, scheduler.SchedulerService)

    def of(self, kind):
        return [node for node in self.nodes if isinstance(node, kind)]

    def addresses(self, kind):
        return ",".join(node.address for node in self.of(kind))

    def sequences(self):
        """How many the workers are running or have queued."""
        loads = [node.service.heartbeat.refresh().load for node in self.of(WorkerNode)]
        return sum(load.running + load.waiting for load in loads)

    def leftovers(self):
        """All that is amiss in a mesh that should be whole, and have no request."""
        found = {}
        for node in self.nodes:
            own = node.leftovers() if node.process.alive and node.service else {"not running": 1}
            found |= {f"{node.name}: {what}": count for what, count in own.items() if count}
        return found

    async def on_api_server(self, work):
        """Run `work(node)` in some API server. Returns False if that dies first."""
        while not (nodes := [each for each in self.of(ApiServerNode) if each.process.alive and each.service]):
            await asyncio.sleep(0.2)
        node, outcome = self.world.rng.choice(nodes), self.driver.create_future()
        process, lost = node.process, partial(outcome.set_result, False)

        def on_done(task):
            task.result()
            del process.on_exit[lost]
            outcome.set_result(True)

        process.on_exit[lost] = None
        process.create_task(work(node)).add_done_callback(on_done)
        return await outcome


def _noted(kind, *args):
    """Makes the service that a process's `run` asks for, and lets its node see it."""
    node = asyncio.get_running_loop().node
    node.service = kind(*args)
    return node.service
