"""Points everything outside the product at the simulation: clocks, chance, threads, sockets and the process's exit.

Nothing is put back, so a simulation needs a process of its own.
"""

import asyncio
import gc
import logging
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import grpc

from kvbaton.observability import telemetry
from kvbaton.rpc import lifecycle, server
from kvbaton.worker.kv_transfer import link_speed
from kvbaton.worker.server import watchdog

from .rpc import Channel, Server

EPOCH = 1_800_000_000


def install(world, network, *, verbose):
    _clocks(world)
    _chance(world.rng)
    _log(world, verbose)
    gc.disable()  # a collection would run the `finally` blocks of killed processes
    sys.set_asyncgen_hooks(finalizer=lambda each: asyncio.create_task(each.aclose()))
    ThreadPoolExecutor.submit = lambda *args: asyncio.get_running_loop().submit(*args)
    grpc.aio.insecure_channel, grpc.aio.server = partial(Channel, network), partial(Server, network)
    server.bind = lambda *address: nullcontext(SimpleNamespace(getsockname=lambda: address))
    telemetry.start_http_server = lambda *_: (SimpleNamespace(server_port=0), None)
    lifecycle.os = SimpleNamespace(_exit=lambda status: world.fail("a process has crashed"))
    watchdog.threading = SimpleNamespace(Event=asyncio.Event, Thread=lambda **_: SimpleNamespace(start=tuple))
    os.fsync = lambda file: None


def _clocks(world):
    time.monotonic = time.perf_counter = link_speed.monotonic = lambda: world.now
    time.time = lambda: EPOCH + world.now
    time.time_ns = lambda: int(1e9 * time.time())


def _chance(rng):
    seed = random.Random.seed
    random.Random.seed = lambda self, given=None: seed(self, rng.getrandbits(64) if given is None else given)
    random._urandom = os.urandom = rng.randbytes
    random.seed(rng.getrandbits(64))

    def hash_of(self):
        return self.__dict__.get("_hash") or self.__dict__.setdefault("_hash", rng.getrandbits(60))

    # The order of a set of objects would depend on their addresses.
    for name, module in list(sys.modules.items()):
        for each in vars(module).values() if name.startswith("kvbaton.") else ():
            ours = isinstance(each, type) and each.__module__ == name
            if ours and each.__hash__ is object.__hash__ and each.__dictoffset__:
                each.__hash__ = hash_of


def _log(world, verbose):
    """Whatever the product logs as an error is a violation: a crash, a leak, or an exception that it did not expect."""

    folder = os.getcwd()

    class Handler(logging.Handler):
        def emit(self, record):
            line = f"{asyncio.get_running_loop().name}: {self.format(record)}".replace(folder, ".")
            if verbose:
                print(f"{world.now:.6f} {line}", file=sys.stderr)
            if record.levelno >= logging.ERROR:
                world.fail(line)

    logging.basicConfig(handlers=[Handler()], format="%(message)s", level=logging.ERROR, force=True)
    for name in ("kvbaton", __package__) if verbose else ():
        logging.getLogger(name).setLevel(logging.DEBUG)
