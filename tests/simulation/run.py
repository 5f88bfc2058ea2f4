"""One simulation from its seed, and many side by side."""

import asyncio
import multiprocessing
import os
import random
import tempfile
import traceback
from collections import Counter
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from prometheus_client import REGISTRY

from . import bugs, seams
from .cluster import Cluster, WorkerNode
from .faults import Faults
from .network import Network
from .users import Users
from .world import Process, World

STUCK_SECONDS = 200  # without the end of any sequence. A drain may take 120.
RECOVERY_SECONDS = 90
CALM_REQUESTS = 20
PROMPT_SECONDS = 0.7  # for a few messages, each with a hiccup
COUNTED = ("failovers", "migrations", "retractions", "rooms_ended", "cache_hit_tokens", "checksum_mismatches")


class Result(NamedTuple):
    seed: int
    violation: str | None
    counts: Counter
    trace: tuple  # equal in two runs only if they were the same


def simulate_all(seeds, requests, *, jobs=1, bug=None, tenants=False, verbose=False):
    """Yields the results in order. Each seed runs in a fresh copy of one process, so none depends on another."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with patch.dict(os.environ, PYTHONHASHSEED="0"):
        pool = context.Pool(jobs, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        yield from pool.imap(partial(_simulate, folder, requests, bug, tenants, verbose), seeds)


def _simulate(parent, requests, bug, tenants, verbose, seed):
    rng = random.Random(seed)
    world = World(rng)
    network, driver = Network(world, latency=rng.choice([1e-4, 1e-3, 5e-3])), Process(world, "simulation")
    if bug:
        bugs.plant(bug)
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        os.chdir(folder)
        seams.install(world, network, verbose=verbose)
        asyncio._set_running_loop(driver)
        cluster = Cluster(network, driver)
        faults = Faults(cluster)
        users = Users(cluster, faults, "aaab" if tenants else [""])
        try:
            world.run(task := driver.create_task(_story(cluster, faults, users, requests)))
            if task.done():
                task.result()
        except (Exception, asyncio.CancelledError):
            world.fail(traceback.format_exc())
    counts = users.counts + Counter({f"fault: {name}": count for name, count in faults.counts.items()})
    counts["virtual seconds"] = round(world.now - 1000)
    return Result(seed, world.violation, counts + _metrics(), (world.now, world.turns, users.digest))


async def _story(cluster, faults, users, requests):
    """Requests under faults, and then a mesh that must be whole again, and serve as if nothing had happened."""
    world = cluster.world
    for node in cluster.nodes:
        node.start()
    await _recover(cluster, faults)
    watching = asyncio.create_task(_watch(world, users))
    await users.send(requests, faults=True)
    await _recover(cluster, faults)
    await asyncio.sleep(2 * cluster.common["peer_timeout"])  # for connections to lost machines to time out
    await _recover(cluster, faults)
    faults.last_ended, failovers = 0.0, _metrics()["failovers"]
    await users.send(CALM_REQUESTS, faults=False)
    if _metrics()["failovers"] > failovers:
        world.fail("an attempt has failed after the last fault")
    await _recover(cluster, faults)
    watching.cancel()
    await _leave(cluster, users)
    await _recover(cluster, faults)


async def _leave(cluster, users):
    """Workers drop the request of a client that has gone. Steps are slow now, so it cannot end by itself."""
    for node in cluster.of(WorkerNode):
        node.process.job_seconds["step"] = 0.5
    await cluster.on_api_server(partial(users.ask_and_leave, PROMPT_SECONDS))
    await asyncio.sleep(PROMPT_SECONDS)
    if cluster.sequences():
        cluster.world.fail("a request goes on without its client")


async def _recover(cluster, faults):
    deadline = cluster.world.now + RECOVERY_SECONDS
    while leftovers := {"faults that do not end": faults.active} if faults.active else cluster.leftovers():
        if cluster.world.now > deadline:
            cluster.world.fail(f"the mesh does not recover: {leftovers}")
        await asyncio.sleep(0.1)


async def _watch(world, users):
    while world.now < users.last_progress + STUCK_SECONDS:
        await asyncio.sleep(1)
    world.fail(f"these requests do not end: {', '.join(users.open)}")


def _metrics():
    """What the product's own counters say has happened, in all processes together."""
    names = {f"kvbaton_{name}_total": name for name in COUNTED}
    samples = (
        sample for family in REGISTRY.restricted_registry(names).collect() for sample in family.samples
    )
    return Counter(
        {": ".join([names[each.name], *each.labels.values()]): int(each.value) for each in samples}
    )
