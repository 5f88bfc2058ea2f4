"""The rig with real tensors in its workers, and the real API server in front."""

import asyncio
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace
from types import SimpleNamespace

import openai

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.client import AsyncClient
from kvbaton.config.settings import ModelSettings, WorkerSettings
from kvbaton.tokenizer.model_info import load_model as load_model_info
from kvbaton.tokenizer.server import ApiServer
from kvbaton.worker.main import load_model
from kvbaton.worker.worker import Worker
from tests.mesh.rig import TOKEN, Rig, RigWorker

ENGINE = {"device": "cpu", "transport": "grpc", "kv_tokens": 4096, "chunk_tokens": 64, "max_running": 128}
_NO_ROOTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # or each client would read the system's certificates


class Pace:
    """Steps take `delay` seconds more, and wait for `gate`."""

    def __init__(self, launch):
        self.delay, self.computed_tokens = 0.0, 0
        self.gate = self.landing_gate = threading.Event()
        self.gate.set()
        self._launch = launch
        self.scheduler, self.most_in_flight, self.steps = None, 0, []

    def launch(self, steps):
        threading.Event().wait(self.delay)
        self.gate.wait(60)
        self.computed_tokens += sum(len(step.tokens) for step in steps)
        self.most_in_flight = max(self.most_in_flight, len(self.scheduler.in_flight))
        self.steps += steps
        return self._launch(steps)


class RealRig(Rig):
    def __init__(self):
        super().__init__()
        self._api_servers, self._loading = [], asyncio.Lock()

    async def serve(self, model, *workers, api_server=None, store=None, **options):
        """`client` and `http` call the first API server."""
        self._options = ENGINE | {"model": str(model)} | options
        shared = {
            each.name: self._options[each.name]
            for each in fields(ModelSettings)
            if each.name in self._options
        }
        self._checkpoint = open_checkpoint(ModelSettings(**shared), weights=True)
        self.identity = self._checkpoint.identity()
        self._api_server = (
            shared | {"http_port": 0, "grpc_port": 0, "served_model_name": "tiny"} | (api_server or {})
        )
        await self.start(*workers, api_server=self._api_server, store=store)
        first = await self._open(self.dispatcher)
        self.client, self.http, self.url, self.address = first.client, first.http, first.url, first.address
        self.api_server = first
        return self

    async def add_api_server(self):
        return await self._open(await self.add_tokenizer(**self._api_server))

    async def kill_api_server(self, api_server):
        """Its connections break, and it cleans nothing up."""
        dispatcher = api_server.dispatcher
        dispatcher._stores = []
        self.dispatchers.remove(dispatcher)
        for connection in api_server.server._http.server.connections:
            connection.transport.abort()
        await api_server.server._grpc.stop(0)
        await dispatcher.close()

    async def _open(self, dispatcher):
        settings = dispatcher.settings
        server = ApiServer(
            settings, load_model_info(settings, self._checkpoint), dispatcher, dispatcher.admin
        )
        dispatcher.fleet_changed = server.fleet_changed
        http_port, grpc_port = await server.start()
        api_server = SimpleNamespace(
            server=server,
            dispatcher=dispatcher,
            url=f"http://127.0.0.1:{http_port}",
            address=f"127.0.0.1:{grpc_port}",
        )
        api_server.client = AsyncClient(api_server.address)
        api_server.http = openai.AsyncOpenAI(
            base_url=f"{api_server.url}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultAsyncHttpxClient(verify=_NO_ROOTS),
        )
        self._api_servers.append(api_server)
        return api_server

    async def build(self, name, **options):
        role = {"p": "prefill", "d": "decode", "u": "unified"}[name[0]]
        settings = WorkerSettings(
            kvstore=self.stores, role=role, id=name, mesh_token=TOKEN, threads=1, **self._options | options
        )
        thread = ThreadPoolExecutor(1)
        async with self._loading:  # `transformers` cannot load on two threads at once
            model = await asyncio.wrap_future(thread.submit(load_model, settings, self._checkpoint, thread))
        pace = Pace(model.launch)
        port = self._port()
        worker = Worker(settings, replace(model, launch=pace.launch), port, 0)
        parts = RigWorker(worker, pace, model.controls, port)
        pace.scheduler = parts.scheduler
        return parts

    async def states(self):
        return {worker.id: worker.state for worker in (await self.client.status()).workers}

    async def close(self):
        for api_server in self._api_servers:
            await api_server.client.close()
            await api_server.http.close()
            await api_server.server.stop()
        await super().close()
