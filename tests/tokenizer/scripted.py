"""The real API server on loopback, over an engine whose tokens the test writes."""

import asyncio
import dataclasses
import functools
import json
import re
from contextlib import asynccontextmanager

import aiohttp
import openai

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.client import AsyncClient
from kvbaton.config.settings import TokenizerSettings
from kvbaton.tokenizer.model_info import load_model
from kvbaton.tokenizer.server import ApiServer
from kvbaton.v1 import admin_pb2, admin_pb2_grpc
from testing.scripted_engine import ScriptedEngine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 2  # its end token
ANSWER = "Grüße, 世界 🌍! That is all."
CHAT = [{"role": "user", "content": "Hello"}]


def settings_with(**changes):
    usual = {"model": MODEL, "scheduler": "127.0.0.1:1", "http_port": 0, "grpc_port": 0}
    return TokenizerSettings(**usual | changes)


@functools.cache
def checkpoint():
    return open_checkpoint(settings_with(), weights=False)


@functools.cache
def smol():
    return load_model(settings_with(), checkpoint())


@functools.cache
def oracle():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(checkpoint().folder)


def ids(text):
    return oracle().encode(text)


def without_ids(stream):
    """Server-sent events, without their `id:` lines."""
    return re.sub(r"(?m)^id: .*\n", "", stream)


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.002)


class Admin(admin_pb2_grpc.AdminServicer):
    async def Status(self, request, context):
        return admin_pb2.StatusResponse(queued=7)

    async def FlushCache(self, request, context):
        return admin_pb2.FlushCacheResponse(pages=3)

    async def Drain(self, request, context):
        self.drained = request.worker
        return admin_pb2.DrainResponse()


@dataclasses.dataclass
class Serving:
    server: ApiServer
    engine: ScriptedEngine
    admin: Admin
    url: str
    address: str
    grpc: AsyncClient
    http: aiohttp.ClientSession

    @functools.cached_property
    def openai(self):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    async def post(self, path, body, **more):
        data = body if isinstance(body, bytes) else json.dumps(body)
        async with self.http.post(path, data=data, **more) as response:
            return response.status, await response.json()


@asynccontextmanager
async def serving(model=None, *, resume_timeout=60, **changes):
    engine, admin = ScriptedEngine([*ids(ANSWER), END]), Admin()
    server = ApiServer(settings_with(**changes), model or smol(), engine, admin)
    http_port, grpc_port = await server.start()
    url, address = f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}"
    try:
        async with (
            AsyncClient(address, resume_timeout=resume_timeout) as client,
            aiohttp.ClientSession(url, headers={"Accept": "text/event-stream"}) as http,
        ):
            api_server = Serving(server, engine, admin, url, address, client, http)
            yield api_server
            if "openai" in vars(api_server):
                await api_server.openai.close()
    finally:
        await server.stop()
