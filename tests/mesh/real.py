"""The rig with real tensors in its workers, and the real front door before it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from types import SimpleNamespace

import openai

from kvbaton.checkpoint import open_checkpoint
from kvbaton.client import AsyncClient
from kvbaton.settings import ModelSettings, WorkerSettings
from kvbaton.tokenizer.model import load_model as load_front
from kvbaton.tokenizer.server import FrontDoor
from kvbaton.worker.main import load_model
from kvbaton.worker.worker import Worker
from tests.mesh.rig import TOKEN, Rig

ENGINE = {"device": "cpu", "transport": "grpc", "kv_tokens": 4096, "chunk_tokens": 64, "max_running": 128}


class Pace:
    """Steps take `delay` seconds more, and wait for `gate`."""

    def __init__(self, launch):
        self.delay, self.computed_tokens = 0.0, 0
        self.gate = self.landing_gate = threading.Event()
        self.gate.set()
        self._launch = launch
        self.planner, self.most_in_flight, self.steps = None, 0, []

    def launch(self, steps):
        threading.Event().wait(self.delay)
        self.gate.wait(60)
        self.computed_tokens += sum(len(step.tokens) for step in steps)
        self.most_in_flight = max(self.most_in_flight, len(self.planner.in_flight))
        self.steps += steps
        return self._launch(steps)


class RealRig(Rig):
    def __init__(self):
        super().__init__()
        self._doors, self._loading = [], asyncio.Lock()

    async def serve(self, model, *workers, door=None, store=None, **options):
        """`client` and `http` call the first front door."""
        self._options = ENGINE | {"model": str(model)} | options
        shared = {
            each.name: self._options[each.name]
            for each in fields(ModelSettings)
            if each.name in self._options
        }
        self._checkpoint = open_checkpoint(ModelSettings(**shared), weights=True)
        self.identity = self._checkpoint.identity()
        self._door = shared | {"http_port": 0, "grpc_port": 0, "served_model_name": "tiny"} | (door or {})
        await self.start(*workers, door=self._door, store=store)
        first = await self._open(self.dispatcher)
        self.client, self.http, self.url, self.address = first.client, first.http, first.url, first.address
        return self

    async def add_door(self):
        return await self._open(await self.add_tokenizer(**self._door))

    async def _open(self, dispatcher):
        settings = dispatcher.settings
        server = FrontDoor(settings, load_front(settings, self._checkpoint), dispatcher, dispatcher.admin)
        dispatcher.fleet_changed = server.fleet_changed
        http_port, grpc_port = await server.start()
        door = SimpleNamespace(
            server=server, url=f"http://127.0.0.1:{http_port}", address=f"127.0.0.1:{grpc_port}"
        )
        door.client = AsyncClient(door.address)
        door.http = openai.AsyncOpenAI(base_url=f"{door.url}/v1", api_key="unused", max_retries=0)
        self._doors.append(door)
        return door

    async def build(self, name, **options):
        role = {"p": "prefill", "d": "decode", "u": "unified"}[name[0]]
        settings = WorkerSettings(
            kvstore=self.stores, role=role, id=name, mesh_token=TOKEN, threads=1, **self._options | options
        )
        thread = ThreadPoolExecutor(1)
        async with self._loading:  # `transformers` cannot load on two threads at once
            model = await asyncio.wrap_future(thread.submit(load_model, settings, self._checkpoint, thread))
        pace = Pace(model.launch)
        worker = Worker(settings, replace(model, launch=pace.launch), self._port(), 0)
        pace.planner = worker.shop.engine.planners[0]
        return SimpleNamespace(
            worker=worker,
            model=pace,
            controls=model.controls,
            planner=pace.planner,
            report=worker.report.refresh,
        )

    async def states(self):
        return {worker.id: worker.state for worker in (await self.client.status()).workers}

    async def close(self):
        for door in self._doors:
            await door.client.close()
            await door.http.close()
            await door.server.stop()
        await super().close()
