"""Send the same requests alone, in a crowd, from each cache tier, through a split and across a killed worker.

Their tokens and logprobs must be bit-equal. Flags that are not listed here go to `kvbaton serve`.
"""

import argparse
import asyncio
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any

from kvbaton.client import AsyncClient
from testing.served import Served, metrics, wait_until

from .shapes import SHAPES, write_model

CROWD = 128
FIRST, SECOND = "unified-0", "unified-1"
FLAGS = (
    *("--unified", 2, "--random-weights", "--handoff", "always", "--reserve-tokens", 4),
    *("--speculate", "ngram", "--no-speculate-backoff", "--host-cache-gib", 12, "--disk-cache-gib", 8),
)
Answer = tuple[list[int], list[bytes]]  # the tokens, and their logprobs as they were sent


def make_request(number: int, vocabulary: int, longest: int) -> tuple[list[int], dict[str, Any]]:
    """Half are greedy, and half sampled from a seed."""
    chance = random.Random(number)
    length = min(longest, 1 + int(chance.lognormvariate(5.3, 1.2)))
    prompt = chance.choices(chance.sample(range(vocabulary), 50), k=length)
    sampled = {"temperature": 0.8, "seed": number, "top_p": chance.choice([1.0, 0.9])}
    sampling = sampled if number % 2 else {"temperature": 0}
    return prompt, {"max_tokens": chance.randint(8, 40), "ignore_eos": True, "logprobs": 5, **sampling}


class Comparison:
    """Takes two unified workers through every case. Until the first has lent its pages, the second sleeps."""

    def __init__(self, mesh: Served, client: AsyncClient, count: int, longest: int) -> None:
        self.failed: list[str] = []
        self._mesh, self._client = mesh, client
        vocabulary = mesh.client.model_info().vocab_size
        self._requests = [make_request(number, vocabulary, longest) for number in range(count)]
        self._answers: dict[int, Answer] = {}
        self._alone: dict[int, Answer] = {}

    async def run(self) -> None:
        client, everything = self._client, range(len(self._requests))
        await client.release_memory(worker=SECOND)
        await self._send(everything, 1)
        self._alone = self._answers
        await client.flush_cache()
        await self._case("in a crowd", None, lambda: self._send(everything))
        await self._case("from host memory", "host", lambda: self._send(everything))
        await self._case("from the pool", "pool", self._send_twice)
        await client.resume_memory(worker=SECOND)
        await client.set_role(FIRST, "decode")
        await self._case("from another worker", "peer", lambda: self._send(everything))
        await client.release_memory(worker=SECOND)
        await self._restart(FIRST)
        await client.set_role(FIRST, "unified")
        await self._case("from disk", "disk", lambda: self._send(everything))
        await client.resume_memory(worker=SECOND)
        await client.flush_cache()
        await client.set_role(FIRST, "prefill")
        await client.set_role(SECOND, "decode")
        await self._case("split", "pages handed off", lambda: self._send(everything))
        await client.flush_cache()
        await client.set_role(FIRST, "unified")
        await client.set_role(SECOND, "unified")
        await self._case("across a killed worker", "streams cut", self._send_and_kill)

    async def _case(self, name: str, evidence: str | None, send: Callable[[], Awaitable[int | None]]) -> None:
        """`evidence` names the count which shows that the case did occur."""
        self._answers, before, began = {}, self._counts(), time.monotonic()
        cut = await send()
        await asyncio.sleep(1)  # for a heartbeat
        counts = self._counts() - before + Counter({"streams cut": cut or 0})
        pairs = [(self._answers[number], alone) for number, alone in self._alone.items()]
        tokens, logprobs = sum(a[0] == b[0] for a, b in pairs), sum(a == b for a, b in pairs)
        seen = ", ".join(f"{what} {count:,}" for what, count in counts.items())
        print(f"| {name} | {tokens:,} | {logprobs:,} | {seen} | {time.monotonic() - began:.0f} |", flush=True)
        if evidence and not counts[evidence]:
            self.failed.append(f"{name} (it did not occur)")
        elif logprobs < len(pairs):
            self.failed.append(name)

    def _counts(self) -> Counter[str]:
        counts = Counter[str]()
        for worker in self._mesh.workers().values():
            if worker.state == "ready":
                counts.update({tier.name: tier.hit_tokens for tier in worker.tiers})
                counts.update({"preemptions": worker.retractions, "pages handed off": worker.pages_received})
                counts["draft tokens"] += int(metrics(worker.metrics_address)["kvbaton_guessed_tokens_total"])
        return counts

    async def _send(self, numbers: Sequence[int], at_once: int = CROWD) -> None:
        left = iter(numbers)

        async def user() -> None:
            for number in left:
                prompt, options = self._requests[number]
                answer = await self._client.generate(prompt, timeout=300, **options)
                logprobs = [each.SerializeToString() for each in answer.logprobs]
                assert len(logprobs) == options["max_tokens"]
                self._answers[number] = list(answer.token_ids), logprobs

        await asyncio.gather(*(user() for _ in range(at_once)))

    async def _send_twice(self) -> None:
        """In groups that fit the pool. The second answers count."""
        for first in range(0, len(self._requests), 16):
            for _ in range(2):
                await self._send(range(len(self._requests))[first : first + 16])

    async def _send_and_kill(self) -> int:
        """Returns how many requests the worker was running."""
        sending = asyncio.create_task(self._send(range(len(self._requests))))
        running = 0
        while not (running and 3 * len(self._answers) > len(self._requests)) and not sending.done():
            await asyncio.sleep(0.01)
            running = next(each.running for each in (await self._client.status()).workers if each.id == FIRST)
        os.kill(self._mesh.pids()[FIRST], signal.SIGKILL)
        await sending
        return running

    async def _restart(self, name: str) -> None:
        os.kill(old := self._mesh.pids()[name], signal.SIGKILL)

        def is_back() -> bool:
            return name in self._mesh.ready() and self._mesh.workers()[name].pid != old

        await asyncio.to_thread(wait_until, is_back, 300)


async def compare(mesh: Served, count: int, longest: int) -> list[str]:
    print(f"| Of {count:,} requests | Same tokens as alone | Same logprobs | What occurred | Seconds |")
    print("|---|---|---|---|---|", flush=True)
    async with AsyncClient(mesh.address) as client:
        await (comparison := Comparison(mesh, client, count, longest)).run()
    return comparison.failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--layers", type=int, default=4, help="of the shape's; two workers must fit the GPU")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--kv-tokens", type=int, default=24576, help="a prompt has at most half as many")
    parser.add_argument("--log", type=Path, metavar="FILE", help="for the server's log")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(model := Path(folder, args.shape), args.shape, args.layers)
        own = *FLAGS, "--kv-tokens", args.kv_tokens, "--disk-cache", Path(folder, "disk")
        with Served(model, *own, *flags, log_path=args.log) as mesh:
            failed = asyncio.run(compare(mesh, args.requests, args.kv_tokens // 2))
    if failed:
        sys.exit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
