"""A whole mesh in one event loop: the real services over real gRPC, around the toy model.

It starts in milliseconds, and a test can reach in to delay, damage or stop any part.
"""

import asyncio
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from kvbaton.config.settings import KvStoreSettings, SchedulerSettings, TokenizerSettings, WorkerSettings
from kvbaton.kvstore import main as kvstore
from kvbaton.observability import telemetry
from kvbaton.rpc.lifecycle import wait_for
from kvbaton.rpc.server import Mesh, bind
from kvbaton.sampling_params import SamplingParams
from kvbaton.scheduler import main as scheduler_main
from kvbaton.tokenizer.admin.service import AdminService
from kvbaton.tokenizer.dispatch.dispatcher import Dispatcher
from kvbaton.tokenizer.protocol.engine_request import EngineRequest
from kvbaton.v1.mesh_pb2 import WORKER_STATE_READY
from kvbaton.worker.engine.loaded_model import LoadedModel, ModelInfo
from kvbaton.worker.kv_transfer.transport import RankPool
from kvbaton.worker.protocol.sequence import Request, Sequence
from kvbaton.worker.worker import Worker
from tests.toy_model import LAYERS, ToyModel, kv_specs, reference

IDENTITY = {"config": "toy"}
TOKEN = "mesh secret"


async def eventually(condition, timeout=15):
    assert await wait_for(condition, timeout)


class SlowModel(ToyModel):
    """Steps take `delay` seconds and wait for `gate`. Pages from peers wait for `landing_gate`."""

    def __init__(self, pages, kv_spec, delay, host_pages):
        super().__init__(pages, kv_spec, host_pages)
        self.delay = delay
        self.gate, self.landing_gate = threading.Event(), threading.Event()
        self.gate.set()
        self.landing_gate.set()
        self.landing = 0  # writes that wait at the gate
        self.damage = 0  # so many writes from now on are damaged

    def launch(self, step):
        self.latest = step
        threading.Event().wait(self.delay)
        self.gate.wait(30)
        return super().launch(step)

    def write(self, pages, data, spans=None):
        if min(pages) > 2:  # not the probe
            self.landing += 1
            self.landing_gate.wait(30)
            self.landing -= 1
            if self.damage:
                self.damage -= 1
                data = bytes([data[0] ^ 1]) + data[1:]
        super().write(pages, data)


class RigWorker:
    """A worker of the rig. Tests look inside it through this class, and not by the worker's own layout."""

    def __init__(self, worker, model, controls, port):
        self.worker, self.model, self.controls, self.port = worker, model, controls, port
        self.schedulers = worker.engine.schedulers
        self.scheduler = self.schedulers[0]
        self.caches = [scheduler.kv.cache for scheduler in self.schedulers]
        self.leases = worker.sender.leases
        self.connections = worker.connections
        self.reconciler = worker.reconciler
        self.hosts = [each.connector.host for each in worker.tiers._hosts]
        self.report = worker.heartbeat.refresh

    @property
    def clean(self):
        """Whether it has no request, and holds nothing for one."""
        return not self.leases and all(
            each.idle and not each.kv.reservations.quarantined and not each.kv.leaks()
            for each in self.schedulers
        )

    @property
    def hits(self):
        """Tokens that were found, by tier."""
        return {each.name: each.hit_tokens for each in self.report().load.tiers if each.hit_tokens}

    def wake(self):
        self.worker.engine.wake()

    @contextmanager
    def pages_taken(self, count=None):
        """Keep `count` pages, or all that are available, from every request."""
        cache = self.caches[0]
        pages = cache.allocate(cache.available if count is None else count)
        with patch.object(self.scheduler.kv, "leaks", dict):
            yield
        cache.allocator.give_back(pages)
        self.wake()

    def quarantine(self, count):
        """Put pages in quarantine, as an abandoned read does. Returns a function that ends the read."""
        self.scheduler.kv.quarantine(Sequence(Request("", 0, 0), []), pages := self.caches[0].allocate(count))
        return lambda: self.scheduler.lift_quarantine(pages)


class Rig:
    def __init__(self):
        self._ports = ExitStack()
        # A metrics server ends only with its process, and hundreds of them would be left polling.
        unserved = SimpleNamespace(server_port=0), None
        self._ports.enter_context(patch.object(telemetry, "start_http_server", return_value=unserved))
        self._tasks = {}
        self._starts = {}
        self.workers = {}
        self.dispatchers = []
        self.count = 0
        self.identity = IDENTITY

    def _port(self):
        return self._ports.enter_context(bind("127.0.0.1", 0)).getsockname()[1]

    async def start(self, *workers, replicas=1, store=None, queue=None, api_server=None, **options):
        """Workers are named for their role: p1, d1, u1."""
        stores, schedulers = [self._port() for _ in range(replicas)], [self._port() for _ in range(replicas)]
        self.stores = ",".join(f"127.0.0.1:{port}" for port in stores)
        self.schedulers = ",".join(f"127.0.0.1:{port}" for port in schedulers)
        # A store that is cancelled as it starts may still be creating its files when the folder goes.
        folder = self._ports.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        store = {"records": f"{folder}/records"} | (store or {})
        for index in range(replicas):
            kept = KvStoreSettings(port=stores[index], mesh_token=TOKEN, **store)
            self._starts[f"kvstore{index}"] = lambda kept=kept: kvstore.run(kept)
            asked = SchedulerSettings(
                port=schedulers[index],
                kvstore=self.stores,
                mesh_token=TOKEN,
                **{"handoff": "always"} | (queue or {}),
            )
            self._starts[f"scheduler{index}"] = lambda asked=asked: scheduler_main.run(asked)
        for name, run in self._starts.items():
            self._tasks[name] = asyncio.create_task(run())
        await asyncio.gather(*(self.add(name, **options) for name in workers))
        self.dispatcher = await self.add_tokenizer(min_workers=len(workers), **api_server or {})
        await eventually(self._connected)
        return self

    def _connected(self):
        """Whether everyone is connected to just the replicas that run. A service is ready once it has one."""
        stores = {
            each for index, each in enumerate(self.stores.split(",")) if f"kvstore{index}" in self._tasks
        }
        schedulers = sum(name.startswith("scheduler") for name in self._tasks)
        return all(parts.worker.heartbeat.stores == stores for parts in self.workers.values()) and all(
            [set(stream.fleet.stores) for stream in dispatcher.scheduler._streams] == [stores] * schedulers
            for dispatcher in self.dispatchers
        )

    async def add_tokenizer(self, **options):
        settings = TokenizerSettings(
            scheduler=self.schedulers, mesh_token=TOKEN, **{"model": "toy"} | options
        )
        self.dispatchers.append(dispatcher := Dispatcher(settings, Mesh(settings), self.identity))
        dispatcher.settings = settings
        dispatcher.admin = AdminService(settings, dispatcher, Mesh(settings))
        await eventually(lambda: dispatcher.fleet.max_length)
        return dispatcher

    async def build(
        self,
        name,
        *,
        pages=400,
        page_size=4,
        chunk=16,
        delay=0.0,
        context=100_000,
        host_pages=0,
        port=None,
        stores="full",
        costs=None,
        **options,
    ):
        role = {"p": "prefill", "d": "decode", "u": "unified"}[name[0]]
        options = {"transport": "grpc", "mesh_token": TOKEN} | options
        settings = WorkerSettings(
            model="toy", kvstore=self.stores, role=role, id=name, page_size=page_size, **options
        )
        toy, thread = SlowModel(pages, kv_specs(page_size)[stores], delay, host_pages), ThreadPoolExecutor(1)
        fingerprint, controls = {"page_size": str(page_size)}, SimpleNamespace(compile_grammar=None)
        model_info = ModelInfo(
            toy.kv_spec, pages, host_pages, chunk, context, IDENTITY, fingerprint, LAYERS, step_costs=costs
        )
        model = LoadedModel(
            model_info,
            lambda steps: [toy.launch(*steps)],
            thread,
            [RankPool(toy, [], None, toy.host)],
            controls,
        )
        port = port or self._port()
        worker = Worker(settings, model, port, 0)
        return RigWorker(worker, toy, controls, port)

    async def add(self, name, **options):
        parts = self.workers[name] = await self.build(name, **options)
        self.launch(name)
        await eventually(lambda: parts.report().state == WORKER_STATE_READY)
        parts.model.computed_tokens = 0
        return parts

    def launch(self, name):
        self._tasks[name] = asyncio.create_task(self.workers[name].worker.serve())

    async def status(self):
        return await self.dispatcher.admin.Status(None, None)

    async def restart(self, name):
        """Start a KV store or scheduler that was killed, and wait until the others use it."""
        # A connection to the dead one must not pass for a new one.
        await eventually(self._connected)
        self._tasks[name] = asyncio.create_task(self._starts[name]())
        await eventually(self._connected)

    async def kill(self, name):
        task = self._tasks.pop(name)
        task.cancel()
        await asyncio.wait([task])
        if parts := self.workers.pop(name, None):
            parts.model.gate.set()
            parts.model.landing_gate.set()

    async def drain(self, name):
        self.workers[name].worker.leave.set()
        await asyncio.wait_for(self._tasks.pop(name), 30)
        return self.workers.pop(name)

    def submit(self, prompt=None, max_tokens=20, *, stop=(), dispatcher=None, **fields):
        """The stream gets an attribute `expected`: the tokens of an undisturbed run."""
        self.count += 1
        if not isinstance(prompt, list):
            prompt = [self.count % 1000, self.count // 1000, *range(prompt or 10)][: prompt or 10]
        sampling = SamplingParams(stop_token_ids=frozenset(stop))
        stream = (dispatcher or self.dispatcher).submit(
            EngineRequest(f"r{self.count}", prompt, max_tokens, sampling, self.count, **fields)
        )
        stream.expected, stream.got = reference(prompt, max_tokens, self.count, stop), []
        return stream

    async def read(self, stream, count=None):
        """Read to the end, or until there are `count` tokens, and check them."""
        async with asyncio.timeout(40):
            while stream.finish_reason is None and (count is None or len(stream.got) < count):
                stream.got += await stream.next()
        assert stream.got == (stream.expected if count is None else stream.expected[: len(stream.got)])
        return stream

    async def read_all(self, streams, count=None):
        return await asyncio.gather(*(self.read(stream, count) for stream in streams))

    async def assert_clean(self):
        for parts in self.workers.values():
            await eventually(lambda parts=parts: parts.clean)
        await eventually(lambda: not any(dispatcher._request_streams for dispatcher in self.dispatchers))
        await self.read(self.submit())

    async def close(self):
        for dispatcher in self.dispatchers:
            await dispatcher.close()
        for name in reversed(list(self._tasks)):
            await self.kill(name)
        self._ports.close()
