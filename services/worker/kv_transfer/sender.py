"""The sending half of a handoff. Prefill to decode and live migration work the same way.

The sender announces chunks of pages as they become final, pauses the sequence, and announces the rest with the
handoff state. The receiver reads and acks each chunk. The sender then confirms that its lease held throughout.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from kvbaton.v1 import kvstore_pb2 as pb

from ..batching.scheduler import Scheduler
from ..kvcache.allocator import PROBE_PAGE
from ..kvcache.reshard import FULL, ReshardPlan, bundle_size, by_kind
from ..protocol.sequence import Sequence, SequenceState
from .bootstrap import HandoffFailed, TransferSession
from .peer_connector import PeerConnector
from .peers import Peers
from .transport import TransportError

CHUNK_BYTES = 1 << 30  # so that even over tcp, acks come often enough to count as progress
# A stream is paused while its last pages move. With more at once, those would queue behind the others' bulk.
MIGRATIONS_AT_ONCE = 4


@dataclass
class Lease:
    """The pages of one sequence that a receiver may read."""

    next_page: int  # the index in the sequence of the first page that has not been announced
    plan: ReshardPlan
    dp_rank: int
    chunks: int = 0
    pages: set[int] = field(default_factory=set)
    migrating: bool = False


class KVSender:
    """Offers sequences' pages to peers, under leases."""

    def __init__(
        self,
        schedulers: list[Scheduler],
        connector: PeerConnector,
        peers: Peers,
        longest: int,
        *,
        checksums: bool,
    ) -> None:
        """`longest` is the most tokens that a sequence can have on this worker."""
        self.leases: dict[int, Lease] = {}  # by room
        self._schedulers, self._connector, self._peers = schedulers, connector, peers
        self._longest, self._checksums = longest, checksums
        self._spec = schedulers[0].kv.spec

    def may_start_early(self, sequence: Sequence) -> bool:
        """Whether a prefill may take its pages before the receiver has reserved its own.

        In that order two full pools could deadlock, so it is allowed only where the prompt can block no other.
        """
        scheduler = self._schedulers[sequence.dp_rank]
        kv = scheduler.kv
        return (
            scheduler.idle and kv.num_slots > 1 and kv.reservations.fits_beside_any(sequence, self._longest)
        )

    async def send(self, session: TransferSession, sequence: Sequence) -> bool:
        """Hand a sequence to the receiver, which has reserved. Returns False if it finished here first."""
        lease = self.leases[session.room] = Lease(
            session.first_page or 0, self._peers.same_layout, sequence.dp_rank
        )
        self._connector.set_sending(sequence, True)
        try:
            with self._connector.attach(sequence, session):
                return await self._send(session, sequence, lease)
        finally:
            del self.leases[session.room]

    def take_back(self, sequence: Sequence) -> None:
        """A migration has failed, and the sequence continues here."""
        self._connector.set_sending(sequence, False)
        self._schedulers[sequence.dp_rank].unpause(sequence)

    def may_read(self, room: int, pages: Iterable[int]) -> bool:
        leased = self.leases[room].pages if room in self.leases else {PROBE_PAGE}
        return leased.issuperset(pages)

    async def _send(self, session: TransferSession, sequence: Sequence, lease: Lease) -> bool:
        migrating = sequence.pause_at is None  # a prefill has its pause set from the start
        if self._checksums:
            lease.plan = await self._receivers_plan(session)
        await _wait_locally(
            session, sequence, lambda: sequence.resident and not (migrating and self._crowded())
        )
        lease.migrating = migrating
        await self._announce_until_paused(session, sequence, lease)
        if not sequence.resident:
            return False
        spec, computed, prompt_length = (
            self._spec,
            sequence.num_computed_tokens,
            sequence.request.prompt_length,
        )
        handoff_state = pb.HandoffState(position=prompt_length, token_ids=sequence.tokens[prompt_length:])
        full = sequence.kv.pages[lease.next_page : spec.full_pages(computed)]
        hybrid = sequence.hybrid.pages[: spec.hybrid_pages_at(computed)]
        *earlier, last = by_kind(spec, full, hybrid) or [(FULL, [])]
        for kind, pages in earlier:
            await self._announce(session, lease, kind, pages)
        await self._announce(session, lease, *last, handoff_state)
        await session.until(lambda: session.acks == lease.chunks)
        session.confirmed = True
        session.send(confirm=pb.Confirm())
        return True

    async def _receivers_plan(self, session: TransferSession) -> ReshardPlan:
        receiver = session.peer
        assert receiver
        try:
            return await session.result(asyncio.ensure_future(self._peers.send_plan(receiver)))
        except TransportError as error:
            raise HandoffFailed(pb.CAUSE_TRANSFER, f"cannot reach {receiver.id}: {error}") from None

    def _crowded(self) -> bool:
        return sum(lease.migrating for lease in self.leases.values()) >= MIGRATIONS_AT_ONCE

    async def _announce_until_paused(
        self, session: TransferSession, sequence: Sequence, lease: Lease
    ) -> None:
        def fresh() -> list[int]:
            """Full pages, which no step will write again, that have not been announced."""
            return sequence.kv.pages[lease.next_page : sequence.num_computed_tokens // self._spec.page_size]

        while sequence.resident and not sequence.paused:
            if sequence.pause_at is not None:
                await self._announce(session, lease, FULL, fresh())
                await _wait_locally(session, sequence, lambda: sequence.paused or bool(fresh()))
            elif len(fresh()) > 1:
                await self._announce(session, lease, FULL, fresh())
                await session.until(lambda: session.acks == lease.chunks)
            else:  # the receiver has caught up, and only the last pages are left
                self._schedulers[sequence.dp_rank].pause(sequence)

    async def _announce(
        self,
        session: TransferSession,
        lease: Lease,
        kind: int,
        pages: list[int],
        handoff_state: pb.HandoffState | None = None,
    ) -> None:
        bundle = bundle_size(self._spec, kind)
        most = bundle * max(1, CHUNK_BYTES // (bundle * self._peers.page_bytes))
        chunks = [pages[at : at + most] for at in range(0, len(pages), most)] or (
            [[]] if handoff_state else []
        )
        lease.pages.update(pages)
        lease.next_page += len(pages)
        lease.chunks += len(chunks)
        for chunk in chunks:
            state = handoff_state if chunk is chunks[-1] else None
            session.send(
                chunk=pb.Chunk(pages=chunk, hybrid=kind != FULL, dp_rank=lease.dp_rank, handoff_state=state)
            )
            if chunk and self._checksums:
                copies = lease.plan.copies(kind, bundle, chunk, chunk, (lease.dp_rank, 0))
                slices = [each.source for each in copies]
                session.send(checksums=pb.Checksums(sums=await self._peers.checksums(slices)))


async def _wait_locally(session: TransferSession, sequence: Sequence, condition: Callable[[], bool]) -> None:
    """Wait for this worker's own queue or steps, which is no reason for the room to time out."""
    session.busy = lambda: True
    await session.until(lambda: sequence.state is SequenceState.FINISHED or condition())
    session.busy = lambda: False
