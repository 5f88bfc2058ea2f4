"""The KV cache manager: every page and slot of one pool. Plain policy: it only lists copies for the runner."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..protocol.scheduler_output import PageWrite, SchedulerOutput
from ..protocol.sequence import Sequence
from .admission import CacheHit, Reservations
from .connector import ExternalKV, KVConnector, PoolHit
from .hybrid import HybridManager
from .radix_cache import RadixCache
from .snapshots import Snapshot


@dataclass(slots=True)
class KVStep:
    """A step, and what must stay allocated for its copies until it ends."""

    step: SchedulerOutput = field(default_factory=SchedulerOutput)
    snapshots: list[Snapshot] = field(default_factory=list)
    # The sequences whose pages it copies before its rows, and how many tokens' KV those pages then hold.
    copying: dict[Sequence, int] = field(default_factory=dict)


class KVCacheManager:
    """Gives sequences their slots and pages, from the prefix cache, a KV connector or the free list."""

    def __init__(
        self,
        cache: RadixCache,
        connectors: Iterable[KVConnector],
        *,
        num_slots: int,
        reserve_tokens: int,
        snapshot_spacing: int,
    ) -> None:
        self.cache, self.spec, self.num_slots = cache, cache.kv_spec, num_slots
        self.admitted: dict[Sequence, None] = {}  # all that hold a slot and pages, as an ordered set
        self.reservations = Reservations(cache, self.admitted, reserve_tokens)
        self._connectors = tuple(connectors)
        self._hybrid, self._is_hybrid = HybridManager(cache, snapshot_spacing), self.spec.is_hybrid
        self._free_slots = list(reversed(range(num_slots)))

    # Admission

    def find_hit(self, sequence: Sequence) -> CacheHit:
        return self._find_hit(sequence)[0]

    def pool_hit(self, sequence: Sequence) -> PoolHit:
        return self._match(sequence)[2]

    def most_blocks(self, sequence: Sequence) -> int:
        """The longest prefix that a cache may supply. The last token must be computed, to get logits."""
        length = len(sequence.tokens)
        if sequence.request.logprobs and not sequence.transfer.receiving:
            length = min(length, sequence.next_logprob)  # a logprob needs logits, which no page holds
        return min(len(self.cache.keys.of(sequence)), max(0, length - 1) // self.spec.page_size)

    def num_external_tokens(self, sequence: Sequence) -> int:
        """The length of the prefix that a connector keeps for this very sequence."""
        external = self._lookup(sequence, PoolHit())[1]
        return external.num_tokens if external else 0

    def admit(self, sequence: Sequence, next_step: KVStep) -> CacheHit | None:
        """Give a sequence a slot, and pages for every token that it has. Returns None if it must wait."""
        if not self._free_slots:
            return None
        (hit, pool), fits = self._find_hit(sequence), self.reservations.fits
        if hit.snapshot and not self.admitted and not fits(sequence, hit):
            hit = CacheHit([], 0)  # the pool is too small for both the sequence and the snapshot
        if not fits(sequence, hit):
            return None
        taken = self.reservations.taken_by(sequence, hit) + self._hybrid.num_passing_pages(
            sequence, hit.reach
        )
        if not all(each.prepare_admission(sequence, pool, taken) for each in self._connectors):
            return None
        kv, num_tokens = sequence.kv, min(len(sequence.tokens), sequence.end - 1)
        self.cache.share(hit.pages)
        if hit.snapshot:
            self.cache.snapshots.acquire(hit.snapshot)
        kv.slot, kv.num_shared = self._free_slots.pop(), len(hit.pages)
        kv.num_pool_tokens = pool.num_tokens if hit.external else hit.num_tokens
        kv.pages = hit.pages + self.cache.allocate(self.spec.full_pages(num_tokens) - len(hit.pages))
        if self._is_hybrid:
            self._hybrid.start_window(sequence, hit.reach)
            self._hybrid.grow(sequence, self.spec.hybrid_pages_to_reach(num_tokens))
            if not hit.in_background:
                self._hybrid.choose_snapshots(sequence, hit.reach)
        self.admitted[sequence] = None
        self.reservations.add(sequence)
        self._start_load(sequence, hit, next_step)
        return hit

    def _match(self, sequence: Sequence) -> tuple[list[int], Snapshot | None, PoolHit]:
        most = self.most_blocks(sequence)
        pages = self.cache.match(sequence.keys.pages[:most])
        blocks, snapshot = len(pages), None
        if self._is_hybrid:
            blocks, snapshot = self._hybrid.find_snapshot(sequence, blocks if self.spec.full else most)
        return pages, snapshot, PoolHit(len(pages), blocks * self.spec.page_size, most, not self.admitted)

    def _find_hit(self, sequence: Sequence) -> tuple[CacheHit, PoolHit]:
        (pages, snapshot, pool), size = self._match(sequence), self.spec.page_size
        connector, external = self._lookup(sequence, pool)
        if not external:
            return CacheHit(pages[: pool.num_tokens // size], pool.num_tokens, snapshot), pool
        if self._is_hybrid:  # its window and state belong to the end of its prefix
            del pages[external.num_tokens // size :]
        return CacheHit(pages, len(pages) * size, None, connector, external), pool

    def _lookup(self, sequence: Sequence, pool: PoolHit) -> tuple[KVConnector | None, ExternalKV | None]:
        for connector in self._connectors:
            if external := connector.lookup(sequence, pool):
                return connector, external
        return None, None

    def _start_load(self, sequence: Sequence, hit: CacheHit, next_step: KVStep) -> None:
        if hit.snapshot:
            next_step.step.restores += zip(hit.snapshot.pages, sequence.hybrid.pages, strict=False)
            next_step.snapshots.append(hit.snapshot)
            next_step.copying[sequence] = hit.num_tokens
        elif hit.connector and hit.external:
            pages = self.filled(sequence, hit.external.num_tokens, sequence.kv.num_shared)
            if hit.in_background or pages:
                hit.connector.start_load(sequence, hit.external, pages, next_step.step)
            else:  # the radix cache had it all
                hit.connector.release(sequence)
            if pages and not hit.in_background:
                next_step.copying[sequence] = hit.external.num_tokens

    # Steps

    def can_decode(self) -> bool:
        """Whether there are pages for the next token of every sequence that can run."""
        available = self.cache.available
        if available >= len(self.admitted) * (1 + self.spec.window_groups):  # one more block for each
            return True
        return available >= sum(
            self._num_missing_pages(each, each.num_scheduled_tokens + 1)
            for each in self.admitted
            if each.resident and each.num_scheduled_tokens < each.num_tokens < each.end
        )

    def can_grow(self, num_sequences: int, num_tokens: int) -> bool:
        """Whether this many sequences can each get pages for `num_tokens` more, wherever they stand."""
        blocks = -(-num_tokens // self.spec.page_size)
        return num_sequences * blocks * (1 + self.spec.window_groups) <= self.cache.available

    def limit_chunk(self, sequence: Sequence, size: int) -> int:
        """How many of a sequence's next `size` tokens the cache allows in one step."""
        start = sequence.num_scheduled_tokens
        if self._is_hybrid:
            size = self._hybrid.limit_chunk(sequence, size)
        elif start + size <= len(sequence.kv.pages) * self.spec.page_size:
            return size
        while size and self._num_missing_pages(sequence, start + size) > self.cache.available:
            size //= 2
        return size

    def allocate_slots(self, sequence: Sequence, num_tokens: int, batch: KVStep, new_slot: bool) -> None:
        """Allocate and map what it lacks to compute up to `num_tokens`. With `new_slot`, nothing is mapped yet."""
        kv = sequence.kv
        if not (new_slot or self._is_hybrid) and num_tokens <= len(kv.pages) * self.spec.page_size:
            return
        step, mapped = batch.step, 0 if new_slot else len(kv.pages)
        if (missing := self.spec.full_pages(num_tokens) - len(kv.pages)) > 0:
            kv.pages += self.cache.allocate(missing)
        if len(kv.pages) > mapped:
            step.page_writes.append(PageWrite(kv.slot, mapped, kv.pages[mapped:]))
        if self._is_hybrid:
            if missing := self._hybrid.num_missing_pages(sequence, num_tokens):
                self._hybrid.grow(sequence, missing)
            step.page_writes += self._hybrid.map_pages(sequence, num_tokens, new_slot)
            due = sequence.hybrid.snapshots_at
            if due and due[-1] == num_tokens and (snapshot := self._hybrid.take_snapshot(sequence, step)):
                batch.snapshots.append(snapshot)

    def _num_missing_pages(self, sequence: Sequence, num_tokens: int) -> int:
        missing = max(0, self.spec.full_pages(num_tokens) - len(sequence.kv.pages))
        return missing + self._hybrid.num_missing_pages(sequence, num_tokens) if self._is_hybrid else missing

    def finish_step(self, batch: KVStep) -> None:
        self.reservations.invalidate()
        for snapshot in batch.snapshots:
            self.cache.snapshots.release(snapshot)
        for sequence in batch.copying:
            if sequence.resident:  # it was loaded, and not saved
                self.release_external(sequence)

    def finish_row(self, sequence: Sequence, size: int) -> None:
        """`size` more tokens are computed. A prompt's pages are cached at once, and an output's when it ends."""
        if size > 1:
            self.cache_full_pages(sequence)
        if self._is_hybrid:
            self._hybrid.slide(sequence)

    def cache_full_pages(self, sequence: Sequence) -> None:
        if self.spec.full:
            kv = sequence.kv
            kv.num_shared = self.cache.publish(self._computed_keys(sequence), kv.pages, kv.num_shared)

    def _computed_keys(self, sequence: Sequence) -> list[bytes]:
        blocks = sequence.num_computed_tokens // self.spec.page_size if sequence.kv.cacheable else 0
        return self.cache.keys.of(sequence)[:blocks]

    def mark_corrupt(self, sequence: Sequence) -> None:
        """A step in flight may have given it wrong KV, which no other sequence must get."""
        sequence.kv.cacheable = False
        self.cache.snapshots.flush()

    # Loads in the background

    def grow(self, sequence: Sequence, num_pages: int, *, hybrid: bool) -> bool:
        """Give a sequence at least this many pages of one kind, if there are enough."""
        missing = num_pages - len((sequence.hybrid if hybrid else sequence.kv).pages)
        if missing > self.cache.available:
            return False
        if missing > 0 and hybrid:
            self._hybrid.grow(sequence, missing)
        elif missing > 0:
            sequence.kv.pages += self.cache.allocate(missing)
        return True

    def finish_load(self, sequence: Sequence) -> None:
        self._hybrid.start_window(sequence, sequence.num_computed_tokens)
        if self._is_hybrid and not sequence.transfer.receiving:
            self._hybrid.choose_snapshots(sequence, sequence.num_computed_tokens)
        self.cache_full_pages(sequence)
        self.release_external(sequence)

    def quarantine(self, sequence: Sequence, pages: list[int]) -> None:
        """Take the pages of an abandoned load from their sequence, and keep them out of use."""
        unsafe = set(pages)
        sequence.kv.pages = [page for page in sequence.kv.pages if page not in unsafe]
        self._hybrid.disown(sequence, unsafe)
        self.reservations.quarantined += len(pages)

    def lift_quarantine(self, pages: list[int]) -> None:
        self.cache.allocator.give_back(pages)
        self.reservations.quarantined -= len(pages)

    # Giving pages up

    def preempt(self, sequence: Sequence, next_step: KVStep, *, save: bool) -> None:
        """Tell the connectors that it is about to lose its pages. With `save`, they may copy them first."""
        num_tokens = sequence.num_computed_tokens
        pages = self.filled(sequence, num_tokens) if save and num_tokens else []
        for connector in self._connectors:
            if connector.on_preempt(sequence, pages, next_step.step):
                next_step.copying[sequence] = num_tokens

    def free(self, sequence: Sequence) -> None:
        """Take back a sequence's slot and pages, which no step may touch any more. Full pages stay cached."""
        del self.admitted[sequence]
        kv, keys = sequence.kv, self._computed_keys(sequence)
        self.cache.release(keys if self.spec.full else [], kv.pages, kv.num_shared)
        self._hybrid.free(sequence)
        self._free_slots.append(kv.slot)
        kv.pages, kv.num_shared = [], 0
        for connector in self._connectors if keys else ():
            connector.on_cached(keys)

    def release_external(self, sequence: Sequence) -> None:
        for connector in self._connectors:
            connector.release(sequence)

    def filled(self, sequence: Sequence, num_tokens: int, first_page: int = 0) -> list[int]:
        """The pages of a prefix of this length: those of full attention from `first_page` on, then the others."""
        full = sequence.kv.pages[first_page : self.spec.full_pages(num_tokens)]
        return full + sequence.hybrid.pages[: self.spec.hybrid_pages_at(num_tokens)]

    def leaks(self) -> dict[str, int]:
        """What is neither free nor cached. Ask only when there is no sequence."""
        missing = {
            "pages": self.reservations.capacity - self.cache.available,
            "slots": self.num_slots - len(self._free_slots),
        }
        for connector in self._connectors:
            missing |= connector.leaks()
        return {kind: number for kind, number in missing.items() if number}
