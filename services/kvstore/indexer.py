"""Runs the index in the KV store: feeds it from heartbeats, gives it time, and answers lookups."""

import asyncio
import random
import time
from collections.abc import Iterable

from prometheus_client import Gauge, Histogram

from kvbaton.cluster.prefix_hash import INDEX_TOKENS
from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1 import kvstore_pb2 as pb

from .index import Index
from .members import Members, Registration

BEHIND = 200_000  # with a larger backlog, answers say that they are incomplete
GATHER_SECONDS = 0.02  # events wait this long for others, since a batch has a fixed cost
# gRPC's threads need the GIL, and a loop that only yields keeps it from them for seconds.
PAUSE_SECONDS = 0.002
LONGEST_TURN_SECONDS = 0.02
# Events wait until no worker has registered for the first of these times, but no longer than the second.
JOINING_SECONDS, PATIENCE_SECONDS = 0.05, 10.0
ENTRIES = Gauge(
    "kvbaton_index_entries", "Blocks of 256 tokens in the index, once for each worker that has them"
)
BYTES = Gauge("kvbaton_index_bytes", "The size of the index's array, which is most of its memory")
BACKLOG = Gauge("kvbaton_index_backlog", "Stored and removed blocks that the index has yet to apply")
SEARCH_SECONDS = Histogram(
    "kvbaton_index_search_seconds",
    "Time to search the index for one sequence",
    buckets=(0.00005, 0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.01),
)


class Indexer:
    """Entries belong to a Register stream, since only its first message has all that the worker holds.

    They are hidden while that registration has expired or another has replaced it, and go when the stream ends.
    """

    def __init__(self, members: Members) -> None:
        self.index = Index[Registration](members, random.Random())
        self._changed = Signal()
        self._joined_at = 0.0

    def feed(self, registration: Registration, events: Iterable[pb.CacheEvents]) -> None:
        if registration not in self.index:
            self.index.add(registration, sparse=registration.member.hybrid.ByteSize() > 0)
            self._joined_at = time.monotonic()
        self.index.update(registration, events)
        if self.index.has_work:
            self._changed.set()

    def drop(self, registration: Registration) -> None:
        if registration in self.index:
            self.index.drop(registration)
            self._changed.set()

    def answer(self, request: pb.LookupRequest) -> pb.LookupResponse:
        response = pb.LookupResponse(behind=self.index.backlog > BEHIND)
        for query in request.queries:
            began = time.perf_counter()
            holders, others = self.index.lookup(query.hashes)
            add = response.answers.add(others=others * INDEX_TOKENS).holders.add
            for registration, (pool, host, disk) in holders:
                add(
                    incarnation=registration.incarnation,
                    pool=pool * INDEX_TOKENS,
                    host=host * INDEX_TOKENS,
                    disk=disk * INDEX_TOKENS,
                )
            SEARCH_SECONDS.observe(time.perf_counter() - began)
        return response

    def set_gauges(self) -> None:
        ENTRIES.set(self.index.entries)
        BYTES.set(self.index.array_bytes)
        BACKLOG.set(self.index.backlog)

    async def run(self) -> None:
        while True:
            await self._changed.until(lambda: self.index.has_work)
            patience = time.monotonic() + PATIENCE_SECONDS
            await asyncio.sleep(GATHER_SECONDS)
            while self.index.has_work:
                # gRPC accepts one new stream in a few rounds of the event loop, so these must be short while a
                # fleet registers. Until it has, its workers look dead.
                if time.monotonic() < min(self._joined_at + JOINING_SECONDS, patience):
                    await asyncio.sleep(GATHER_SECONDS)
                else:
                    await self._take_turn()

    async def _take_turn(self) -> None:
        """Let heartbeats, rooms and lookups go first. Then work for as long as they did, so that neither starves."""
        paused = time.monotonic()
        await asyncio.sleep(PAUSE_SECONDS)
        now = time.monotonic()
        end = now + min(now - paused, LONGEST_TURN_SECONDS)
        self.index.work()
        while self.index.has_work and time.monotonic() < end:
            self.index.work()
