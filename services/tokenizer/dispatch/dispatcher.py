"""Runs engine requests on the mesh."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Sequence

from kvbaton.cluster.desired_state import DesiredStateClient
from kvbaton.cluster.fingerprint import PROTOCOL, fingerprint_id
from kvbaton.cluster.flush_record import FlushRecord
from kvbaton.cluster.records_client import Records
from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import StartupError
from kvbaton.rpc.discovery import Replicas
from kvbaton.rpc.lifecycle import before_crash, spawn
from kvbaton.rpc.server import Mesh
from kvbaton.v1.scheduler_pb2 import Fleet, ListMembersRequest, RelayAbortRequest, UsageReport
from kvbaton.v1.worker_pb2 import RecalledOutput

from ..protocol.engine_request import EngineRequest
from ..sessions.keeper import Sessions
from .recorder import Recorder
from .request_stream import DispatchContext, RequestStream
from .sample_group import SampleGroup
from .scheduler_client import SchedulerClient
from .worker_client import WorkerClients


class Dispatcher:
    """The real `EngineClient`. It owns the connections to schedulers, workers and the metadata store."""

    def __init__(self, settings: TokenizerSettings, mesh: Mesh, identity: dict[str, str]) -> None:
        if settings.record == "always" and not settings.record_dir:
            raise StartupError("--record always needs --record-dir")
        self.fleet = Fleet()
        self.fleet_changed: Callable[[], None] = lambda: None
        self.on_abort: Callable[[str], bool] = lambda request_id: False
        self.on_usage: Callable[[UsageReport], None] = lambda report: None
        self.identity = identity
        replicas = Replicas(settings.scheduler, "--scheduler")
        self.scheduler = SchedulerClient(
            mesh,
            replicas,
            identity | PROTOCOL,
            self._on_fleet,
            lambda request_id: self.on_abort(request_id),
            lambda report: self.on_usage(report),
        )
        self.recent_aborts = self.scheduler.recent_aborts
        self._workers = WorkerClients(mesh, lambda _: self._dump(), settings.image_cache_mib * 2**20)
        self._context = DispatchContext(
            self.scheduler,
            self._workers,
            settings.max_attempts,
            max(settings.outage_timeout, settings.cold_start_timeout),
        )
        self._min_workers = 0 if settings.cold_start_timeout else settings.min_workers
        self._usual_length = 0
        self._grace = settings.peer_timeout
        self._giving_up: asyncio.TimerHandle | None = None
        self._request_streams: dict[RequestStream, float] = {}  # with their times of arrival
        self._recorder = None
        if settings.record_dir:
            self._recorder = Recorder(settings.record_dir, always=settings.record == "always")
            before_crash.extend([self._dump, self._recorder.close])
        self._stores: list[str] = []
        self._records_at_once, self.records = (
            Records(mesh, lambda: self._stores, patience) for patience in (0, settings.outage_timeout)
        )
        self.desired_state = DesiredStateClient(self._records_at_once, identity)
        self.flush_record = FlushRecord(self._records_at_once, identity)
        self.sessions = Sessions(self.records, fingerprint_id(identity), settings.session_ttl)
        self._background = [
            spawn(self.scheduler.run()),
            spawn(self.desired_state.follow(names_adapters=True)),
        ]

    def submit_samples(self, samples: Sequence[EngineRequest]) -> list[RequestStream]:
        group = SampleGroup(len(samples[0].prompt)) if len(samples) > 1 else None
        return [self.submit(sample, group) for sample in samples]

    def submit(self, request: EngineRequest, group: SampleGroup | None = None) -> RequestStream:
        request_stream = RequestStream(request, self._context, group)
        self._request_streams[request_stream] = time.time()
        spawn(request_stream.run()).add_done_callback(lambda _: self._request_streams.pop(request_stream))
        if self._recorder:
            self._recorder.note(self._request_streams[request_stream], request)
        return request_stream

    async def abort_everywhere(self, request_id: str) -> bool:
        request = RelayAbortRequest(request_id=request_id, model=self.identity)
        return (await self.scheduler.call("RelayAbort", request)).found

    def share_usage(self, report: UsageReport) -> None:
        self.scheduler.share_usage(report)

    async def recall(self, keys: Sequence[bytes]) -> AsyncGenerator[RecalledOutput, None]:
        members = (await self.scheduler.call("ListMembers", ListMembersRequest())).members
        ours = [each for each in members if self.identity.items() <= dict(each.fingerprint).items()]
        calls = [spawn(self._workers.recall(each.peer, keys)) for each in ours]
        try:
            for call in asyncio.as_completed(calls):
                for output in await call:
                    yield output
        finally:
            for task in calls:
                task.cancel()

    async def close(self) -> None:
        for request_stream in self._request_streams:
            request_stream.close()
        await asyncio.sleep(0)  # lets them close their spans
        for task in self._background:
            task.cancel()
        for records in (self._records_at_once, self.records):
            await records.close()
        self._workers.close()
        if self._recorder:
            self._recorder.close()

    def _dump(self) -> None:
        if self._recorder:
            self._recorder.dump(
                (arrival, request_stream.request) for request_stream, arrival in self._request_streams.items()
            )

    def _on_fleet(self, fleet: Fleet | None) -> None:
        if fleet is not None and fleet.stores:  # keep the KV stores' addresses when the scheduler is lost
            self._stores = list(fleet.stores)
        if self._giving_up:
            self._giving_up.cancel()
        if fleet is None:  # keep taking requests for a moment: another replica, or a restart, will place them
            self._giving_up = asyncio.get_running_loop().call_later(self._grace, self._on_fleet, Fleet())
        elif fleet.workers >= self._min_workers or fleet.resting:
            self._min_workers = 0
            # While part of the fleet is down, a request of the usual length is not a client error.
            if fleet.stand_in:
                fleet.max_length = max(fleet.max_length, self._usual_length)
            self._usual_length = fleet.max_length or self._usual_length
            self.fleet = fleet
            self.fleet_changed()
