"""A worker's tiers as one: what the rest of the worker asks of them."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from kvbaton.cluster.desired_state import CALM_SECONDS, POLL_SECONDS
from kvbaton.cluster.flush_record import FlushRecord
from kvbaton.cluster.prefix_hash import DISK, HOST, INDEX_TOKENS, PEER, POOL, SHARED
from kvbaton.config.settings import WorkerSettings
from kvbaton.errors import RequestError, StartupError
from kvbaton.rpc.lifecycle import Signal
from kvbaton.rpc.server import Mesh
from kvbaton.v1.admin_pb2 import CacheTier
from kvbaton.v1.mesh_pb2 import PrefixSource

from ..batching.scheduler import Scheduler
from ..kv_transfer.peers import Peers
from ..kvcache.keys import Changed, namespace_of
from ..kvcache.reshard import PageLayout
from ..protocol.sequence import Sequence, SequenceState
from .accounts import Account
from .borrower import Borrower, LoanConnector
from .disk import DiskStorage
from .host_connector import HostConnector
from .host_tier import HostTier
from .inventory import Inventory
from .mooncake import MooncakeStorage
from .storage import Scope, Storage
from .storage_tier import Rank, StorageTier
from .stored_pages import StoredPages

log = logging.getLogger(__name__)
FLUSH_SECONDS = 1.0  # for which a flush waits until the storages are empty
SHARE_SECONDS = 5.0  # for which a request waits for another's read of the same prefix


def check_tiers(settings: WorkerSettings) -> None:
    """Refuse the flags that cannot work, before the weights load."""
    for flag, value in (("--disk-cache", settings.disk_cache), ("--shared-cache", settings.shared_cache)):
        if value and not settings.prefix_cache:
            raise StartupError(f"{flag} keeps prefixes, so it cannot go with --no-prefix-cache")
        if value and settings.host_cache_gib == 0:
            raise StartupError(f"pages reach {flag} through host memory, so --host-cache-gib cannot be 0")
    for storage in _storages(settings, 1, lambda stored, removed: None).values():
        storage.close()


def _storages(settings: WorkerSettings, page_bytes: int, on_disk_change: Changed) -> dict[str, Storage]:
    """The quicker first."""
    storages: dict[str, Storage] = {}
    if settings.disk_cache:
        folder, size = Path(settings.disk_cache).expanduser(), int(settings.disk_cache_gib * (1 << 30))
        storages[DISK] = DiskStorage(folder, settings.role, size, page_bytes, on_disk_change)
    if settings.shared_cache:
        host = settings.advertise_host or settings.host
        storages[SHARED] = MooncakeStorage(settings.shared_cache, host, page_bytes)
    return storages


def _is_fetching(sequence: Sequence) -> bool:
    awaits_loan = sequence.tiers.loan is not None and sequence.state is SequenceState.PREALLOC
    return sequence.tiers.fetching or awaits_loan or sequence.state is SequenceState.TRANSFER


class Tiers:
    """Finds a request's prefix before it is queued, counts the hits, and passes flushes and new weights on."""

    def __init__(
        self,
        settings: WorkerSettings,
        schedulers: list[Scheduler],
        connectors: list[HostConnector],
        loans: LoanConnector,
        peers: Peers,
        unsharded: PageLayout,
        token_seconds: Callable[[], float],
    ) -> None:
        """There is a scheduler and a host connector for each DP rank."""
        self.inventory, self.flushes = Inventory(), 0
        self.stepped = Signal()
        self.on_change: Callable[[], object] = lambda: None
        self._schedulers, self._peers, spec = schedulers, peers, schedulers[0].kv.spec
        self._flush = ""
        self._recorded_flush: str | None = None  # None until the record has been read
        self._fetching: WeakValueDictionary[bytes, Sequence] = WeakValueDictionary()  # by `_next_key`
        self._settled = False  # whether the worker has the weights that it should
        token_bytes = peers.page_bytes / spec.page_size if spec.full else 0
        self._accounts = {name: Account(name, token_bytes, token_seconds) for name in (POOL, HOST, PEER)}
        shards = len(peers.rank_pools) // len(schedulers)
        self._hosts = [
            HostTier(connector, scheduler, peers.rank_pools[at * shards :][:shards], self._accounts[HOST])
            for at, (connector, scheduler) in enumerate(zip(connectors, schedulers, strict=True))
        ]
        for connector in connectors:
            connector.cache.on_change.append(partial(self.inventory.note, POOL))
            connector.host.on_change = partial(self._note, HOST)
        self._borrower = Borrower(
            schedulers, peers, Mesh(settings), self._accounts[PEER], self.load_ahead, self.stepped
        )
        loans.start = self._borrower.start
        loop = asyncio.get_running_loop()

        def on_disk_change(stored: list[bytes], removed: list[bytes]) -> None:
            loop.call_soon_threadsafe(self._note, DISK, stored, removed)

        self._storages: list[StorageTier] = []
        for name, storage in _storages(settings, unsharded.page_bytes, on_disk_change).items():
            ranks = [Rank(each, StoredPages(each.shards, unsharded, spec)) for each in self._hosts]
            self._accounts[name] = Account(name, token_bytes, token_seconds)
            self._storages.append(StorageTier(storage, ranks, self._accounts[name]))

    async def run(self, host_pages: int, flushes: FlushRecord) -> None:
        """Pin host memory, and write to the storages until cancelled."""
        pinning = (each.pin(host_pages) for each in self._hosts if host_pages)
        await asyncio.gather(
            *pinning, self._follow_flushes(flushes), *(each.run() for each in self._storages)
        )

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._storages))

    async def finish_writing(self, timeout: float) -> None:
        if not all(await asyncio.gather(*(each.written(timeout) for each in self._storages))):
            log.warning("leaving before all cached prefixes are stored")

    def after_step(self) -> None:
        self.stepped.set()
        for each in self._hosts:
            each.connector.saver.run_ahead()

    # For a request

    async def fetch(self, sequence: Sequence, source: PrefixSource) -> None:
        """Before a sequence is queued to compute its prompt: bring its prefix near, or choose a peer to lend it."""
        if not (self._storages or source.tokens) or not (wanted := self._next_key(sequence)):
            return
        if other := self._fetching.get(wanted):  # as when several requests come with one history
            await self.stepped.until(lambda: not _is_fetching(other), SHARE_SECONDS)
            wanted = self._next_key(sequence) or wanted
        self._fetching[wanted], sequence.tiers.fetching = sequence, True
        try:
            loan = await self._borrower.consider(sequence, source) if source.tokens else None
            for storage in self._storages:
                await storage.fetch(sequence, loan.tokens + INDEX_TOKENS if loan else 0)
        finally:
            sequence.tiers.fetching = False
            self.stepped.set()
        if loan and loan.tokens > (known := self._schedulers[sequence.dp_rank].kv.find_hit(sequence).reach):
            sequence.tiers.loan = loan._replace(known=known)

    def _next_key(self, sequence: Sequence) -> bytes | None:
        """Of the first page that the worker lacks."""
        kv = self._schedulers[sequence.dp_rank].kv
        block = kv.find_hit(sequence).reach // kv.spec.page_size
        return sequence.keys.pages[block] if block < kv.most_blocks(sequence) else None

    def expect_handoff(self, sequence: Sequence, source: PrefixSource) -> None:
        sequence.tiers.lent_from_here = source.peer.incarnation == self._peers.me.incarnation

    def load_ahead(self, sequence: Sequence, path: str | None = None) -> int:
        """A peer is to fill a sequence's pages. Returns the first that it must, since host memory has the others."""
        # That link is several times as quick, and its two ends may share the one to host memory.
        if (path or self._peers.path) == "cuda_ipc" and not sequence.tiers.lent_from_here:
            return sequence.kv.num_shared
        tier = self._hosts[sequence.dp_rank]
        return tier.connector.load_ahead(sequence, tier.scheduler.kv.most_blocks(sequence))

    def count_hits(self, sequence: Sequence) -> dict[str, int]:
        """Call this once it can run. Returns its cached tokens, by the tier where they were found."""
        hits = {POOL: min(sequence.kv.num_pool_tokens, sequence.num_cached_tokens)}
        for read in sequence.tiers.reads:
            if read.tier != HOST:  # what a storage supplies passes through host memory
                hits[read.tier] = min(read.tokens, sequence.num_cached_tokens - sum(hits.values()))
        hits[HOST] = sequence.num_cached_tokens - sum(hits.values())
        hits = {tier: tokens for tier, tokens in hits.items() if tokens}
        for tier, tokens in hits.items():
            self._accounts[tier].hit(tokens)
        return hits

    # For administration

    def describe(self) -> list[CacheTier]:
        accounts, connectors = self._accounts, [each.connector for each in self._hosts]
        self._borrower.expect(self._peers.path)
        pools, hosts = [each.cache for each in connectors], [each.host for each in connectors]
        return [
            *(
                accounts[name].describe(
                    sum(each.total for each in caches),
                    sum(each.total - each.allocator.free for each in caches),
                )
                for name, caches in ((POOL, pools), (HOST, hosts))
            ),
            *(each.account.describe(each.storage.capacity, each.storage.used) for each in self._storages),
            accounts[PEER].describe(),
        ]

    def set_weights(self, fingerprint: Mapping[str, str]) -> None:
        """Call this while there is no sequence. What other weights have computed is never found again."""
        for each in self._schedulers:
            each.kv.cache.keys.namespace = namespace_of(fingerprint)
        self._flush_memory()
        self._point_storages()

    def set_settled(self, settled: bool) -> None:
        """The storages are not touched while the weights are about to change, which would empty a disk."""
        self._settled = settled
        for each in self._storages if settled else ():
            each.expect_requests()
        self._point_storages()

    async def _follow_flushes(self, record: FlushRecord) -> None:
        """A flush that this worker was not called for has happened while it was down, or could not be reached."""
        while self._storages:
            with suppress(RequestError):
                recorded, before = await record.read(), self._recorded_flush
                self._recorded_flush = recorded
                if recorded not in (before, self._flush):
                    self._flush = recorded
                    self._flush_memory()
                self._point_storages()
            await asyncio.sleep(POLL_SECONDS / 10 if self._recorded_flush is None else CALM_SECONDS)

    async def flush(self, flush: str) -> int:
        """Empty every tier. Returns the pages of the pool that became free."""
        self._flush, freed = flush, self._flush_memory()
        self._point_storages()
        await asyncio.gather(*(each.opened(FLUSH_SECONDS) for each in self._storages))
        return freed

    async def leave_pool(self) -> None:
        """Before the pool is freed. The other tiers keep what they have."""
        self._flush_pool()
        for each in self._hosts:
            await each.saves_ended()

    def _flush_memory(self) -> int:
        for each in self._hosts:
            each.connector.host.flush()
        return self._flush_pool()

    def _flush_pool(self) -> int:
        self.flushes += 1
        self.on_change()
        for tower in filter(None, (each.tower for each in self._schedulers)):
            tower.flush()
        return sum(each.kv.cache.flush() for each in self._schedulers)

    def _point_storages(self) -> None:
        scope = Scope(self._schedulers[0].kv.cache.keys.namespace.hex(), self._flush)
        for each in self._storages:
            each.follow(scope if self._settled and self._recorded_flush is not None else None)

    def _note(self, tier: str, stored: list[bytes], removed: list[bytes]) -> None:
        self.inventory.note(tier, stored, removed)
        self.on_change()
