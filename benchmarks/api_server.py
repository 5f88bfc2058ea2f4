"""How many tokens one API server can stream: `python -m benchmarks.api_server [TOKENS_A_SECOND ...]`.

The server runs in a process of its own, over an engine that gives every stream one token each step.

With the argument `requests`, it measures the API server's CPU time for a short request instead. That runs in a whole
`kvbaton serve` of a tiny model, so that it includes the calls to the scheduler and the worker.
"""

import asyncio
import json
import multiprocessing
import sys
import time
from dataclasses import replace
from itertools import cycle
from multiprocessing.connection import Connection
from typing import Any

import psutil
import uvloop
from tokenizers import Tokenizer

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.client import AsyncClient
from kvbaton.config.settings import TokenizerSettings
from kvbaton.loadgen import Workload, run_load
from kvbaton.tokenizer.model_info import load_model
from kvbaton.tokenizer.server import ApiServer
from kvbaton.v1.admin_pb2_grpc import AdminServicer
from testing.scripted_engine import ScriptedEngine

from .versus import servers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # only its tokenizer is used
TEXT = "Grüße, 世界 🌍! That is all."  # some of its characters span several tokens
STREAMS, SECONDS = 256, 8
REQUESTS = 4096
SHORT = Workload(requests=REQUESTS, concurrency=64, input_tokens=32, output_tokens=4, vocab_size=1000)


async def serve(pipe: Connection, tokens_per_second: int) -> None:
    settings = TokenizerSettings(model=MODEL, scheduler="127.0.0.1:1", http_port=0, grpc_port=0)
    checkpoint, engine = open_checkpoint(settings, weights=False), ScriptedEngine()
    token_ids = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(TEXT).ids
    api_server = ApiServer(settings, load_model(settings, checkpoint), engine, AdminServicer())
    http_port, grpc_port = await api_server.start()
    pipe.send((f"http://127.0.0.1:{http_port}", f"127.0.0.1:{grpc_port}"))
    due = time.perf_counter()
    for token in cycle(token_ids):
        # As from a worker's stream: steps that are late come one in each loop iteration.
        due += STREAMS / tokens_per_second
        await asyncio.sleep(max(0, due - time.perf_counter()))
        for stream in engine.streams:
            stream.feed([token])
        engine.streams[:] = [stream for stream in engine.streams if not stream.closed]


def server(pipe: Connection, tokens_per_second: int) -> None:
    uvloop.run(serve(pipe, tokens_per_second))


async def over_grpc(url: str, address: str, length: int) -> tuple[float, float]:
    async def one(client: AsyncClient) -> list[int]:
        return [len(delta.token_ids) async for delta in client.stream([5] * 128, max_tokens=length)]

    async with AsyncClient(address) as client:
        start = time.perf_counter()
        streams = await asyncio.gather(*(one(client) for _ in range(STREAMS)))
        tokens = sum(map(sum, streams))
        return tokens / (time.perf_counter() - start), tokens / sum(map(len, streams))


async def over_http(url: str, address: str, length: int) -> tuple[float, float]:
    report = await run_load(Workload(url=url, requests=STREAMS, concurrency=STREAMS, output_tokens=length))
    assert not report.failed, report.errors
    assert report.inter_chunk_ms and report.inter_token_ms
    return report.output_tokens_per_second, report.inter_chunk_ms.mean / report.inter_token_ms.mean


def measure(offered: int) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=server, args=(theirs, offered), daemon=True)
    process.start()
    theirs.close()  # so that a server that fails to start ends the wait
    (url, address), usage = ours.recv(), psutil.Process(process.pid)
    figures: dict[str, Any] = {"offered": offered}
    for name, load in (("grpc", over_grpc), ("http", over_http)):
        usage.cpu_percent()
        rate, per_delta = uvloop.run(load(url, address, offered * SECONDS // STREAMS))
        figures[name] = {"delivered": rate, "tokens_per_delta": per_delta, "cpu_percent": usage.cpu_percent()}
    process.kill()
    return figures


def measure_requests() -> dict[str, float]:
    with servers.kvbaton("tiny", flags=["--threads", "1"]) as served:
        services = psutil.Process(served.process.pid).children()
        (usage,) = (each for each in services if "tokenizer" in each.cmdline())
        uvloop.run(run_load(replace(SHORT, url=served.url, requests=256)))  # to warm up
        before = sum(usage.cpu_times()[:2])
        report = uvloop.run(run_load(replace(SHORT, url=served.url)))
        assert not report.failed, report.errors
        seconds = (sum(usage.cpu_times()[:2]) - before) / REQUESTS
    return {"cpu_ms_per_request": 1000 * seconds, "requests_per_cpu_second": 1 / seconds}


if __name__ == "__main__":
    if sys.argv[1:] == ["requests"]:
        print(json.dumps(measure_requests()))
    else:
        for offered in map(int, sys.argv[1:] or (6_000, 30_000, 60_000)):
            print(json.dumps(measure(offered)), flush=True)
