"""Measure the KV store's prefix index under a saturated fleet of simulated workers that serve agents.

python -m benchmarks.index core       # the index alone
python -m benchmarks.index service    # a real KV store and scheduler, each in a process, over gRPC
"""

import argparse
import asyncio
import gc
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, fields
from itertools import count
from typing import Any
from urllib.request import urlopen

import numpy as np
import psutil
import uvloop

from kvbaton.cluster.prefix_hash import BLOCK_TOKENS, DISK, HOST, INDEX_TOKENS, POOL
from kvbaton.config.settings import KvStoreSettings
from kvbaton.kvstore.indexer import BEHIND, Indexer
from kvbaton.kvstore.members import Members, Registration, gather_seconds
from kvbaton.rpc.lifecycle import before_crash, spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh, bind
from kvbaton.v1 import kvstore_pb2 as pb
from kvbaton.v1.kvstore_pb2_grpc import KvStoreStub
from kvbaton.v1.mesh_pb2 import Member
from kvbaton.v1.scheduler_pb2 import PlaceRequest, RouteRequest
from kvbaton.v1.scheduler_pb2_grpc import SchedulerStub

# In the index's blocks: 2,048 tokens that all share, 1,024 a turn, up to 22,528.
SYSTEM, TURN, LONGEST = 8, 4, 88
AGENTS = 16  # at work on one worker


@dataclass(frozen=True)
class Traffic:
    """The fleet. The sizes are each worker's, in tokens."""

    workers: int = 1000
    pool: int = 400_000
    host: int = 1_000_000
    disk: int = 4_000_000
    tokens_per_second: int = 30_000  # computed by each worker
    heartbeat: float = 0.0  # seconds; by default what the KV store asks of this many workers
    seconds: float = 5.0
    lookups_per_second: int = 200  # in `service`, while the workers are busy


class Worker:
    """Writes each turn's blocks to every tier. A tier evicts the histories that were used longest ago."""

    def __init__(self, number: int, traffic: Traffic) -> None:
        self.member = Member(
            peer={"id": f"w{number}", "incarnation": f"{number:032x}", "address": "127.0.0.1:1"},
            role="ROLE_UNIFIED",
            state="WORKER_STATE_READY",
            fingerprint=dict.fromkeys(("commit", "config", "tokenizer", "weights", "layout"), "0" * 16),
            max_length=traffic.pool,
            pages=traffic.pool // 16,
            page_size=16,
            max_running=256,
            prefix_cache=True,
            load={"tiers": [{"name": HOST, "cost": 0.08}, {"name": DISK, "cost": 0.5}]},
        )
        self._rng, self._turns_due = np.random.default_rng(number + 1), 0.0
        self._turns_per_beat = traffic.tokens_per_second * traffic.heartbeat / (TURN * INDEX_TOKENS)
        self._system = np.random.default_rng(0).integers(0, 1 << 64, SYSTEM, np.uint64)
        sizes = {POOL: traffic.pool, HOST: traffic.host, DISK: traffic.disk}
        self._room = {tier: size // INDEX_TOKENS - SYSTEM for tier, size in sizes.items() if size}
        self._tiers: dict[str, dict[int, np.ndarray]] = {tier: {} for tier in self._room}  # by first hash
        for _ in range(max(self._room.values()) // (LONGEST - SYSTEM)):
            self._keep(self._history(), {})
        turns = (LONGEST - SYSTEM) // TURN
        self._agents = [(self._history(), TURN * int(self._rng.integers(1, turns))) for _ in range(AGENTS)]
        for history, length in self._agents:
            self._keep(history[:length], {})

    def prompt(self) -> list[int]:
        """The indexed hashes of some agent's next turn."""
        history, length = random.choice(self._agents)
        return [*self._system.tolist(), *history[: length + TURN].tolist()]

    def first_beat(self) -> bytes:
        held = {tier: np.concatenate([self._system, *each.values()]) for tier, each in self._tiers.items()}
        events = [pb.CacheEvents(tier=tier, stored=hashes.tolist()) for tier, hashes in held.items()]
        return pb.RegisterRequest(member=self.member, events=events).SerializeToString()

    def beat(self) -> bytes:
        events = {tier: pb.CacheEvents(tier=tier) for tier in self._tiers}
        turns, self._turns_due = divmod(self._turns_due + self._turns_per_beat, 1)
        for agent in self._rng.integers(0, AGENTS, int(turns)):
            history, length = self._agents[agent]
            self._keep(history[: length + TURN], events)
            done = length + TURN == len(history)
            self._agents[agent] = (self._history(), 0) if done else (history, length + TURN)
        self.member.beat += 1
        self.member.load.pages_received += 1  # a busy worker's load differs in each heartbeat
        return pb.RegisterRequest(member=self.member, events=events.values()).SerializeToString()

    def _history(self) -> np.ndarray:
        return self._rng.integers(0, 1 << 64, LONGEST - SYSTEM, np.uint64)

    def _keep(self, blocks: np.ndarray, events: dict[str, pb.CacheEvents]) -> None:
        for tier, held in self._tiers.items():
            had = len(held.pop(name := int(blocks[0]), ()))
            held[name] = blocks
            self._room[tier] -= len(blocks) - had
            if events:
                events[tier].stored.extend(blocks[had:].tolist())
            while self._room[tier] < 0:
                self._room[tier] += len(evicted := held.pop(next(iter(held))))
                if events:
                    events[tier].removed.extend(evicted.tolist())


class Script:
    """All that the fleet sends, made ahead of time so that making it is not measured."""

    def __init__(self, traffic: Traffic) -> None:
        workers = [Worker(number, traffic) for number in range(traffic.workers)]
        self.first = [each.first_beat() for each in workers]
        rounds = round(traffic.seconds / traffic.heartbeat)
        self.rounds = [[each.beat() for each in workers] for _ in range(rounds)]
        self.idle = [pb.RegisterRequest(member=each.member).SerializeToString() for each in workers]
        self.prompts = [random.choice(workers).prompt() for _ in range(2000)]
        events = (
            each
            for beats in self.rounds
            for beat in beats
            for each in pb.RegisterRequest.FromString(beat).events
        )
        self.events = sum(len(each.stored) + len(each.removed) for each in events)


def report(name: str, **figures: Any) -> None:
    print(name, json.dumps({key: round(value, 3) for key, value in figures.items()}), flush=True)


def spread(seconds: list[float]) -> dict[str, float]:
    return dict(
        zip(("p50_ms", "p99_ms", "max_ms"), 1000 * np.percentile(seconds, (50, 99, 100)), strict=True)
    )


def cpu_seconds(work: Callable[..., object], *args: Any) -> float:
    began = time.thread_time()
    work(*args)
    return time.thread_time() - began


def core(traffic: Traffic, script: Script) -> None:
    """Times are of the CPU. They include parsing the messages, and building the answers."""
    members = Members(timeout=1)
    indexer, streams = Indexer(members), [Registration() for _ in script.first]
    for stream, beat in zip(streams, script.idle, strict=True):
        members.beat(stream, pb.RegisterRequest.FromString(beat).member, 0)

    def feed(beats: list[bytes]) -> None:
        for stream, beat in zip(streams, beats, strict=True):
            indexer.feed(stream, pb.RegisterRequest.FromString(beat).events)

    def settle() -> list[float]:
        return [cpu_seconds(indexer.index.work) for _ in iter(lambda: indexer.index.has_work, False)]

    fed, steps = cpu_seconds(feed, script.first), settle()
    report("build", seconds=fed + sum(steps), longest_step_ms=1000 * max(steps))
    used = sum(cpu_seconds(feed, beats) + sum(settle()) for beats in script.rounds)
    report("events", made_per_second=script.events // traffic.seconds, taken_per_second=script.events // used)
    entries, size = indexer.index.entries, indexer.index.array_bytes
    report("the array", entries=entries, mb=size // 10**6, bytes_per_entry=size / entries)
    report("garbage collection", full_ms=1000 * cpu_seconds(gc.collect))
    for name, length in (("an agent's turn", LONGEST), ("the system prompt", SYSTEM)):
        requests = [pb.LookupRequest(queries=[{"hashes": each[:length]}]) for each in script.prompts]
        tokens = INDEX_TOKENS * sum(len(each.queries[0].hashes) for each in requests) // len(requests)
        report(
            f"lookup of {name}",
            tokens=tokens,
            **spread([cpu_seconds(indexer.answer, each) for each in requests]),
        )
    indexer.drop(streams[0])
    steps = settle()
    report("a worker leaves", seconds=sum(steps), longest_step_ms=1000 * max(steps))


class Service:
    """One of kvbaton's services, in a process."""

    def __init__(self, name: str, *flags: str) -> None:
        with bind("127.0.0.1", 0) as first, bind("127.0.0.1", 0) as second:
            port, self._metrics_port = first.getsockname()[1], second.getsockname()[1]
        self.address = f"127.0.0.1:{port}"
        flags += (f"--port={port}", f"--metrics-port={self._metrics_port}", "--log-level=error")
        self.process = psutil.Popen([sys.executable, "-m", "kvbaton", name, *flags], stdin=subprocess.DEVNULL)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def cpu_seconds(self) -> float:
        return sum(self.process.cpu_times()[:2])

    async def metrics(self) -> dict[str, float]:
        def read() -> list[str]:
            with urlopen(f"http://127.0.0.1:{self._metrics_port}/metrics") as response:
                return response.read().decode().splitlines()

        lines = (each.rpartition(" ") for each in await asyncio.to_thread(read) if each[0] != "#")
        return {name: float(value) for name, _, value in lines}

    @contextmanager
    def frozen(self) -> Iterator[None]:
        self.process.suspend()
        try:
            yield
        finally:
            self.process.resume()


class Caller:
    """Times round trips: through the KV store's event loop, and through a placement."""

    def __init__(self, mesh: Mesh, store: Any, scheduler: Any, prompts: list[list[int]]) -> None:
        self._prompts, self._ids = prompts, count(1)
        self._lookups, self._routes = KvStoreStub(store).Lookup(), Outbox(PlaceRequest)
        self._placements = self._routes.exchange(SchedulerStub(scheduler).Place, mesh)

    async def look_up(self) -> float:
        began = time.perf_counter()
        await self._lookups.write(pb.LookupRequest(queries=[{"hashes": random.choice(self._prompts)}]))
        await self._lookups.read()
        return time.perf_counter() - began

    async def place(self) -> float:
        number, stride = next(self._ids), INDEX_TOKENS // BLOCK_TOKENS
        blocks = [each ^ step for each in random.choice(self._prompts) for step in reversed(range(stride))]
        route = RouteRequest(
            id=number, length=len(blocks) * BLOCK_TOKENS + 1, max_new_tokens=9, blocks=blocks
        )
        began = time.perf_counter()
        self._routes.draft.routes.append(route)
        while not (placements := (await anext(self._placements)).placements):
            pass
        seconds = time.perf_counter() - began
        if placements[0].refusal:
            raise RuntimeError(placements[0].detail)
        self._routes.draft.releases.add(id=number)
        return seconds


async def service(traffic: Traffic, script: Script) -> None:
    """This process plays all workers, which takes about as much CPU as the store's end of their streams."""
    mesh, busy = Mesh(KvStoreSettings()), asyncio.Event()

    async def register(number: int) -> None:
        async with mesh.channel(store.address) as channel:
            call: Any = channel.stream_stream("/kvbaton.v1.KvStore/Register")(wait_for_ready=True)
            await call.write(script.first[number])
            while not busy.is_set():
                await asyncio.sleep(1 - (time.monotonic() - number / traffic.workers) % 1)
                await call.write(script.idle[number])
            for turn, beats in enumerate(script.rounds):
                due = start + (turn + number / traffic.workers) * traffic.heartbeat
                await asyncio.sleep(due - time.monotonic())
                await call.write(beats[number])
            sending.remove(number)
            await asyncio.Event().wait()

    async def look_up_until(done: Callable[[dict[str, float]], bool], pause: float) -> list[float]:
        times: list[float] = []
        while not (times and done(await store.metrics())):
            end = time.monotonic() + 0.25
            while time.monotonic() < end:
                times.append(await caller.look_up())
                await asyncio.sleep(pause - times[-1])
        return times

    async with AsyncExitStack() as stack:
        store = Service("kvstore", f"--records={stack.enter_context(tempfile.TemporaryDirectory())}/records")
        stack.callback(store.stop)
        scheduler = Service("scheduler", f"--kvstore={store.address}")
        stack.callback(scheduler.stop)
        before_crash.extend((store.stop, scheduler.stop))  # a stream that breaks ends the benchmark
        channels = [
            await stack.enter_async_context(mesh.channel(each.address)) for each in (store, scheduler)
        ]
        await asyncio.wait_for(asyncio.gather(*(each.channel_ready() for each in channels)), 60)
        caller = Caller(mesh, channels[0], channels[1], script.prompts)
        empty, sending, start = store.process.memory_info().rss, set(range(traffic.workers)), time.monotonic()
        for number in range(traffic.workers):
            stack.callback(spawn(register(number)).cancel)
        times = await look_up_until(lambda metrics: metrics["kvbaton_members"] == traffic.workers, 0.02)
        report("all register at once; lookups meanwhile", seconds=time.monotonic() - start, **spread(times))
        times = await look_up_until(lambda metrics: not metrics["kvbaton_index_backlog"], 0.02)
        report("the index is rebuilt; lookups meanwhile", seconds=time.monotonic() - start, **spread(times))
        entries, rss = (await store.metrics())["kvbaton_index_entries"], store.process.memory_info().rss
        report("the store's memory", entries=entries, empty_mb=empty // 10**6, mb=rss // 10**6)

        await asyncio.sleep(1)
        report("placement with a lookup", **spread([await caller.place() for _ in range(1000)]))
        with store.frozen():
            report("the first placement after the store froze", ms=1000 * await caller.place())
            report("placement without a lookup", **spread([await caller.place() for _ in range(500)]))

        await asyncio.sleep(1)
        start = time.monotonic() + 1
        busy.set()
        await asyncio.sleep(1)
        before = store.cpu_seconds()
        times = await look_up_until(
            lambda metrics: not sending and metrics["kvbaton_index_backlog"] < BEHIND,
            1 / traffic.lookups_per_second,
        )
        report(
            "all are busy; lookups meanwhile",
            events_per_second=script.events // traffic.seconds,
            seconds_late=time.monotonic() - start - traffic.seconds,
            store_cores=(store.cpu_seconds() - before) / traffic.seconds,
            members=(await store.metrics())["kvbaton_members"],
            lookups=len(times),
            **spread(times),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("core", "service"))
    for each in fields(Traffic):
        parser.add_argument(f"--{each.name.replace('_', '-')}", type=type(each.default), default=each.default)
    options = vars(parser.parse_args())
    options["heartbeat"] = options["heartbeat"] or gather_seconds(options["workers"])
    part, traffic = options.pop("part"), Traffic(**options)
    random.seed(0)
    script = Script(traffic)
    gc.freeze()  # as the services do
    if part == "core":
        core(traffic, script)
    else:
        uvloop.run(service(traffic, script))


if __name__ == "__main__":
    main()
