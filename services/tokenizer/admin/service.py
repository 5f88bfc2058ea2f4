"""The Admin gRPC service. It queries the workers directly, so its responses are current."""

import secrets
from collections.abc import AsyncIterator
from functools import partial

import grpc

from kvbaton.cluster.desired_state import MEMORY_TAGS, DesiredState
from kvbaton.cluster.fingerprint import VERSION, differences
from kvbaton.cluster.fleet_warnings import fleet_warnings
from kvbaton.cluster.roles import ROLES, role_name
from kvbaton.config.settings import TokenizerSettings
from kvbaton.errors import RequestError, brief
from kvbaton.rpc.lifecycle import to_the_end
from kvbaton.rpc.server import Mesh, refusing
from kvbaton.v1 import admin_pb2 as pb
from kvbaton.v1 import worker_pb2
from kvbaton.v1.mesh_pb2 import WORKER_STATE_STALE, WORKER_STATE_STARTING, Member, WorkerState
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from ..dispatch.dispatcher import Dispatcher
from ..protocol.request import invalid
from .adapters import AdapterAdmin
from .fleet_calls import FleetCalls, error_of, named
from .weights import WeightAdmin

Context = grpc.aio.ServicerContext


class AdminService:
    """Serves kvbaton.v1.Admin."""

    def __init__(self, settings: TokenizerSettings, dispatcher: Dispatcher, mesh: Mesh) -> None:
        self._dispatcher = dispatcher
        self._fleet = FleetCalls(dispatcher, mesh)
        names = settings.served_names(settings.model)
        self._adapters = AdapterAdmin(dispatcher.desired_state, self._fleet, names, settings.load_roots)
        self._weights = WeightAdmin(dispatcher.desired_state, self._fleet, settings.load_roots)

    @refusing
    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        listed = await self._fleet.listed()
        members = sorted(listed.members, key=lambda member: member.peer.id)
        responses = await self._fleet.try_all(members, "Describe", worker_pb2.DescribeRequest())
        response = pb.StatusResponse(queued=listed.queued, warnings=fleet_warnings(members))
        ours, adapters = self._dispatcher.identity, self._dispatcher.desired_state.contents.adapters
        for member, reply in zip(members, responses, strict=True):
            alive = not isinstance(reply, RequestError) and reply.member.peer == member.peer
            status = _status(reply.member if alive else member, alive)
            response.workers.append(status)
            lacking = [
                name
                for name, each in adapters.items()
                if each.state == "ready" and name not in status.adapters
            ]
            if different := differences({name: member.fingerprint.get(name, "") for name in ours}, ours):
                response.warnings.append(f"{status.id} and this tokenizer have different models: {different}")
            elif lacking and status.state == "ready":
                response.warnings.append(
                    f"{status.id} lacks the adapters {', '.join(lacking)}; its log says why"
                )
        return response

    @refusing
    async def FlushCache(self, request: pb.FlushCacheRequest, context: Context) -> pb.FlushCacheResponse:
        members = (await self._fleet.listed()).members
        flush = secrets.token_hex(8)
        responses = await self._fleet.try_all(members, "Flush", worker_pb2.FlushRequest(flush=flush))
        # For the disks of workers that are down, and so that new workers agree on the shared store's contents.
        await self._dispatcher.flush_record.write(flush)
        if missed := [
            member.peer.id
            for member, reply in zip(members, responses, strict=True)
            if isinstance(reply, RequestError)
        ]:
            raise RequestError(
                grpc.StatusCode.UNAVAILABLE, f"not flushed, for lack of an answer: {', '.join(missed)}"
            )
        return pb.FlushCacheResponse(pages=sum(reply.pages for reply in responses))

    @refusing
    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.DrainResponse:
        members = named((await self._fleet.listed()).members, request.worker)
        responses = await self._fleet.try_all(members, "Leave", worker_pb2.LeaveRequest())
        if all(isinstance(reply, RequestError) for reply in responses):
            raise RequestError(grpc.StatusCode.UNAVAILABLE, f"{request.worker} does not answer")
        return pb.DrainResponse()

    @refusing
    async def SetWorkerRole(
        self, request: pb.SetWorkerRoleRequest, context: Context
    ) -> pb.SetWorkerRoleResponse:
        if request.role not in (*ROLES, "auto"):
            raise invalid("role", f"is {brief(request.role)}; give {', '.join(ROLES)} or auto")
        members = named((await self._fleet.listed()).members, request.worker)
        command = worker_pb2.SetRoleRequest(role=ROLES.get(request.role), by_operator=True)
        await self._fleet.call_all(members, "SetRole", command)
        return pb.SetWorkerRoleResponse()

    @refusing
    async def LoadAdapter(self, request: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        await to_the_end(self._adapters.load(request.name, request.source))
        return pb.LoadAdapterResponse()

    @refusing
    async def UnloadAdapter(
        self, request: pb.UnloadAdapterRequest, context: Context
    ) -> pb.UnloadAdapterResponse:
        await to_the_end(self._adapters.unload(request.name))
        return pb.UnloadAdapterResponse()

    @refusing
    async def UpdateWeights(
        self, messages: AsyncIterator[pb.UpdateWeightsRequest], context: Context
    ) -> pb.UpdateWeightsResponse:
        return pb.UpdateWeightsResponse(version=await self._weights.update(aiter(messages)))

    @refusing
    async def ReadWeight(self, request: pb.ReadWeightRequest, context: Context) -> None:
        if not request.name:
            raise invalid("name", "is required")
        members, mesh = await self._fleet.ours(request.worker), self._fleet.mesh
        member = min(members, key=lambda each: each.state in (WORKER_STATE_STALE, WORKER_STATE_STARTING))
        async with mesh.channel(member.peer.address) as channel:
            read = worker_pb2.ReadWeightsRequest(name=request.name)
            try:
                async for part in WorkerStub(channel).ReadWeights(read, metadata=mesh.metadata):
                    await context.write(part)
            except grpc.aio.AioRpcError as error:
                raise error_of(member, error) from None

    @refusing
    async def PauseGeneration(
        self, _: pb.PauseGenerationRequest, context: Context
    ) -> pb.PauseGenerationResponse:
        await self._set_paused(True)
        return pb.PauseGenerationResponse()

    @refusing
    async def ContinueGeneration(
        self, _: pb.ContinueGenerationRequest, context: Context
    ) -> pb.ContinueGenerationResponse:
        await self._set_paused(False)
        return pb.ContinueGenerationResponse()

    @refusing
    async def ReleaseMemory(self, request: pb.MemoryRequest, context: Context) -> pb.ReleaseMemoryResponse:
        await to_the_end(self._release(_tags(request), await self._fleet.ours(request.worker)))
        return pb.ReleaseMemoryResponse()

    @refusing
    async def ResumeMemory(self, request: pb.MemoryRequest, context: Context) -> pb.ResumeMemoryResponse:
        command = worker_pb2.SetMemoryRequest(tags=_tags(request))
        await self._fleet.call_all(await self._fleet.ours(request.worker), "SetMemory", command, None)
        return pb.ResumeMemoryResponse()

    async def _set_paused(self, paused: bool) -> None:
        members = await self._fleet.ours(draining=True)
        await self._dispatcher.desired_state.change(partial(_pause, paused))
        # A worker that cannot be reached reads the desired state soon after it is back.
        await self._fleet.try_all(members, "Sync", worker_pb2.SyncRequest(), None)

    async def _release(self, tags: list[str], members: list[Member]) -> None:
        """All of them release, or none does."""
        # With no tags this is a dry run, so that idle workers free nothing in vain while another is busy.
        await self._fleet.call_all(members, "SetMemory", worker_pb2.SetMemoryRequest(release=True), None)
        command = worker_pb2.SetMemoryRequest(tags=tags, release=True)
        responses = await self._fleet.try_all(members, "SetMemory", command, None)
        if errors := [reply for reply in responses if isinstance(reply, RequestError)]:
            for member in members:
                undo = worker_pb2.SetMemoryRequest(tags=set(tags).difference(member.released))
                await self._fleet.try_all([member], "SetMemory", undo, None)
            raise errors[0]


def _pause(paused: bool, contents: DesiredState) -> None:
    contents.paused = paused


def _tags(request: pb.MemoryRequest) -> list[str]:
    for tag in request.tags:
        if tag not in MEMORY_TAGS:
            raise invalid("tags", f"has {brief(tag)}; the tags are {', '.join(MEMORY_TAGS)}")
    return list(request.tags or MEMORY_TAGS)


def _status(member: Member, alive: bool) -> pb.WorkerStatus:
    load = member.load
    return pb.WorkerStatus(
        id=member.peer.id,
        role=role_name(member.role),
        deployed_role=role_name(member.deployed_role or member.role),
        fixed_role=member.fixed_role,
        pid=member.pid,
        state=WorkerState.Name(member.state).removeprefix("WORKER_STATE_").lower()
        if alive
        else "unreachable",
        transport=member.transport,
        running=load.running,
        prefilling=load.running - load.streams,
        decoding=load.streams,
        waiting=load.waiting,
        pages=member.pages,
        pages_held=load.pages_held,
        pages_cached=load.pages_cached,
        pages_quarantined=load.pages_quarantined,
        pages_received=load.pages_received,
        retractions=load.retractions,
        address=member.peer.address,
        metrics_address=member.metrics_address,
        fingerprint=member.fingerprint,
        weight_version=member.fingerprint.get(VERSION, ""),
        adapters=sorted(member.adapters.values()),
        released=member.released,
        requested=member.requested,
        effective=member.effective,
        tiers=load.tiers,
        step_costs=member.step_costs.decode(),
        page_size=member.page_size,
        page_bytes=member.page_bytes,
        tp=member.peer.tp,
        dp=member.dp,
        max_running=member.max_running,
        link_speed=member.link_speed,
        pair_link_speed=member.pair_link_speed,
    )
