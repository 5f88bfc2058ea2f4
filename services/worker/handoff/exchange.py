"""The two halves of a handoff. Prefill to decode and live migration are the same exchange:

the owner posts pages as they become final, pauses, and posts the rest with the baton; the reader
reads and checks each post; the owner confirms that its lease held; the reader goes on.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest

from kvbaton.v1 import kvstore_pb2 as pb
from kvbaton.v1.mesh_pb2 import Peer

from .. import metrics
from ..batching.sequence import Sequence, State
from ..cache.pages import PROBE_PAGE
from ..engine import Engine
from .peers import Peers
from .rooms import HandoffFailed, Party
from .transport import Pool, TransportError

POST_BYTES = 1 << 30  # so that even over tcp, receipts come often enough to count as progress
# A stream is paused while its last pages move. With more at once, they would queue behind the others' bulk.
MIGRATIONS_AT_ONCE = 4


@dataclass
class Lease:
    posted: int  # index of the sequence's next page to post
    posts: int = 0
    pages: set[int] = field(default_factory=set)
    migrating: bool = False


class Exchange:
    def __init__(self, engine: Engine, pool: Pool, peers: Peers, *, checksums: bool) -> None:
        self.pages_received = 0
        self.leases: dict[int, Lease] = {}  # by room
        self._engine = engine
        self._pool = pool
        self._peers = peers
        self._checksums = checksums
        self._footprint = engine.planner.cache.footprint
        self._reads: Counter[str] = Counter()  # finished, by peer

    async def lend(self, party: Party, sequence: Sequence) -> bool:
        """Hand a sequence to the reader, which has reserved. Returns False if it finished here first."""
        lease = self.leases[party.room] = Lease(party.first_page or 0)
        running = sequence.pause_at is None  # a migration; a prefill has its pause set from the start
        sequence.lent = True
        try:
            await _own_turn(party, sequence, lambda: sequence.resident and not (running and self._crowded()))
            lease.migrating = running
            await self._post_until_paused(party, sequence, lease)
            if not sequence.resident:
                return False
            output = sequence.tokens[sequence.prompt_length :]
            baton, computed = pb.Baton(position=sequence.prompt_length, token_ids=output), sequence.computed
            rest = sequence.pages[lease.posted : self._footprint.full_pages(computed)]
            tail = sequence.tail[: self._footprint.tail_pages(computed, computed)]
            await self._post(party, lease, rest, None if tail else baton)
            if tail:
                await self._post(party, lease, tail, baton, tail=True)
            await party.until(lambda: party.receipts == lease.posts)
            party.confirmed = True
            party.say(confirm=pb.Confirm())
            return True
        finally:
            del self.leases[party.room]

    def may_read(self, room: int, pages: Iterable[int]) -> bool:
        leased = self.leases[room].pages if room in self.leases else {PROBE_PAGE}
        return leased.issuperset(pages)

    def _crowded(self) -> bool:
        return sum(lease.migrating for lease in self.leases.values()) >= MIGRATIONS_AT_ONCE

    async def _post_until_paused(self, party: Party, sequence: Sequence, lease: Lease) -> None:
        def fresh() -> list[int]:
            """Full pages, which no step will write again, that have not been posted."""
            return sequence.pages[lease.posted : sequence.computed // self._footprint.page_size]

        while sequence.resident and not sequence.paused:
            if sequence.pause_at is not None:
                await self._post(party, lease, fresh())
                await _own_turn(party, sequence, lambda: sequence.paused or bool(fresh()))
            elif len(fresh()) > 1:
                await self._post(party, lease, fresh())
                await party.until(lambda: party.receipts == lease.posts)
            else:  # the reader has caught up, and only the last pages are left
                self._engine.planner.pause(sequence)

    async def _post(
        self,
        party: Party,
        lease: Lease,
        pages: list[int],
        baton: pb.Baton | None = None,
        *,
        tail: bool = False,
    ) -> None:
        most = max(1, POST_BYTES // self._pool.page_bytes)
        parts = [pages[at : at + most] for at in range(0, len(pages), most)] or ([[]] if baton else [])
        lease.pages.update(pages)
        lease.posted += len(pages)
        lease.posts += len(parts)
        for part in parts:
            sums = await self._sums(part)
            party.say(
                post=pb.Post(
                    pages=part, checksums=sums, tail=tail, baton=baton if part is parts[-1] else None
                )
            )

    async def receive(self, party: Party, sequence: Sequence) -> None:
        """Fill the pages of a sequence that is in transfer, and let it run."""
        footprint, filled = (
            self._footprint,
            {False: sequence.shared, True: 0},
        )  # by whether they are the tail's
        most = {
            False: footprint.full_pages(sequence.max_length),
            True: footprint.least_tail(sequence.max_length),
        }
        party.say(reserve=pb.Reserve(first_page=sequence.shared))
        await party.until(lambda: party.peer)
        assert party.peer is not None
        self._peers.link(party.peer)  # connects while the owner computes
        while True:
            await party.until(lambda: party.posts)
            post = party.posts.popleft()
            held, index = sequence.tail if post.tail else sequence.pages, filled[post.tail]
            stop = filled[post.tail] = index + len(post.pages)
            if stop > most[post.tail]:
                raise HandoffFailed(pb.CAUSE_PROTOCOL, "more pages were posted than the sequence can have")
            if not self._engine.planner.extend(held, stop):
                raise HandoffFailed(
                    pb.CAUSE_TRANSFER, "the sequence outgrew the free pages while it was copied"
                )
            if post.pages:
                await self._read(party, party.peer, sequence, post, held[index:stop])
            party.say(receipt=pb.Receipt(transport=party.transport))
            if post.HasField("baton"):
                break
        tokens = [*sequence.tokens[: post.baton.position], *post.baton.token_ids]
        computed = len(tokens) - 1
        whole = filled == {
            False: footprint.full_pages(computed),
            True: footprint.tail_pages(computed, computed),
        }
        if (
            not whole
            or len(tokens) >= sequence.max_length
            or tokens[: len(sequence.tokens)] != sequence.tokens
        ):
            raise HandoffFailed(pb.CAUSE_PROTOCOL, "the baton does not fit the sequence")
        await party.until(lambda: party.confirmed)
        self._engine.planner.take_over(sequence, tokens)
        self._engine.poke()

    async def _read(
        self, party: Party, peer: Peer, sequence: Sequence, post: pb.Post, ours: list[int]
    ) -> None:
        seen = self._reads[peer.incarnation]

        def link_moves() -> bool:
            """This read may queue behind other rooms'. Their progress counts as its own."""
            nonlocal seen
            before, seen = seen, self._reads[peer.incarnation]
            return seen > before

        party.busy = link_moves
        slot = self._peers.link(peer)
        try:
            link = await party.result(slot)
            began = time.monotonic()
            await self._land(party, sequence, ours, link.read(party.room, list(post.pages), ours))
        except TransportError as error:
            self._peers.drop(peer, slot)
            raise HandoffFailed(pb.CAUSE_TRANSFER, f"cannot read the pages of {peer.id}: {error}") from None
        party.busy = lambda: False
        party.transport = link.path
        self._reads[peer.incarnation] += 1
        metrics.TRANSFER_SECONDS.labels(link.path).observe(time.monotonic() - began)
        metrics.TRANSFER_BYTES.labels(link.path).inc(len(ours) * self._pool.page_bytes)
        sums = await self._sums(ours)
        if sums != list(post.checksums):
            await party.until(
                lambda: True
            )  # an owner that has withdrawn may reuse its pages: that is no damage
            damaged = sum(a != b for a, b in zip_longest(sums, post.checksums))
            metrics.CHECKSUM_MISMATCHES.inc(damaged)
            raise HandoffFailed(pb.CAUSE_CHECKSUM, f"{damaged} pages from {peer.id} arrived damaged")
        self.pages_received += len(ours)

    async def _land(self, party: Party, sequence: Sequence, pages: list[int], read: Awaitable[None]) -> None:
        """A read cannot be cancelled. If it is given up, its pages stay in quarantine until it ends."""
        planner, reading = self._engine.planner, asyncio.ensure_future(read)

        def lift(_: object) -> None:
            planner.lift(pages)
            self._engine.poke()

        try:
            await party.result(reading)
        finally:
            if not reading.done():
                planner.quarantine(sequence, pages)
                reading.add_done_callback(lift)

    async def _sums(self, pages: list[int]) -> list[int]:
        return await asyncio.to_thread(self._pool.checksums, pages) if self._checksums and pages else []


async def _own_turn(party: Party, sequence: Sequence, condition: Callable[[], bool]) -> None:
    """Wait for this worker's own queue or steps, which is no reason for the room to time out."""
    party.busy = lambda: True
    await party.until(lambda: sequence.state is State.FINISHED or condition())
    party.busy = lambda: False
