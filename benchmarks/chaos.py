"""Kill, freeze and terminate every kind of service under load, and change workers' roles.

Each stream is then compared with a quiet run. Flags that are not listed here go to `kvbaton serve`.
"""

import argparse
import asyncio
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import count, product
from pathlib import Path
from typing import Any

from kvbaton.client import AsyncClient, GenerateResponse, RequestError
from testing.oracle import differ_at_a_tie, write_tiny_model
from testing.served import Served, wait_until

PEER_TIMEOUT = 3
RESTART_SECONDS = 200  # on a busy machine
ROLES = ("decode", "prefill", "unified")
KINDS = (*ROLES, "kvstore", "scheduler", "tokenizer")
FAULTS = ("kill", "freeze", "terminate")
SERVICES = ("--schedulers", 2, "--kvstores", 2, "--peer-timeout", PEER_TIMEOUT)
SPLIT = ("--prefill", 2, "--decode", 2)
LAYOUTS = {
    "split": (*SPLIT, "--handoff", "always"),
    "unified": ("--unified", 3),
    # The schedulers change roles too. The target is one that no fault makes a request miss.
    "adaptive": (*SPLIT, "--handoff", "auto", "--ttft-ms", 120_000, "--tpot-ms", 200),
}
# A pool small enough for preemptions, and chunks short enough that prompts take several.
ENGINE = ("--dtype", "float32", "--kv-tokens", 2048, "--reserve-tokens", 16, "--chunk-tokens", 64)


@dataclass
class ChaosReport:
    """The counts of requests, outcomes and faults of one run."""

    requests: int = 0
    failed: int = 0
    changed: int = 0
    parted_at_a_tie: int = 0  # float32 rounding depends on the batch, and can tip a tie
    outlived_their_tokenizer: int = 0  # had tokens when their API server was killed, and ran to their end
    compared: int = 0  # with a quiet run
    retractions: int = 0  # preemptions
    role_changes: int = 0  # that this run has made
    pages_held: int = 0
    seconds: float = 0.0
    faults_on_live_streams: dict[str, int] = field(default_factory=dict)
    other_faults: dict[str, int] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return not (self.failed or self.changed or self.pages_held)


class Chaos:
    """Keeps a mesh under load while it injects faults, and then checks every output."""

    MOST_PROMPT_TOKENS, MOST_NEW_TOKENS = 120, 200
    PAUSE_SECONDS = 1.0  # between faults, on average
    SPARED: frozenset[str] = frozenset()  # processes that are never killed or terminated

    def __init__(self, mesh: Served, seed: int) -> None:
        self.report = ChaosReport()
        self._mesh = mesh
        self._rng = random.Random(seed)
        self._vocabulary = mesh.client.model_info().vocab_size
        self._outputs: dict[int, GenerateResponse] = {}  # without a finish reason if it failed
        self._streaming: set[int] = set()  # have had a token, and not their last
        self._cut_off: set[int] = set()  # were streaming when the API server was killed
        self._hits: Counter[str] = Counter()
        self._others: Counter[str] = Counter()

    async def run(self, requests: int, faults: int, concurrency: int) -> ChaosReport:
        """Goes on until there have been this many requests and this many faults on live streams."""
        report, numbers, began = self.report, count(), time.monotonic()
        async with AsyncClient(self._mesh.address, resume_timeout=RESTART_SECONDS) as self._client:
            breaking = asyncio.create_task(self._break_things(requests, faults))

            async def user() -> None:
                while not breaking.done():
                    report.requests += 1
                    await self._stream(next(numbers))

            await asyncio.gather(breaking, *(user() for _ in range(concurrency)))
            report.seconds = time.monotonic() - began
            report.faults_on_live_streams = dict(sorted(self._hits.items()))
            report.other_faults = dict(sorted(self._others.items()))
            await self._recovered()
            with suppress(TimeoutError):
                await asyncio.to_thread(wait_until, lambda: not self._mesh.pages_held(), 20)
            report.pages_held = self._mesh.pages_held()
            await self._compare(concurrency)
        return report

    def _request(self, number: int) -> tuple[list[int], dict[str, Any]]:
        """Half are greedy and half sampled, some with a seed of the server's choice; a third share a prefix."""
        rng = random.Random(number)
        prompt = [7] * rng.choice([0, 0, 70])
        prompt += rng.choices(range(self._vocabulary), k=rng.randint(1, self.MOST_PROMPT_TOKENS))
        sampling = (
            {"temperature": 0.8, "seed": number if number % 4 == 1 else None}
            if number % 2
            else {"temperature": 0}
        )
        return prompt, {"max_tokens": rng.randint(2, self.MOST_NEW_TOKENS), "ignore_eos": True, **sampling}

    async def _stream(self, number: int) -> None:
        prompt, options = self._request(number)
        output, text = self._outputs.setdefault(number, GenerateResponse()), ""
        try:
            if number % 10 == 3:
                output.CopyFrom(await self._client.generate(prompt, timeout=300, **options))
            else:
                async for delta in self._client.stream(prompt, timeout=300, **options):
                    self._streaming.add(number)
                    output.MergeFrom(delta)
                    output.text = text = text + delta.text
            self.report.retractions += output.retractions
            self.report.outlived_their_tokenizer += number in self._cut_off
        except RequestError as error:
            self._fail(number, error.message)
        self._streaming.discard(number)

    def _fail(self, number: int, reason: str) -> None:
        self.report.failed += 1
        self.report.errors.append(f"request {number}: {reason}")

    async def _compare(self, concurrency: int) -> None:
        await self._client.flush_cache()
        outputs, self.report.compared = iter(self._outputs.items()), len(self._outputs)

        async def check() -> None:
            for number, output in outputs:
                prompt, options = self._request(number)
                options["seed"] = output.seed
                again = await self._client.generate(prompt, **options)
                tokens, quiet = list(output.token_ids), list(again.token_ids)
                if tokens == (quiet if output.finish_reason else quiet[: len(tokens)]):
                    if output.finish_reason and output.text != again.text:
                        self.report.changed += 1
                        self.report.errors.append(f"the text of request {number} changed")
                elif differ_at_a_tie(self._mesh.model, prompt, tokens, quiet, options):
                    self.report.parted_at_a_tie += 1
                else:
                    self.report.changed += 1
                    self.report.errors.append(f"request {number} changed")

        await asyncio.gather(*(check() for _ in range(concurrency)))

    async def _break_things(self, requests: int, faults: int) -> None:
        """Inject every fault into every kind of service, in shuffled rounds."""
        kinds = [kind for kind in KINDS if any(name.startswith(kind) for name in self._mesh.pids())]
        cases = [*product(kinds, FAULTS), *((kind, "reassign") for kind in kinds if kind in ROLES)]
        while self._hits.total() < faults or self.report.requests < requests:
            for kind, fault in self._rng.sample(cases, len(cases)):
                spared = self.SPARED if fault in ("kill", "terminate") else ()
                if not (names := [n for n in self._mesh.pids() if n.startswith(kind) and n not in spared]):
                    continue
                await self._recovered(kind)
                await asyncio.sleep(self._rng.uniform(0.5, 1.5) * self.PAUSE_SECONDS)
                await asyncio.to_thread(wait_until, lambda: self._streaming)
                name, hit = await asyncio.to_thread(self._choose, kind, names)
                (self._hits if hit else self._others)[f"{fault} {kind}"] += 1
                print(f"{fault} {name}, with {len(self._streaming)} live streams", file=sys.stderr)
                await self._inflict(fault, name, self._mesh.pids()[name])
        await self._recovered()
        for name in self._mesh.ready():
            await self._client.set_role(name, "auto")

    def _choose(self, kind: str, names: list[str]) -> tuple[str, bool]:
        """A victim, and whether it holds live streams. Schedulers and KV stores never do."""
        if kind in ROLES:
            with suppress(TimeoutError):
                busy = wait_until(
                    lambda: [
                        name
                        for name, each in self._mesh.workers().items()
                        if name in names and each.pages_held
                    ],
                    3,
                )
                return self._rng.choice(busy), True
        return self._rng.choice(names), kind == "tokenizer" and bool(self._streaming)

    async def _inflict(self, fault: str, name: str, pid: int) -> None:
        if fault == "reassign":  # the last role stays, so that other faults meet it
            for role in self._rng.sample(ROLES, len(ROLES)) * 2:
                with suppress(RequestError):  # the scheduler may be starting again
                    await self._client.set_role(name, role)
                    self.report.role_changes += 1
                await asyncio.sleep(self._rng.uniform(0, 0.5))
            return
        if fault == "freeze":
            os.kill(pid, signal.SIGSTOP)
            try:
                await asyncio.sleep(self._rng.uniform(0.5, 2) * PEER_TIMEOUT)
            finally:
                os.kill(pid, signal.SIGCONT)
            return
        if (fault, name) == ("kill", "tokenizer"):
            self._cut_off |= self._streaming
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        await asyncio.to_thread(wait_until, lambda: self._mesh.pids()[name] != pid, RESTART_SECONDS)

    async def _recovered(self, kind: str = "") -> None:
        """Wait until the API server answers and the workers of this kind are all ready."""
        wanted = {name for name in self._mesh.pids() if name.startswith(kind) and name.startswith(ROLES)}

        def ready() -> bool:
            try:
                workers = self._mesh.ready()
            except RequestError:
                return False
            return bool(workers) and wanted <= workers

        await asyncio.to_thread(wait_until, ready, 300)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", help="by default a small one with random weights, so that two cores will do"
    )
    parser.add_argument("--layout", choices=LAYOUTS, default="split")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log", type=Path, help="file for the mesh's log")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_model(Path(folder))
        with Served(
            args.model or folder, *LAYOUTS[args.layout], *SERVICES, *ENGINE, *flags, log_path=args.log
        ) as mesh:
            report = asyncio.run(Chaos(mesh, args.seed).run(args.requests, args.faults, args.concurrency))
    print(json.dumps(asdict(report), indent=2))
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
