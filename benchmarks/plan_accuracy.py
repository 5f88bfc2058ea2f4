"""Hold the simulation of `kvbaton plan` against the real services, in layouts that need several GPUs.

The KV store, the scheduler, the workers and an API server's dispatcher run in this process, over gRPC. A worker's
model sleeps for as long as its step costs say, and its pages hold next to nothing, so the link is a fast one. Steps
and targets are slower than an H100's by one factor, so that a CPU keeps up.
"""

import argparse
import asyncio
import random
import tempfile
import time
import zlib
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import uvloop

from kvbaton.cluster.step_costs import StepCosts
from kvbaton.config.settings import KvStoreSettings, SchedulerSettings, TokenizerSettings, WorkerSettings
from kvbaton.errors import RequestError
from kvbaton.kvstore import main as kvstore
from kvbaton.loadgen import Lognormal, Request, Targets, Workload
from kvbaton.loadgen.goodput import Score, Search, score
from kvbaton.loadgen.plan import plan
from kvbaton.planner.deployment import Deployment, Layout, WorkerSpec
from kvbaton.planner.goodput import find_goodput, run_trial
from kvbaton.planner.profile import read_profile
from kvbaton.rpc.lifecycle import wait_for
from kvbaton.rpc.server import Mesh
from kvbaton.sampling_params import SamplingParams
from kvbaton.scheduler import main as scheduler
from kvbaton.tokenizer.dispatch.dispatcher import Dispatcher
from kvbaton.tokenizer.protocol.engine_request import EngineRequest
from kvbaton.worker.engine.loaded_model import LoadedModel, ModelInfo
from kvbaton.worker.kv_transfer.transport import RankPool
from kvbaton.worker.kvcache.spec import KVCacheSpec
from kvbaton.worker.worker import Worker
from testing.served import free_ports

IDENTITY = {"config": "sleeping"}
LAYOUTS = {"2 unified": Layout(unified=2), "1 prefill + 1 decode": Layout(prefill=1, decode=1)}
STEP = 1.08


class SleepingModel:
    """A runner, a pool and an empty host cache."""

    page_bytes = 8

    def __init__(self, costs: StepCosts) -> None:
        self._costs, self._busy_until = costs, 0.0
        self._pages: dict[int, bytes] = {}

    def launch(self, steps: list[Any]) -> list[Any]:
        rows = steps[0].rows
        pairs = sum(row.size * (row.start + row.size / 2) for row in rows if row.size > 1)
        context = sum(row.start + 1 for row in rows if row.size == 1)
        seconds = self._costs.step_seconds(len(steps[0].tokens), pairs, context)
        ends = self._busy_until = max(self._busy_until, time.monotonic()) + seconds

        def wait() -> list[int]:
            time.sleep(max(0, ends - time.monotonic()))
            return [1] * len(rows)

        return [SimpleNamespace(wait=wait, logprobs=list, faults=list)]

    def read(self, pages: list[int], *_: object) -> bytes:
        return b"".join(self._pages.get(page, bytes(self.page_bytes)) for page in pages)

    def write(self, pages: list[int], data: bytes, *_: object) -> None:
        self._pages |= {
            page: data[index * self.page_bytes :][: self.page_bytes] for index, page in enumerate(pages)
        }

    def checksums(self, pages: list[int], *_: object) -> list[int]:
        return [zlib.crc32(self.read([page])) for page in pages]

    def pin(self) -> int:
        return 0


def worker(spec: WorkerSpec, settings: WorkerSettings, port: int) -> Coroutine[Any, Any, None]:
    model, size = SleepingModel(spec.costs), settings.page_size
    sizes = spec.kv_tokens // size, 0, spec.chunk_tokens, spec.context_length
    info = ModelInfo(KVCacheSpec(size), *sizes, IDENTITY, {}, gpu=True, step_costs=spec.costs)
    pools, controls = [RankPool(model, [], None, model)], SimpleNamespace(compile_grammar=None)
    return Worker(
        settings, LoadedModel(info, model.launch, ThreadPoolExecutor(1), pools, controls), port, 0
    ).serve()


@asynccontextmanager
async def serving(deployment: Deployment) -> AsyncIterator[Dispatcher]:
    layout, (store, router, *ports) = deployment.layout, free_ports(2 + deployment.layout.workers)
    common: dict[str, Any] = {"kvstore": f"127.0.0.1:{store}", **vars(deployment.targets)}
    roles: list[Any] = (
        ["unified"] * layout.unified + ["prefill"] * layout.prefill + ["decode"] * layout.decode
    )
    with tempfile.TemporaryDirectory() as folder:
        services = [
            kvstore.run(KvStoreSettings(port=store, records=f"{folder}/records")),
            scheduler.run(SchedulerSettings(port=router, **common, **vars(layout.settings))),
        ]
        for role, port in zip(roles, ports, strict=True):
            services.append(
                worker(
                    deployment.worker, WorkerSettings(model="", role=role, transport="grpc", **common), port
                )
            )
        tasks = [asyncio.create_task(each) for each in services]
        settings = TokenizerSettings(model="", scheduler=f"127.0.0.1:{router}", min_workers=len(roles))
        dispatcher = Dispatcher(settings, Mesh(settings), IDENTITY)
        try:
            if not await wait_for(lambda: dispatcher.fleet.workers == len(roles), 60):
                raise TimeoutError("the workers did not become ready")
            yield dispatcher
        finally:
            await dispatcher.close()
            for task in reversed(tasks):
                task.cancel()
                await asyncio.wait([task])


async def measure(deployment: Deployment, load: Workload) -> tuple[Score, int]:
    """With the number of refusals. Each trial has new services, as in the simulation."""

    async def send(number: int, request: Request) -> tuple[float, float | None] | None:
        await asyncio.sleep(began + request.at - time.monotonic())
        prompt, times = random.Random(number).choices(range(1000), k=request.input_tokens), []
        stream = dispatcher.submit(
            EngineRequest(str(number), prompt, request.output_tokens, SamplingParams())
        )
        try:
            while stream.finish_reason is None:
                times += [time.monotonic() for _ in await stream.next()]
        except RequestError:
            return None
        return times[0] - began - request.at, (times[-1] - times[0]) / (len(times) - 1) if times[1:] else None

    async with serving(deployment) as dispatcher:
        began, requests = time.monotonic(), plan(load, deployment.worker.context_length).requests
        answers = await asyncio.gather(*(send(*each) for each in enumerate(requests)))
    refused = answers.count(None)
    return score(load.rate or 0, list(filter(None, answers)), refused, deployment.targets), refused


def describe(trial: Score, refused: int) -> str:
    return f"{trial.attainment:.1%} met, {refused} refused, p90 {trial.ttft_p90_ms:.0f} and {trial.tpot_p90_ms:.1f} ms"


async def compare(name: str, deployment: Deployment, load: Workload) -> None:
    predicted = find_goodput(deployment, load, trials=12, step=STEP).requests_per_second
    search = Search[Score](replace(load, rate=predicted), deployment.targets, trials=5, seconds=0, step=STEP)
    for each in search:
        (real, refused), simulated = await measure(deployment, each), run_trial(deployment, each)
        search.record(real, in_flight=simulated.in_flight)
        print(f"{name} at {real.rate:.2f} a second, real: {describe(real, refused)}")
        print(
            f"{name} at {real.rate:.2f} a second, simulated: {describe(simulated, simulated.refused)}",
            flush=True,
        )
    found = search.result()
    bound = "" if found.bracketed else ", which is not bracketed"
    print(f"{name}: goodput {predicted:.2f} simulated, and {found.requests_per_second:.2f} real{bound}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slowdown", type=float, default=3.0)
    parser.add_argument("--requests", type=int, default=500, help="in a trial")
    args = parser.parse_args()
    costs, factor = read_profile("h100").measurements[0].costs, args.slowdown
    steps = tuple((tokens, factor * seconds) for tokens, seconds in costs.steps)
    spec = WorkerSpec(StepCosts(steps, factor * costs.pair, factor * costs.context), 400_000, token_bytes=0.5)
    lengths = Workload(input_tokens=Lognormal(1000, 1.0), output_tokens=Lognormal(200, 0.6), seed=0)
    load = replace(lengths, rate=40 / factor, requests=args.requests)
    for name, layout in LAYOUTS.items():
        uvloop.run(compare(name, Deployment(spec, layout, Targets(1000 * factor, 25 * factor), 1e9), load))


if __name__ == "__main__":
    main()
