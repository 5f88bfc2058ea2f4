"""Measure what arriving long prompts do to the running streams of a colocated worker, chunked and layer-wise.

python -m benchmarks.interference --shape qwen3-8b    # other flags are passed to `kvbaton serve`
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import uvloop

from kvbaton.client import AsyncClient
from testing.served import Served

from .shapes import SHAPES, write_model


async def disturb(
    mesh: Served, streams: int, prompt: int, prompts: int, interval: float, output: int = 1
) -> dict[str, float]:
    """A prompt is handed off only if its `output` is more than one token."""
    rng = random.Random(output)  # or a mesh's second run would find the prompts cached
    arrivals = [list[float]() for _ in range(streams)]

    async def stream(client: AsyncClient, times: list[float]) -> None:
        async for delta in client.stream(rng.choices(range(1000), k=128), temperature=0, ignore_eos=True):
            times += [time.perf_counter()] * len(delta.token_ids)

    async def ttft(client: AsyncClient, delay: float) -> float:
        await asyncio.sleep(delay)
        tokens, began = rng.choices(range(1000), k=prompt), time.perf_counter()
        times = [time.perf_counter() async for _ in client.stream(tokens, max_tokens=output, ignore_eos=True)]
        return times[0] - began

    async with AsyncClient(mesh.address) as client:
        running = [asyncio.create_task(stream(client, times)) for times in arrivals]
        while not (all(arrivals) or any(each.done() for each in running)):
            await asyncio.sleep(0.05)
        began = time.perf_counter()
        ttfts = await asyncio.gather(*(ttft(client, (1 + at) * interval) for at in range(prompts)))
        if any(each.done() for each in running):
            raise RuntimeError("a stream ended before the last prompt had its token")
        for each in running:
            each.cancel()
        await asyncio.wait(running)
    itls = [after - before for times in arrivals for before, after in pairwise(times) if before > began]
    return {
        "median_gap_ms": 1000 * statistics.median(itls),
        "p99_gap_ms": 1000 * statistics.quantiles(itls, n=100)[-1],
        "longest_gap_ms": 1000 * max(itls),
        "first_token_ms": 1000 * statistics.median(ttfts),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--prompt", type=int, default=8192)
    parser.add_argument("--prompts", type=int, default=8)
    parser.add_argument("--interval", type=float, default=2.0, help="seconds between prompts")
    parser.add_argument(
        "--turns", type=int, nargs="+", default=[2048, 512], help="prefill tokens between two decode steps"
    )
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), args.shape)
        for tokens in args.turns:
            for name, (chunk, layerwise) in {
                "chunked": (tokens, 0),
                "layer-wise": (args.prompt, tokens),
            }.items():
                chunking = "--no-pacing", "--chunk-tokens", chunk, "--layerwise-tokens", layerwise
                with Served(folder, "--random-weights", "--unified", 1, *chunking, *flags) as mesh:
                    figures = uvloop.run(
                        disturb(mesh, args.streams, args.prompt, args.prompts, args.interval)
                    )
                print(name, tokens, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
