"""The two halves of a handoff. Prefill to decode and live migration are the same exchange:

the owner posts pages as they become final, pauses, and posts the rest with the baton; the reader
reads and checks each post, and goes on; its tokens count once the owner confirms that its lease held.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest

from kvbaton.rpc.lifecycle import crash
from kvbaton.v1 import kvstore_pb2 as pb
from kvbaton.v1.mesh_pb2 import Peer

from .. import metrics
from ..engine.engine import Engine
from ..kvcache.allocator import PROBE_PAGE, Spans
from ..kvcache.reshard import FULL, STATE, WINDOW, ReshardPlan, our_spans, their_spans
from ..protocol.sequence import Sequence, SequenceState
from .bootstrap import HandoffFailed, TransferSession
from .peers import Peers
from .transport import ReadRefused, TransportError

CHUNK_BYTES = 1 << 30  # so that even over tcp, receipts come often enough to count as progress
# A stream is paused while its last pages move. With more at once, they would queue behind the others' bulk.
MIGRATIONS_AT_ONCE = 4


@dataclass
class Lease:
    posted: int  # index of the sequence's next page to post
    plan: ReshardPlan
    replica: int
    chunks: int = 0
    pages: set[int] = field(default_factory=set)
    migrating: bool = False


class Exchange:
    def __init__(self, engine: Engine, peers: Peers, *, checksums: bool) -> None:
        self.pages_received = 0
        self.leases: dict[int, Lease] = {}  # by room
        self._engine = engine
        self._page_bytes = sum(
            rank_pool.pool.page_bytes for rank_pool in peers.rank_pools[: peers.alike.our_shards]
        )
        self._peers = peers
        self._checksums = checksums
        self._kv_spec = kv_spec = engine.schedulers[0].cache.kv_spec
        self._bundles = {FULL: 1, WINDOW: kv_spec.window_groups, STATE: kv_spec.state_pages}
        self._reads: Counter[str] = Counter()  # finished, by peer

    async def send(self, session: TransferSession, sequence: Sequence) -> bool:
        """Hand a sequence to the reader, which has reserved. Returns False if it finished here first."""
        lease = self.leases[session.room] = Lease(
            session.first_page or 0, self._peers.alike, sequence.replica
        )
        running = sequence.pause_at is None  # a migration; a prefill has its pause set from the start
        self._engine.scheduler_of(sequence).lend(sequence)
        try:
            if self._checksums:
                lease.plan = await self._lending_plan(session)
            await _own_turn(
                session, sequence, lambda: sequence.resident and not (running and self._crowded())
            )
            lease.migrating = running
            await self._chunk_until_paused(session, sequence, lease)
            if not sequence.resident:
                return False
            output = sequence.tokens[sequence.prompt_length :]
            handoff_state, computed = (
                pb.HandoffState(position=sequence.prompt_length, token_ids=output),
                sequence.computed,
            )
            rest = sequence.pages[lease.posted : self._kv_spec.full_pages(computed)]
            tail = sequence.tail[: self._kv_spec.tail_pages(computed, computed)]
            state = self._kv_spec.state_pages
            last = [each for each in ((FULL, rest), (STATE, tail[:state]), (WINDOW, tail[state:])) if each[1]]
            for kind, pages in last[:-1]:
                await self._chunk(session, lease, kind, pages)
            await self._chunk(session, lease, *last[-1] if last else (FULL, []), handoff_state)
            await session.until(lambda: session.acks == lease.chunks)
            session.confirmed = True
            session.say(confirm=pb.Confirm())
            return True
        finally:
            del self.leases[session.room]

    def may_read(self, room: int, pages: Iterable[int]) -> bool:
        leased = self.leases[room].pages if room in self.leases else {PROBE_PAGE}
        return leased.issuperset(pages)

    async def _lending_plan(self, session: TransferSession) -> ReshardPlan:
        """The reader checks the pieces that it reads, so the owner must know what those are."""
        reader, me = session.peer, self._peers.me
        assert reader
        if (reader.tp, reader.pp) == (me.tp, me.pp):
            return self._peers.alike
        try:
            return (await session.result(self._peers.link(reader))).lending
        except TransportError as error:
            raise HandoffFailed(pb.CAUSE_TRANSFER, f"cannot reach {reader.id}: {error}") from None

    def _crowded(self) -> bool:
        return sum(lease.migrating for lease in self.leases.values()) >= MIGRATIONS_AT_ONCE

    async def _chunk_until_paused(self, session: TransferSession, sequence: Sequence, lease: Lease) -> None:
        def fresh() -> list[int]:
            """Full pages, which no step will write again, that have not been posted."""
            return sequence.pages[lease.posted : sequence.computed // self._kv_spec.page_size]

        while sequence.resident and not sequence.paused:
            if sequence.pause_at is not None:
                await self._chunk(session, lease, FULL, fresh())
                await _own_turn(session, sequence, lambda: sequence.paused or bool(fresh()))
            elif len(fresh()) > 1:
                await self._chunk(session, lease, FULL, fresh())
                await session.until(lambda: session.acks == lease.chunks)
            else:  # the reader has caught up, and only the last pages are left
                self._engine.scheduler_of(sequence).pause(sequence)

    async def _chunk(
        self,
        session: TransferSession,
        lease: Lease,
        kind: int,
        pages: list[int],
        handoff_state: pb.HandoffState | None = None,
    ) -> None:
        bundle = self._bundles[kind]
        most = bundle * max(1, CHUNK_BYTES // (bundle * self._page_bytes))
        parts = [pages[at : at + most] for at in range(0, len(pages), most)] or (
            [[]] if handoff_state else []
        )
        lease.pages.update(pages)
        lease.posted += len(pages)
        lease.chunks += len(parts)
        for part in parts:
            epilogue = handoff_state if part is parts[-1] else None
            session.say(
                chunk=pb.Chunk(pages=part, tail=kind != FULL, replica=lease.replica, handoff_state=epilogue)
            )
            if part and self._checksums:
                copies = lease.plan.copies(kind, bundle, part, part, (lease.replica, 0))
                pieces = [(each.their_rank, each.theirs, their_spans(each.cuts)) for each in copies]
                session.say(checksums=pb.Checksums(sums=await self._sums(pieces)))

    async def receive(self, session: TransferSession, sequence: Sequence) -> None:
        """Fill the pages of a sequence that is in transfer, and let it run. Its output counts once this returns."""
        kv_spec, filled = (
            self._kv_spec,
            {False: sequence.shared, True: 0},
        )  # by whether they are the tail's
        most = {
            False: kv_spec.full_pages(sequence.max_length),
            True: kv_spec.least_tail(sequence.max_length),
        }
        session.say(reserve=pb.Reserve(first_page=sequence.shared))
        await session.until(lambda: session.peer)
        assert session.peer is not None
        self._peers.link(session.peer)  # connects while the owner computes
        while True:
            await session.until(lambda: session.chunks)
            chunk = session.chunks.popleft()
            held, index = sequence.tail if chunk.tail else sequence.pages, filled[chunk.tail]
            stop = filled[chunk.tail] = index + len(chunk.pages)
            kind = FULL if not chunk.tail else STATE if index < kv_spec.state_pages else WINDOW
            if stop > most[chunk.tail] or len(chunk.pages) % self._bundles[kind]:
                raise HandoffFailed(pb.CAUSE_PROTOCOL, "more pages were posted than the sequence can have")
            if not self._engine.scheduler_of(sequence).extend(held, stop):
                raise HandoffFailed(
                    pb.CAUSE_TRANSFER, "the sequence outgrew the free pages while it was copied"
                )
            if chunk.pages:
                await self._read(session, session.peer, sequence, chunk, kind, held[index:stop])
            session.say(ack=pb.Ack(transport=session.transport))
            if chunk.HasField("handoff_state"):
                break
        tokens = [*sequence.tokens[: chunk.handoff_state.position], *chunk.handoff_state.token_ids]
        computed = len(tokens) - 1
        whole = filled == {
            False: kv_spec.full_pages(computed),
            True: kv_spec.tail_pages(computed, computed),
        }
        if (
            not whole
            or len(tokens) >= sequence.max_length
            or tokens[: len(sequence.tokens)] != sequence.tokens
        ):
            raise HandoffFailed(pb.CAUSE_PROTOCOL, "the baton does not fit the sequence")
        # Checksums have shown that the lease held, so the first step can hide the wait for the owner's word.
        await session.until(lambda: session.confirmed or self._checksums)
        self._engine.scheduler_of(sequence).take_over(sequence, tokens)
        self._engine.poke()
        await session.until(lambda: session.confirmed)

    async def _read(
        self,
        session: TransferSession,
        peer: Peer,
        sequence: Sequence,
        chunk: pb.Chunk,
        kind: int,
        ours: list[int],
    ) -> None:
        seen = self._reads[peer.incarnation]

        def link_moves() -> bool:
            """This read may queue behind other rooms'. Their progress counts as its own."""
            nonlocal seen
            before, seen = seen, self._reads[peer.incarnation]
            return seen > before

        session.busy = link_moves
        slot = self._peers.link(peer)
        try:
            link = await session.result(slot)
            began = time.monotonic()
            replicas = chunk.replica, sequence.replica
            copies = link.reading.copies(kind, self._bundles[kind], list(chunk.pages), ours, replicas)
            await self._land(session, sequence, ours, link.read(session.room, copies))
        except TransportError as error:
            if not isinstance(error, ReadRefused):
                self._peers.drop(peer, slot)
            raise HandoffFailed(pb.CAUSE_TRANSFER, f"cannot read the pages of {peer.id}: {error}") from None
        except HandoffFailed:
            raise
        except Exception as error:  # a pool that cannot be written will not get better
            crash(error)
        session.busy = lambda: False
        session.transport = link.path
        self._reads[peer.incarnation] += 1
        metrics.TRANSFER_SECONDS.labels(link.path).observe(time.monotonic() - began)
        metrics.TRANSFER_BYTES.labels(link.path).inc(len(ours) * self._page_bytes)
        if self._checksums:
            sums = await self._sums([(each.our_rank, each.ours, our_spans(each.cuts)) for each in copies])
            # This raises if the owner has withdrawn. It may reuse its pages then, which is no damage.
            await session.until(lambda: session.checksums)
            if differing := sum(a != b for a, b in zip_longest(sums, session.checksums.popleft())):
                metrics.CHECKSUM_MISMATCHES.inc(damaged := min(len(ours), differing))
                raise HandoffFailed(pb.CAUSE_CHECKSUM, f"{damaged} pages from {peer.id} arrived damaged")
        self.pages_received += len(ours)

    async def _land(
        self, session: TransferSession, sequence: Sequence, pages: list[int], reading: "asyncio.Future[None]"
    ) -> None:
        """A read cannot be cancelled. If it is given up, its pages stay in quarantine until it ends."""
        scheduler = self._engine.scheduler_of(sequence)

        def lift(_: object) -> None:
            scheduler.lift(pages)
            self._engine.poke()

        try:
            await session.result(reading)
        finally:
            if not reading.done():
                scheduler.quarantine(sequence, pages)
                reading.add_done_callback(lift)

    async def _sums(self, pieces: list[tuple[int, list[int], Spans]]) -> list[int]:
        """For each page of each (rank, pages, spans), in order."""
        rank_pools = self._peers.rank_pools
        work = [
            asyncio.to_thread(rank_pools[rank].pool.checksums, pages, spans) for rank, pages, spans in pieces
        ]
        try:
            if len(work) == 1:
                return await work[0]
            return [each for sums in await asyncio.gather(*work) for each in sums]
        except Exception as error:  # a pool that cannot be read will not get better
            crash(error)


async def _own_turn(session: TransferSession, sequence: Sequence, condition: Callable[[], bool]) -> None:
    """Wait for this worker's own queue or steps, which is no reason for the room to time out."""
    session.busy = lambda: True
    await session.until(lambda: sequence.state is SequenceState.FINISHED or condition())
    session.busy = lambda: False
