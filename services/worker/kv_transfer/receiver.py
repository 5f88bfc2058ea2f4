"""The receiving half of a handoff: it reads each chunk that the sender announces, checks it and acks it."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from itertools import zip_longest

from kvbaton.rpc.lifecycle import crash
from kvbaton.v1 import kvstore_pb2 as pb
from kvbaton.v1.mesh_pb2 import Peer

from .. import metrics
from ..batching.scheduler import Scheduler
from ..kvcache.reshard import FULL, STATE, WINDOW, bundle_size
from ..protocol.sequence import Sequence, SequenceState
from .bootstrap import HandoffFailed, TransferSession
from .peers import Peers
from .transport import ReadRefused, TransportError


class KVReceiver:
    """Reads peers' pages into this worker's pool."""

    def __init__(
        self,
        schedulers: list[Scheduler],
        peers: Peers,
        load_ahead: Callable[[Sequence], int],
        *,
        checksums: bool,
    ) -> None:
        """`load_ahead` starts to load what this worker's own tiers have, and returns the first page that they lack."""
        self.pages_received = 0
        self._schedulers, self._peers, self._load_ahead = schedulers, peers, load_ahead
        self._checksums, self._spec = checksums, schedulers[0].kv.spec
        self._finished_reads: Counter[str] = Counter()  # by the peer's incarnation

    async def reserve(self, session: TransferSession, sequence: Sequence, queue: Callable[[], None]) -> None:
        """Call `queue`, which gives the sequence to its scheduler, and wait until the sequence has pages."""
        queue()
        session.busy = lambda: sequence.state is SequenceState.PREALLOC
        await session.until(lambda: sequence.state is SequenceState.TRANSFER)
        session.first_page = self._load_ahead(sequence)
        session.send(reserve=pb.Reserve(first_page=session.first_page))

    async def receive(self, session: TransferSession, sequence: Sequence) -> None:
        """Fill a sequence's reserved pages, and let it run. Its output counts only once this has returned."""
        spec, scheduler, max_length = (
            self._spec,
            self._schedulers[sequence.dp_rank],
            sequence.request.max_length,
        )
        # Both are indexed by whether the pages are hybrid ones.
        filled = [session.first_page or 0, 0]
        most = [spec.full_pages(max_length), spec.hybrid_pages_to_reach(max_length)]
        await session.until(lambda: session.peer)
        assert session.peer is not None
        self._peers.link(session.peer)  # connects while the sender computes
        while True:
            await session.until(lambda: session.chunks)
            chunk = session.chunks.popleft()
            hybrid, first = chunk.hybrid, filled[chunk.hybrid]
            stop = filled[hybrid] = first + len(chunk.pages)
            kind = FULL if not hybrid else STATE if first < spec.state_pages else WINDOW
            if stop > most[hybrid] or len(chunk.pages) % bundle_size(spec, kind):
                raise HandoffFailed(pb.CAUSE_PROTOCOL, "more pages were sent than the sequence can have")
            if not scheduler.kv.grow(sequence, stop, hybrid=hybrid):
                raise HandoffFailed(
                    pb.CAUSE_TRANSFER, "the sequence outgrew the free pages while it was copied"
                )
            if chunk.pages:
                ours = (sequence.hybrid if hybrid else sequence.kv).pages[first:stop]
                await self._read(session, session.peer, sequence, chunk, kind, ours)
            session.send(ack=pb.Ack(transport=session.transport))
            if chunk.HasField("handoff_state"):
                break
        tokens = [*sequence.tokens[: chunk.handoff_state.position], *chunk.handoff_state.token_ids]
        whole = filled == [spec.full_pages(len(tokens) - 1), spec.hybrid_pages_at(len(tokens) - 1)]
        if not whole or len(tokens) >= max_length or tokens[: len(sequence.tokens)] != sequence.tokens:
            raise HandoffFailed(pb.CAUSE_PROTOCOL, "the handoff state does not fit the sequence")
        # Checksums have shown that the lease held, so the first step can overlap the wait for the confirmation.
        await session.until(
            lambda: (session.confirmed or self._checksums) and not sequence.num_steps_in_flight
        )
        scheduler.finish_handoff(sequence, tokens)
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
        seen = self._finished_reads[peer.incarnation]

        def link_is_moving() -> bool:
            """This read may queue behind those of other rooms. Their progress counts as its own."""
            nonlocal seen
            before, seen = seen, self._finished_reads[peer.incarnation]
            return seen > before

        session.busy = link_is_moving
        connecting = self._peers.link(peer)
        try:
            link = await session.result(connecting)
            began, dp_ranks = time.monotonic(), (chunk.dp_rank, sequence.dp_rank)
            copies = link.receive_plan.copies(
                kind, bundle_size(self._spec, kind), list(chunk.pages), ours, dp_ranks
            )
            read = link.read(session.room, copies)
            link.speed.track(read, len(ours) * self._peers.page_bytes)
            try:
                await session.result(read)
            finally:
                quarantine_unless_done(self._schedulers[sequence.dp_rank], sequence, ours, read)
        except TransportError as error:
            if not isinstance(error, ReadRefused):
                self._peers.drop(peer, connecting)
            raise HandoffFailed(pb.CAUSE_TRANSFER, f"cannot read the pages of {peer.id}: {error}") from None
        except HandoffFailed:
            raise
        except Exception as error:  # a pool that cannot be written will not recover
            crash(error)
        session.busy = lambda: False
        session.transport = link.path
        self._finished_reads[peer.incarnation] += 1
        metrics.TRANSFER_SECONDS.labels(link.path).observe(time.monotonic() - began)
        metrics.TRANSFER_BYTES.labels(link.path).inc(len(ours) * self._peers.page_bytes)
        if self._checksums:
            sums = await self._peers.checksums([each.target for each in copies])
            # This raises if the sender has withdrawn. It may have reused its pages then, which is not damage.
            await session.until(lambda: session.checksums)
            if differing := sum(a != b for a, b in zip_longest(sums, session.checksums.popleft())):
                metrics.CHECKSUM_MISMATCHES.inc(damaged := min(len(ours), differing))
                raise HandoffFailed(pb.CAUSE_CHECKSUM, f"{damaged} pages from {peer.id} arrived damaged")
        self.pages_received += len(ours)


def quarantine_unless_done(
    scheduler: Scheduler, sequence: Sequence, pages: list[int], read: "asyncio.Future[None]"
) -> None:
    """A read cannot be cancelled. If it is abandoned, its pages stay in quarantine until it ends."""
    if not read.done():
        scheduler.kv.quarantine(sequence, pages)
        read.add_done_callback(lambda _: scheduler.lift_quarantine(pages))
