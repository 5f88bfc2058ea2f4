"""What a worker says about itself: its load in heartbeats, status and gauges, and the prefixes that it holds."""

import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping

import grpc

from kvbaton.cluster.fingerprint import group_id
from kvbaton.observability import gateway_metrics
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.lifecycle import Signal, spawn
from kvbaton.rpc.outbox import Outbox
from kvbaton.rpc.server import Mesh
from kvbaton.v1.kvstore_pb2 import RegisterRequest, RegisterResponse
from kvbaton.v1.kvstore_pb2_grpc import KvStoreStub
from kvbaton.v1.mesh_pb2 import Load, Member, WorkerState

from .. import metrics
from ..batching.scheduler import Scheduler
from ..kv_tiers.tiers import Tiers
from ..kv_transfer.peers import Peers
from ..kv_transfer.receiver import KVReceiver
from ..protocol.sequence import Sequence, SequenceState

log = logging.getLogger(__name__)
REFRESH_SECONDS = 0.1
HEARTBEAT_SECONDS = 1.0  # at most
_QUEUES = (
    SequenceState.PREALLOC,
    SequenceState.TRANSFER,
    SequenceState.WAITING,
    SequenceState.RUNNING,
    SequenceState.PREEMPTED,
)


def measure(schedulers: list[Scheduler]) -> tuple[Load, Counter[SequenceState]]:
    """The load of a worker's batch schedulers, and the length of each queue."""
    load, queues = Load(), Counter[SequenceState]()
    for scheduler in schedulers:
        kv, everyone = scheduler.kv, scheduler.admitted | scheduler.prealloc | scheduler.preempted
        live = [each for each in everyone if each.state in _QUEUES]
        queues.update(each.state for each in live)
        held = kv.cache.total - kv.cache.available
        # A decode has one token to compute, and a connector supplies the others of a sequence that it holds.
        behind = (each for each in live if len(each.tokens) - each.num_computed_tokens > 1)
        uncomputed = (
            len(each.tokens) - max(each.num_computed_tokens, _loading(each), kv.num_external_tokens(each))
            for each in behind
        )
        load.prefill_tokens += sum(tokens for tokens in uncomputed if tokens > 1)
        streams = [each for each in live if _decodes(each)]
        load.streams += len(streams)
        load.stream_tokens += sum(len(each.tokens) for each in streams)
        load.kv_tokens += (held + sum(map(kv.reservations.unallocated, live))) * kv.spec.page_size
        load.pages_held += held
        load.pages_cached += kv.cache.cached
        load.pages_quarantined += kv.reservations.quarantined
        load.retractions += scheduler.num_preemptions
    load.running = queues[SequenceState.RUNNING]
    load.waiting = queues.total() - load.running
    return load, queues


def _decodes(sequence: Sequence) -> bool:
    """Whether it is generating now. One that only awaits its handoff is not.

    Unlike `Scheduler.streams`, which looks ahead to the next step, this counts a subset of `Load.running`.
    """
    running = sequence.state is SequenceState.RUNNING
    return running and sequence.request.prompt_length < len(sequence.tokens) < sequence.end


def _loading(sequence: Sequence) -> int:
    return sequence.num_cached_tokens if sequence.num_steps_in_flight else 0


class Heartbeat:
    """Keeps this worker's `Member` up to date, in the KV store and in the gauges.

    A protobuf message keeps the memory of every string and submessage that it has ever held. So only numbers change
    in `member`, and each report is a new message.
    """

    def __init__(
        self,
        member: Member,
        fingerprint: dict[str, str],
        schedulers: list[Scheduler],
        receiver: KVReceiver,
        peers: Peers,
        tiers: Tiers,
    ) -> None:
        self.member = member
        self.step_costs = member.step_costs
        self._described, self._measured = Member(), Member()
        self.fingerprint = fingerprint  # after changing it, call `describe`
        self.group = group_id(fingerprint)
        self.stores: set[str] = set()  # the KV store replicas that it is registered with
        self.changed = Signal()
        self._stale = False
        self._gather_seconds = REFRESH_SECONDS  # between reports; a large fleet is told to take longer
        self._schedulers, self._receiver, self._peers = schedulers, receiver, peers
        self._tiers, tiers.on_change = tiers, self.mark_stale
        self._outboxes: set[Outbox[RegisterRequest]] = set()

    def describe(self, state: WorkerState, adapters: Mapping[str, str], released: Iterable[str]) -> None:
        self._described = Member(adapters=adapters, fingerprint=self.fingerprint, released=sorted(released))
        self.member.state, self.group = state, group_id(self.fingerprint)
        self.changed.set()

    def mark_stale(self) -> None:
        """The load may have changed. Without this, it is measured only for each heartbeat."""
        if not self._stale:
            self._stale = True
            self.changed.set()

    def refresh(self) -> Member:
        load, queues = measure(self._schedulers)
        load.pages_received, load.flushes = self._receiver.pages_received, self._tiers.flushes
        load.tiers.extend(self._tiers.describe())
        if load != self._measured.load or not self.member.beat:
            self._set_gauges(load, queues)
        peers = self._peers
        self._measured = Member(
            load=load,
            transport=peers.path,
            link_speed=peers.speed.value,
            pair_link_speed=peers.pair_speed.value,
        )
        return self._report()

    def _report(self) -> Member:
        """With the load as it was last measured."""
        report = Member()
        for part in (self.member, self._described, self._measured):
            report.MergeFrom(part)
        report.step_costs = self.step_costs
        return report

    def _set_gauges(self, load: Load, queues: Counter[SequenceState]) -> None:
        for state in _QUEUES:
            metrics.SEQUENCES.labels(state.value).set(queues[state])
        metrics.RUNNING.labels("prefill").set(load.running - load.streams)
        metrics.RUNNING.labels("decode").set(load.streams)
        metrics.PAGES.labels("free").set(sum(each.kv.cache.allocator.free for each in self._schedulers))
        metrics.PAGES.labels("cached").set(load.pages_cached)
        metrics.PAGES.labels("held").set(load.pages_held)
        metrics.PAGES.labels("quarantined").set(load.pages_quarantined)
        gateway_metrics.RUNNING.set(load.running)
        gateway_metrics.WAITING.set(load.waiting)
        gateway_metrics.KV_USAGE.set(load.pages_held / self.member.pages)

    async def run(
        self, mesh: Mesh, stores: Replicas, on_peers: Callable[[RegisterResponse], None], peer_timeout: float
    ) -> None:
        """Keep this worker registered with every KV store replica. A change is sent sooner than a heartbeat."""
        registering = spawn(stores.for_each(lambda store: self._register(mesh, store, on_peers)))
        sent, due = Member(), 0.0

        def has_news() -> bool:
            return self._report() != sent

        try:
            while True:
                stale, self._stale = self._stale, False
                self._send_cache_events()
                if (report := self.refresh()) != sent or time.monotonic() > due - REFRESH_SECONDS:
                    report.beat = self.member.beat = report.beat + 1
                    sent = report
                    due = time.monotonic() + min(HEARTBEAT_SECONDS, peer_timeout / 4)
                    for outbox in self._outboxes:
                        outbox.draft.member.CopyFrom(sent)
                if stale:
                    await self.changed.until(has_news, self._gather_seconds)
                else:
                    await self.changed.until(lambda: self._stale or has_news(), due - time.monotonic())
        finally:
            registering.cancel()

    def _send_cache_events(self) -> None:
        events = self._tiers.inventory.changes()
        for outbox in self._outboxes if events else ():
            outbox.draft.member.CopyFrom(self._report())
            outbox.draft.events.extend(events)

    async def _register(self, mesh: Mesh, store: str, on_peers: Callable[[RegisterResponse], None]) -> None:
        async def register(channel: grpc.aio.Channel) -> AsyncGenerator[None, None]:
            outbox = Outbox(RegisterRequest)
            outbox.draft.member.CopyFrom(self._report())
            self._send_cache_events()
            outbox.draft.events.extend(self._tiers.inventory.everything())
            self._outboxes.add(outbox)
            try:
                async for response in outbox.exchange(KvStoreStub(channel).Register, mesh):
                    self.stores.add(store)
                    self._gather_seconds = max(REFRESH_SECONDS, response.gather_seconds)
                    on_peers(response)
                    yield
            finally:
                self._outboxes.discard(outbox)
                self.stores.discard(store)

        def warn(error: grpc.aio.AioRpcError) -> None:
            log.warning("cannot register with the KV store at %s: %s", store, error.details())

        await mesh.stay_connected(store, register, warn)
