"""Reads a prefix from the worker that the scheduler has named, straight into a sequence's pages."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing

import grpc

from kvbaton.rpc.lifecycle import Signal, spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1.mesh_pb2 import PrefixSource
from kvbaton.v1.worker_pb2 import LendRequest, LendResponse

from .. import metrics
from ..batching.scheduler import Scheduler
from ..kv_transfer.peers import Peers
from ..kv_transfer.rank_links import RankLinks
from ..kv_transfer.receiver import quarantine_unless_done
from ..kv_transfer.transport import ReadRefused, TransportError
from ..kvcache.connector import ExternalKV, KVConnector, PoolHit
from ..kvcache.reshard import prefix_copies
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Loan, Sequence
from .accounts import Account

log = logging.getLogger(__name__)
CONNECT_SECONDS = 0.5
# Bytes a second that each path does at best. A worker measures whether it does less.
PATH_SPEEDS = {"cuda_ipc": 200e9, "cma": 4e9, "emulated": 1e9, "tcp": 1e9, "grpc": 0.9e9}
RDMA_SPEED = 40e9


class LoanConnector(KVConnector):
    """Has a sequence wait for the loan that `Borrower.consider` has chosen. It is tried once."""

    start: Callable[[Sequence], None]

    def lookup(self, sequence: Sequence, pool: PoolHit) -> ExternalKV | None:
        loan = sequence.tiers.loan
        if loan and pool.most_blocks and loan.tokens > pool.num_tokens:
            return ExternalKV(loan.tokens, in_background=True)
        return None

    def start_load(
        self, sequence: Sequence, external: ExternalKV, pages: list[int], step: SchedulerOutput
    ) -> None:
        self.start(sequence)

    def on_preempt(self, sequence: Sequence, pages: list[int], step: SchedulerOutput) -> bool:
        sequence.tiers.loan = None
        return False


class Borrower:
    """If the peer has nothing or anything goes wrong, the sequence is admitted again without it."""

    def __init__(
        self,
        schedulers: list[Scheduler],
        peers: Peers,
        mesh: Mesh,
        account: Account,
        load_ahead: Callable[[Sequence, str], int],
        stepped: Signal,
    ) -> None:
        self._schedulers, self._peers, self._mesh = schedulers, peers, mesh
        self._account, self._load_ahead, self._stepped = account, load_ahead, stepped
        self._spec = schedulers[0].kv.spec

    def expect(self, path: str) -> None:
        self._account.least_byte_seconds = 1 / PATH_SPEEDS.get(path, RDMA_SPEED)

    async def consider(self, sequence: Sequence, source: PrefixSource) -> Loan | None:
        """The loan to ask for, if reading from the source is quicker than computing."""
        kv, size = self._schedulers[sequence.dp_rank].kv, self._spec.page_size
        tokens = min(source.tokens // size, kv.most_blocks(sequence)) * size
        known = kv.find_hit(sequence).reach
        if tokens <= known or source.peer.incarnation == self._peers.me.incarnation:
            return None
        if not (connecting := self._peers.link(source.peer)).done():
            await asyncio.wait([connecting], timeout=CONNECT_SECONDS)
        if not connecting.done() or connecting.exception():
            return None
        self.expect(connecting.result().path)
        patience = self._account.patience(tokens - known, self._nbytes(known, tokens))
        return Loan(source.peer, tokens, known, patience) if patience else None

    def start(self, sequence: Sequence) -> None:
        loan, sequence.tiers.loan = sequence.tiers.loan, None
        assert loan
        self._schedulers[sequence.dp_rank].begin_copy(sequence)
        spawn(self._run(sequence, loan))

    async def _run(self, sequence: Sequence, loan: Loan) -> None:
        connecting, began = self._peers.link(loan.lender), time.monotonic()
        # In a task of its own, because gRPC reports a channel that was closed under a call by cancelling the caller.
        borrowing = asyncio.create_task(self._borrow(sequence, loan, connecting))
        try:
            await asyncio.wait([borrowing], timeout=loan.patience)
        finally:
            late = borrowing.cancel()
        await asyncio.wait([borrowing])
        error = ReadRefused("its link was closed") if borrowing.cancelled() else borrowing.exception()
        if late:
            self._account.note_speed(self._nbytes(loan.known, loan.tokens), time.monotonic() - began)
            error = ReadRefused(f"the read took over {loan.patience:.1f} s")
        if isinstance(error, TransportError) and not isinstance(error, ReadRefused):
            self._peers.drop(loan.lender, connecting)
        if error:
            self._account.failed()
            problem = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
            log.warning("computing a prefix that %s has: %s", loan.lender.id, problem)
        # Its one other copy can be a load from host memory.
        await self._stepped.until(lambda: sequence.num_steps_in_flight == 1)
        self._schedulers[sequence.dp_rank].finish_load(sequence, 0 if error else borrowing.result())

    def _nbytes(self, known: int, tokens: int) -> int:
        return (
            self._spec.full_pages(tokens - known) + self._spec.hybrid_pages_at(tokens)
        ) * self._peers.page_bytes

    async def _borrow(self, sequence: Sequence, loan: Loan, connecting: "asyncio.Future[RankLinks]") -> int:
        """Returns the length of the prefix; 0 if the lender has nothing of use."""
        link = await asyncio.shield(connecting)
        kv, began = self._schedulers[sequence.dp_rank].kv, time.monotonic()
        first, outbox = self._load_ahead(sequence, link.path), Outbox(LendRequest)
        request = LendRequest(
            incarnation=loan.lender.incarnation,
            keys=sequence.keys.pages[: kv.most_blocks(sequence)],
            first_page=first,
            # It must not compute into the pages before those, which it shares.
            known_tokens=max(loan.known, first * self._spec.page_size - 1),
            borrower=self._peers.me,
        )
        outbox.draft.CopyFrom(request)
        async with aclosing(outbox.exchange(link.stub.Lend, self._mesh)) as responses:
            if not (lease := await anext(responses, None)):
                return 0
            ours = kv.filled(sequence, lease.tokens, first)
            fits = request.known_tokens < lease.tokens <= len(request.keys) * self._spec.page_size
            if not fits or len(ours) != len(lease.pages):
                raise ReadRefused("the lease does not fit the sequence")
            await self._read(sequence, link, lease, ours)
            if not lease.checksums:  # which would have shown that the lease held
                outbox.draft.Clear()
                if not await anext(responses, None):
                    raise ReadRefused("the lease ended during the read")
        gained = lease.tokens - max(
            sequence.kv.num_pool_tokens, 0 if self._spec.is_hybrid else first * self._spec.page_size
        )
        self._account.read(sequence, max(0, gained), len(ours) * self._peers.page_bytes, began)
        return lease.tokens

    async def _read(self, sequence: Sequence, link: RankLinks, lease: LendResponse, ours: list[int]) -> None:
        scheduler, dp_ranks = self._schedulers[sequence.dp_rank], (lease.dp_rank, sequence.dp_rank)
        copies = prefix_copies(link.receive_plan, self._spec, lease.tokens, list(lease.pages), ours, dp_ranks)
        read = link.read(lease.room, copies)
        try:
            await asyncio.shield(read)
        finally:
            quarantine_unless_done(scheduler, sequence, ours, read)
        if lease.checksums:
            sums = await self._peers.checksums([each.target for each in copies])
            if sums != list(lease.checksums):
                metrics.CHECKSUM_MISMATCHES.inc(min(len(ours), sum(map(int.__ne__, sums, lease.checksums))))
                raise ReadRefused("pages arrived damaged")
