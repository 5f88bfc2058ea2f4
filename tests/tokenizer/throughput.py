"""How many tokens one API server can stream: `python -m tests.tokenizer.throughput [TOKENS_A_SECOND ...]`.

The server runs in a process of its own, over an engine that gives every stream one token each step.
"""

import asyncio
import json
import multiprocessing
import sys
import time

import psutil
import uvloop

from kvbaton.client import AsyncClient
from kvbaton.loadgen import Workload, run_load
from tests.tokenizer.scripted import ANSWER, ids, serving

STREAMS, SECONDS = 256, 8


async def serve(pipe, tokens_per_second):
    words, step = ids(ANSWER), 0
    async with serving() as api_server:
        api_server.engine.script = []
        pipe.send((api_server.url, api_server.address))
        due = time.perf_counter()
        while True:
            # As from a worker's stream: steps that are late come one in each loop iteration.
            due += STREAMS / tokens_per_second
            await asyncio.sleep(max(0, due - time.perf_counter()))
            step += 1
            for stream in api_server.engine.streams:
                stream.feed([words[step % len(words)]])
            api_server.engine.streams = [stream for stream in api_server.engine.streams if not stream.closed]


def server(*arguments):
    uvloop.run(serve(*arguments))


async def over_grpc(url, address, length):
    async def one(client):
        return [len(delta.token_ids) async for delta in client.stream([5] * 128, max_tokens=length)]

    async with AsyncClient(address) as client:
        start = time.perf_counter()
        streams = await asyncio.gather(*(one(client) for _ in range(STREAMS)))
        tokens = sum(map(sum, streams))
        return tokens / (time.perf_counter() - start), tokens / sum(map(len, streams))


async def over_http(url, address, length):
    report = await run_load(Workload(url=url, requests=STREAMS, concurrency=STREAMS, output_tokens=length))
    assert not report.failed, report.errors
    return report.output_tokens_per_second, report.inter_chunk_ms.mean / report.inter_token_ms.mean


def measure(offered):
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=server, args=(theirs, offered), daemon=True)
    process.start()
    theirs.close()  # so that a server that fails to start ends the wait
    where, usage, figures = ours.recv(), psutil.Process(process.pid), {"offered": offered}
    for name, load in (("grpc", over_grpc), ("http", over_http)):
        usage.cpu_percent()
        rate, per_delta = uvloop.run(load(*where, offered * SECONDS // STREAMS))
        figures[name] = {"delivered": rate, "tokens_per_delta": per_delta, "cpu_percent": usage.cpu_percent()}
    process.kill()
    return figures


if __name__ == "__main__":
    for offered in map(int, sys.argv[1:] or (6_000, 30_000, 60_000)):
        print(json.dumps(measure(offered)), flush=True)
