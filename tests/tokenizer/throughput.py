"""How many tokens one front door can stream: `python -m tests.tokenizer.throughput`.

The server runs in a process of its own, over a backend that gives every stream one token each step.
"""

import asyncio
import multiprocessing
import time

import psutil
import uvloop

from kvbaton.client import AsyncClient
from kvbaton.loadgen import Workload, run_load
from tests.tokenizer.scripted import ANSWER, ids, serving

STREAMS, SECONDS = 256, 8


async def serve(pipe, tokens_per_second):
    words, step = ids(ANSWER), 0
    async with serving() as door:
        door.backend.script = []
        pipe.send((door.url, door.address))
        due = time.perf_counter()
        while True:
            # As from a worker's stream: steps that are late come one at each turn of the loop.
            due += STREAMS / tokens_per_second
            await asyncio.sleep(max(0, due - time.perf_counter()))
            step += 1
            for stream in door.backend.streams:
                stream.feed([words[step % len(words)]])
            door.backend.streams = [stream for stream in door.backend.streams if not stream.closed]


def server(*arguments):
    uvloop.run(serve(*arguments))


async def over_grpc(url, address, length):
    async def one(client):
        return [len(piece.token_ids) async for piece in client.stream([5] * 128, max_tokens=length)]

    async with AsyncClient(address) as client:
        start = time.perf_counter()
        streams = await asyncio.gather(*(one(client) for _ in range(STREAMS)))
        tokens = sum(map(sum, streams))
        return tokens / (time.perf_counter() - start), tokens / sum(map(len, streams))


async def over_http(url, address, length):
    report = await run_load(Workload(url=url, requests=STREAMS, concurrency=STREAMS, output_tokens=length))
    assert not report.failed, report.errors
    return report.output_tokens_per_second, report.inter_chunk_ms.mean / report.inter_token_ms.mean


def main():
    context = multiprocessing.get_context("spawn")
    print("API   offered/s  delivered/s  tokens a piece  server CPU")
    for offered in (6_000, 30_000, 60_000):
        ours, theirs = context.Pipe()
        process = context.Process(target=server, args=(theirs, offered), daemon=True)
        process.start()
        where, usage = ours.recv(), psutil.Process(process.pid)
        for name, load in (("gRPC", over_grpc), ("HTTP", over_http)):
            usage.cpu_percent()
            delivered, per_piece = uvloop.run(load(*where, offered * SECONDS // STREAMS))
            print(f"{name}  {offered:9}  {delivered:11.0f}  {per_piece:14.1f}  {usage.cpu_percent():9.0f}%")
        process.kill()


if __name__ == "__main__":
    main()
