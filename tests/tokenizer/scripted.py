"""The real API server on loopback, over an engine whose tokens the test writes."""

import asyncio
import dataclasses
import functools
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import openai

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.client import AsyncClient
from kvbaton.cluster.desired_state import DesiredState
from kvbaton.config.settings import TokenizerSettings
from kvbaton.tokenizer.admission.cost import OUTPUT_TOKEN_BYTES, POSITION_OVERHEAD_BYTES
from kvbaton.tokenizer.model_info import load_model
from kvbaton.tokenizer.protocol.logprobs import SequenceLogprobs
from kvbaton.tokenizer.server import ApiServer
from kvbaton.v1 import admin_pb2, admin_pb2_grpc
from kvbaton.v1.scheduler_pb2 import Fleet
from kvbaton.v1.worker_pb2 import PositionLogprobs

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


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.002)


class ScriptedStream:
    """A TokenStream that ends where a worker would: at a stop token, or at the request's length."""

    def __init__(self, engine_request):
        self.request = engine_request
        self.finish_reason = None
        self.cached_tokens = self.retractions = 0
        self.weight_version = "0"
        self.closed = False
        self.unread, self._count = [], 0
        self._finish = None
        self._wake = asyncio.Event()
        self.logprobs = SequenceLogprobs(
            engine_request.logprobs.first_position if engine_request.logprobs else 0
        )
        if engine_request.logprobs:
            self.logprobs.prompt = [
                self._logprobs_at(at)
                for at in range(engine_request.logprobs.first_position, len(engine_request.prompt))
            ]

    def _logprobs_at(self, position):
        """The logprob is minus the position, and the likeliest tokens are 100, 101 and so on."""
        top = range(self.request.logprobs.top)
        return PositionLogprobs(
            position=position,
            logprob=-position,
            top_ids=[100 + rank for rank in top],
            top_logprobs=[-rank / 4 for rank in top],
        ).SerializeToString()

    def feed(self, token_ids):
        for token in token_ids:
            if self._finish is None:
                self.unread.append(token)
                self.request.meter(OUTPUT_TOKEN_BYTES)
                if self.request.logprobs:
                    position = len(self.request.prompt) + self._count
                    data = self.logprobs.output[position] = self._logprobs_at(position)
                    self.request.meter(POSITION_OVERHEAD_BYTES + len(data))
                self._count += 1
                if token in self.request.sampling.stop_token_ids:
                    self._finish = "stop"
                elif self._count == self.request.max_tokens:
                    self._finish = "length"
        self._wake.set()

    def end(self, finish):
        self._finish = self._finish or finish
        self._wake.set()

    def close(self):
        self.closed = True
        self.end("abort")

    async def next(self):
        while not self.unread and self._finish is None:
            self._wake.clear()
            await self._wake.wait()
        tokens, self.unread = self.unread, []
        if not isinstance(self._finish, Exception):
            self.finish_reason = self._finish
        elif not tokens:
            raise self._finish
        return tokens


class ScriptedEngine:
    """An EngineClient that plays `script` to each request, a token per loop iteration. Then the test feeds it."""

    def __init__(self):
        self.fleet = Fleet(max_length=4096)
        self.script = [*ids(ANSWER), END]
        self.streams = []
        self.desired_state = SimpleNamespace(contents=DesiredState(), refresh=lambda: asyncio.sleep(0))
        self.sessions = None

    def submit_samples(self, samples):
        streams = [ScriptedStream(sample) for sample in samples]
        self.streams += streams
        for stream in streams:
            self._play(stream, iter(self.script))
        return streams

    def _play(self, stream, script):
        step = next(script, None)
        if isinstance(step, Exception):
            stream.end(step)
        elif step is not None and not stream.closed:
            stream.feed([step])
            asyncio.get_running_loop().call_soon(self._play, stream, script)

    async def stream(self, index=0):
        await until(lambda: len(self.streams) > index)
        return self.streams[index]

    @property
    def request(self):
        return self.streams[-1].request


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
async def serving(model=None, **changes):
    engine, admin = ScriptedEngine(), Admin()
    server = ApiServer(settings_with(**changes), model or smol(), engine, admin)
    http_port, grpc_port = await server.start()
    url, address = f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}"
    try:
        async with AsyncClient(address) as client, aiohttp.ClientSession(url) as http:
            api_server = Serving(server, engine, admin, url, address, client, http)
            yield api_server
            if "openai" in vars(api_server):
                await api_server.openai.close()
    finally:
        await server.stop()
