"""Asks the KV store's index who holds a prefix, and does without it while no replica answers quickly."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Container, Sequence
from dataclasses import dataclass, field

import grpc
from prometheus_client import Counter, Histogram

from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1.kvstore_pb2 import LookupRequest, LookupResponse, PrefixHolders
from kvbaton.v1.kvstore_pb2_grpc import KvStoreStub

from .routing.prefixes import IndexAnswer, Reach

log = logging.getLogger(__name__)
DEADLINE_SECONDS = 0.03
MOST_HASHES = 8192  # in the queries that one replica has yet to answer, so that it can answer them in time
QUERY_HASHES = 32  # what a query costs beside its hashes
FIRST_REST_SECONDS, LONGEST_REST_SECONDS = 0.05, 5.0  # before a replica that was late is tried again
LOOKUPS = Counter("kvbaton_index_lookups", "Lookups by outcome: answered, late or skipped", ["outcome"])
LOOKUP_SECONDS = Histogram(
    "kvbaton_index_lookup_seconds",
    "Time from a lookup to the KV store's answer",
    buckets=(0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, DEADLINE_SECONDS, 0.1, 1),
)
OnAnswer = Callable[[IndexAnswer | None], None]


@dataclass(slots=True)
class _Query:
    last_hash: int  # it covers the earlier ones
    size: int
    asked: float
    waiters: list[OnAnswer]


@dataclass(eq=False)
class _Replica:
    address: str
    outbox: Outbox[LookupRequest] = field(default_factory=lambda: Outbox(LookupRequest))
    queries: deque[_Query] = field(default_factory=deque)  # not answered yet
    by_last_hash: dict[int, _Query] = field(default_factory=dict)
    size: int = 0  # of those queries
    quick: bool = False  # whether it gets queries. If not, it gets an empty one now and then.
    rest: float = FIRST_REST_SECONDS
    timer: asyncio.TimerHandle | None = None


class Lookups:
    """Keeps a stream to every replica. One that misses the deadline is not waited for until it is quick again."""

    def __init__(
        self, mesh: Mesh, listed_by: Callable[[str], Container[str]], on_answers: Callable[[], None]
    ) -> None:
        """`listed_by` gives a replica's registered workers. `on_answers` is called after each batch of answers."""
        self._mesh = mesh
        self._listed_by = listed_by
        self._on_answers = on_answers
        self._replicas: set[_Replica] = set()

    def ask(self, hashes: Sequence[int], on_answer: OnAnswer) -> bool:
        """If this returns True, `on_answer` is called once, by the deadline. It gets None if no answer came."""
        quick = [each for each in self._replicas if each.quick]
        for replica in quick:
            if query := replica.by_last_hash.get(hashes[-1]):
                query.waiters.append(on_answer)
                return True
        chosen = min(quick, key=lambda each: each.size, default=None)
        if chosen is None or chosen.size >= MOST_HASHES:
            LOOKUPS.labels("skipped").inc()
            return False
        query = _Query(hashes[-1], QUERY_HASHES + len(hashes), time.monotonic(), [on_answer])
        chosen.queries.append(query)
        chosen.by_last_hash[query.last_hash] = query
        chosen.size += query.size
        chosen.outbox.draft.queries.add(hashes=hashes)
        if len(chosen.queries) == 1:
            self._set_deadline(chosen)
        return True

    async def connect(self, address: str) -> None:
        async def look_up(channel: grpc.aio.Channel) -> AsyncGenerator[None, None]:
            await channel.channel_ready()
            replica = _Replica(address)
            self._replicas.add(replica)
            probed = _probe(replica)
            try:
                async for response in replica.outbox.exchange(KvStoreStub(channel).Lookup, self._mesh):
                    if response.answers:
                        self._receive(replica, response)
                    else:
                        replica.quick = time.monotonic() - probed < DEADLINE_SECONDS / 2
                    if not (replica.quick or replica.queries):
                        await asyncio.sleep(replica.rest)
                        replica.rest = min(2 * replica.rest, LONGEST_REST_SECONDS)
                        probed = _probe(replica)
                    yield
            finally:
                self._replicas.remove(replica)
                self._give_up(replica)

        await self._mesh.stay_connected(address, look_up)

    def _receive(self, replica: _Replica, response: LookupResponse) -> None:
        covers = () if response.behind else self._listed_by(replica.address)
        for holders in response.answers:
            query = replica.queries.popleft()
            del replica.by_last_hash[query.last_hash]
            replica.size -= query.size
            LOOKUP_SECONDS.observe(time.monotonic() - query.asked)
            if query.waiters:
                LOOKUPS.labels("answered").inc()
                answer = read_answer(holders, query.asked, covers)
                for waiter in query.waiters:
                    waiter(answer)
        if replica.quick:
            replica.rest = max(replica.rest / 2, FIRST_REST_SECONDS)
            self._set_deadline(replica)
            self._on_answers()

    def _set_deadline(self, replica: _Replica) -> None:
        if replica.timer:
            replica.timer.cancel()
        if replica.queries:
            left = replica.queries[0].asked + DEADLINE_SECONDS - time.monotonic()
            replica.timer = asyncio.get_running_loop().call_later(left, self._give_up, replica)

    def _give_up(self, replica: _Replica) -> None:
        replica.quick = False
        if replica.timer:
            replica.timer.cancel()
        if late := [query for query in replica.queries if query.waiters]:
            log.debug("the KV store at %s is late with %d lookups", replica.address, len(late))
            LOOKUPS.labels("late").inc(len(late))
            for query in late:
                while query.waiters:
                    query.waiters.pop()(None)
            self._on_answers()


def read_answer(message: PrefixHolders, asked: float, covers: Container[str]) -> IndexAnswer:
    holders = {each.incarnation: Reach(each.pool, each.host, each.disk) for each in message.holders}
    return IndexAnswer(asked, holders, message.others, covers)


def _probe(replica: _Replica) -> float:
    replica.outbox.draft.Clear()
    return time.monotonic()
