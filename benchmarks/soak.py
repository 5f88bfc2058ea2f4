"""A long chaos run that watches memory. One replica of each service is only ever frozen, so it lives to the end.

Flags that are not listed here go to `kvbaton serve`.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

import aiohttp
import psutil
import torch

from benchmarks import chaos
from kvbaton.client import GenerateResponse, RequestError
from testing.oracle import write_tiny_model
from testing.served import Served

SAMPLES = 100  # of memory, in a run
FLAT_MIB = 2.0  # over 50,000 requests, this is 42 bytes for each
COMPARED_ONE_IN = 21  # besides all that were open at a fault
ENGINE = ("--dtype", "float32", "--kv-tokens", 2048, "--reserve-tokens", 0, "--host-cache-gib", 0.01)


@dataclass
class SoakReport(chaos.ChaosReport):
    over_http: int = 0
    abandoned: int = 0  # by the client, after their first token
    # Each spared process's resident MiB, without files: the median over each tenth of the requests.
    memory_mib: dict[str, list[float]] = field(default_factory=dict)

    @property
    def growth_mib(self) -> dict[str, float]:
        """From the last tenth of the first half to the last tenth of the second."""
        return {name: round(tenths[9] - tenths[4], 1) for name, tenths in self.memory_mib.items()}

    @property
    def passed(self) -> bool:
        return super().passed and max(self.growth_mib.values()) <= FLAT_MIB


class Soak(chaos.Chaos):
    """Short requests, so that what each one leaves behind adds up soon."""

    MOST_PROMPT_TOKENS, MOST_NEW_TOKENS = 48, 16
    PAUSE_SECONDS = 10.0
    SPARED = frozenset({"prefill-0", "decode-0", "unified-0", "scheduler-0", "kvstore-0", "tokenizer"})

    def __init__(self, mesh: Served, seed: int) -> None:
        super().__init__(mesh, seed)
        self.report: SoakReport = SoakReport()
        self._processes = {
            name: psutil.Process(pid) for name, pid in mesh.pids().items() if name in self.SPARED
        }
        self._memory: dict[str, list[float]] = {name: [] for name in self._processes}
        self._open: set[int] = set()
        self._met_a_fault: set[int] = set()

    async def run(self, requests: int, faults: int, concurrency: int) -> SoakReport:
        self._sample_every = max(1, requests // SAMPLES)
        async with aiohttp.ClientSession(self._mesh.url, raise_for_status=True) as self._http:
            await super().run(requests, faults, concurrency)
        for name, samples in self._memory.items():
            tenths = (samples[len(samples) * at // 10 : len(samples) * (at + 1) // 10] for at in range(10))
            self.report.memory_mib[name] = [round(median(each), 1) for each in tenths]
        return self.report

    async def _stream(self, number: int) -> None:
        if number % self._sample_every == 0:
            self._sample_memory(number)
        self._open.add(number)
        try:
            if number % 20 == 6:
                await self._abandon(number)
            else:
                await (self._over_http if number % 4 == 0 else super()._stream)(number)
                self._check_length(number)
        except (RequestError, aiohttp.ClientError) as error:
            self._fail(number, str(error))
        self._open.remove(number)
        if number % COMPARED_ONE_IN and number not in self._met_a_fault:
            self._outputs.pop(number, None)

    def _sample_memory(self, number: int) -> None:
        for name, process in self._processes.items():
            memory = process.memory_info()
            self._memory[name].append((memory.rss - memory.shared) / 2**20)
        sizes = ", ".join(f"{name} {samples[-1]:.1f}" for name, samples in self._memory.items())
        print(f"{number} requests, {self.report.failed} failed; MiB: {sizes}", file=sys.stderr)

    async def _abandon(self, number: int) -> None:
        prompt, options = self._request(number)
        options["max_tokens"] = 200
        async with aclosing(self._client.stream(prompt, **options)) as deltas:
            await anext(deltas)
        self.report.abandoned += 1

    async def _over_http(self, number: int) -> None:
        """These streams have event ids, so the workers keep their tokens for a while."""
        prompt, options = self._request(number)
        body = {
            "model": self._mesh.model,
            "prompt": prompt,
            "stream": True,
            "return_token_ids": True,
            **options,
        }
        output = self._outputs[number] = GenerateResponse()
        async with self._http.post(
            "/v1/completions", json=body, headers={"Accept": "text/event-stream"}
        ) as reply:
            async for line in reply.content:
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise aiohttp.ClientPayloadError(event["error"]["message"])
                    (choice,) = event["choices"]
                    output.token_ids.extend(choice.get("token_ids") or ())
                    output.text += choice["text"]
                    output.finish_reason = choice["finish_reason"] or ""
        if not output.finish_reason:
            raise aiohttp.ClientPayloadError("the stream ended without a finish reason")
        self.report.over_http += 1

    def _check_length(self, number: int) -> None:
        output, wanted = self._outputs[number], self._request(number)[1]["max_tokens"]
        if output.finish_reason and len(output.token_ids) != wanted:
            self._fail(number, f"{len(output.token_ids)} tokens of {wanted}")

    async def _inflict(self, fault: str, name: str, pid: int) -> None:
        self._met_a_fault |= self._open
        await super()._inflict(fault, name, pid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=chaos.LAYOUTS, default="split")
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--concurrency", type=int, default=96)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="file for the mesh's log")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(Path(folder), torch.bfloat16)  # as published weights are, which decides the kernels
        with Served(
            folder, *chaos.LAYOUTS[args.layout], *chaos.SERVICES, *ENGINE, *flags, log_path=args.log
        ) as mesh:
            report = asyncio.run(Soak(mesh, args.seed).run(args.requests, 1, args.concurrency))
    print(json.dumps(asdict(report) | {"growth_mib": report.growth_mib}, indent=2))
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
