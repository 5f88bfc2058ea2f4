"""Lends a cached prefix to another worker, from the pool or from host memory.

The prefix is admitted as a sequence that is paused from the start. So it is found, loaded and accounted for as any
other, and its pages are read as those of a handoff are. This worker sees only the keys, and no token.
"""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress

import grpc

from kvbaton.rpc.lifecycle import Signal
from kvbaton.v1.worker_pb2 import LendRequest, LendResponse

from ..batching.scheduler import Scheduler
from ..kv_transfer.peers import Peers
from ..kv_transfer.sender import Lease
from ..kv_transfer.transport import TransportError
from ..kvcache.keys import KEY_BYTES
from ..kvcache.reshard import ReshardPlan, prefix_copies
from ..protocol.sequence import Keys, Request, Sequence, SequenceState, Transfer

ADMISSION_SECONDS = 0.5  # it may wait for copies to and from host memory, but not for other requests' pages
LEASE_SECONDS = 60.0


class Lender:
    """Serves the Lend call."""

    def __init__(
        self,
        schedulers: list[Scheduler],
        peers: Peers,
        leases: dict[int, Lease],
        stepped: Signal,
        willing: Callable[[], bool],
        *,
        checksums: bool,
    ) -> None:
        """`stepped` is set after each iteration of the engine."""
        self._stepped, self._willing = stepped, willing
        self._schedulers, self._peers, self._leases, self._checksums = schedulers, peers, leases, checksums
        self._spec = schedulers[0].kv.spec

    async def lend(self, context: grpc.aio.ServicerContext) -> None:
        request = await context.read()
        if request is grpc.aio.EOF or any(len(key) != KEY_BYTES for key in request.keys):
            return
        with suppress(TimeoutError, TransportError):
            async with asyncio.timeout(LEASE_SECONDS):
                plan = await self._peers.send_plan(request.borrower) if self._checksums else None
                if (sequence := self._find(request)) and await self._has_room(sequence):
                    scheduler = self._schedulers[sequence.dp_rank]
                    scheduler.add(sequence, first=True)
                    try:
                        await self._lend(context, request, sequence, plan)
                    finally:
                        scheduler.remove(sequence)

    def _find(self, request: LendRequest) -> Sequence | None:
        if request.incarnation != self._peers.me.incarnation:
            return None
        keys = list(request.keys)
        whole = self._paused(keys)
        tokens, dp_rank = max((each.kv.find_hit(whole).reach, at) for at, each in enumerate(self._schedulers))
        if tokens <= request.known_tokens:
            return None
        sequence = self._paused(keys[: tokens // self._spec.page_size])
        sequence.dp_rank = dp_rank
        return sequence

    async def _has_room(self, sequence: Sequence) -> bool:
        """A decode worker may be loading the prefix for the very same request, and then the two can share it."""
        scheduler = self._schedulers[sequence.dp_rank]
        kv = scheduler.kv

        def fits() -> bool:
            has_slot = len(kv.admitted) < kv.num_slots and not scheduler.preempted
            return has_slot and kv.reservations.fits(sequence, kv.find_hit(sequence))

        def loading() -> bool:
            return any(
                each.state is SequenceState.TRANSFER and each.num_steps_in_flight for each in kv.admitted
            )

        if not fits():
            await asyncio.sleep(0)  # a sequence that has just been admitted begins its load
            await self._stepped.until(lambda: not loading() or fits(), ADMISSION_SECONDS)
        return self._willing() and fits()

    def _paused(self, keys: list[bytes]) -> Sequence:
        length = len(keys) * self._spec.page_size + 1
        sequence = Sequence(
            Request("", length, length), [0] * length, Transfer(sending=True), keys=Keys(keys)
        )
        sequence.pause_at = length
        return sequence

    async def _lend(
        self,
        context: grpc.aio.ServicerContext,
        request: LendRequest,
        sequence: Sequence,
        plan: ReshardPlan | None,
    ) -> None:
        tokens, kv = len(sequence.tokens) - 1, self._schedulers[sequence.dp_rank].kv
        await self._stepped.until(lambda: sequence.state is not SequenceState.PREALLOC, ADMISSION_SECONDS)
        if sequence.num_cached_tokens < tokens:
            return
        await self._stepped.until(lambda: sequence.paused)
        pages, room = kv.filled(sequence, tokens, request.first_page), secrets.randbits(64) or 1
        response = LendResponse(tokens=tokens, room=room, dp_rank=sequence.dp_rank, pages=pages)
        if plan:
            copies = prefix_copies(plan, self._spec, tokens, pages, pages, (sequence.dp_rank, 0))
            response.checksums.extend(await self._peers.checksums([each.source for each in copies]))
        self._leases[room] = Lease(0, self._peers.same_layout, sequence.dp_rank, pages=set(pages))
        try:
            await context.write(response)
            if await context.read() is not grpc.aio.EOF:
                await context.write(LendResponse())
        finally:
            del self._leases[room]
