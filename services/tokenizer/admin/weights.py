"""Updates the fleet's weights in two phases: every worker stages them, and then the desired state commits them."""

import asyncio
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any

import grpc

from kvbaton.checkpoint import load_roots
from kvbaton.cluster.desired_state import DesiredState, DesiredStateClient, WeightUpdate
from kvbaton.cluster.fingerprint import UPDATE, update_number
from kvbaton.errors import RequestError, brief
from kvbaton.rpc.call_status import server_status
from kvbaton.rpc.lifecycle import spawn, to_the_end
from kvbaton.v1.admin_pb2 import UpdateWeightsRequest
from kvbaton.v1.mesh_pb2 import Member
from kvbaton.v1.worker_pb2 import StageRequest, StageResponse, SyncRequest
from kvbaton.v1.worker_pb2_grpc import WorkerStub

from ..protocol.request import invalid
from .fleet_calls import FleetCalls, error_of

_VERSION = re.compile(r"[!-~]{0,128}")


class WeightAdmin:
    """Coordinates a weight update across all workers."""

    def __init__(self, desired_state: DesiredStateClient, fleet: FleetCalls, roots: str | None) -> None:
        self._desired_state = desired_state
        self._fleet = fleet
        self._roots = roots

    async def update(self, messages: AsyncIterator[UpdateWeightsRequest]) -> str:
        first = await self._checked(await anext(messages, UpdateWeightsRequest()))
        members = await self._fleet.ours()
        base = _common_base(members)
        if first.HasField("broadcast") and first.broadcast.world_size != len(members) + 1:
            problem = f"is {first.broadcast.world_size}; the caller and the workers make {len(members) + 1}"
            raise invalid("broadcast.world_size", problem)
        previous = _update_of(await self._desired_state.refresh(), members[0])
        number = update_number(previous) + 1
        update = f"{number}-{secrets.token_hex(8)}"

        def discard_staged() -> None:
            spawn(self._fleet.try_all(members, "Sync", SyncRequest(discard=update)))

        def commit(contents: DesiredState) -> None:
            if _update_of(contents, members[0]) not in (previous, update):
                discard_staged()
                raise RequestError(
                    grpc.StatusCode.ABORTED, "another update came first; nothing of this one is used"
                )
            contents.weights[base] = wanted

        try:
            staged = await self._stage(members, update, first, messages)
            if len({each.identity for each in staged}) > 1:
                raise invalid("folder", "does not hold the same weights for every worker")
            # The others are stale, and will copy the result.
            updatable = [
                member
                for member, each in zip(members, staged, strict=True)
                if each.complete or member.fingerprint[UPDATE] == previous
            ]
            if not updatable:
                message = "no worker has the current weights, so an update must bring every weight"
                raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, message)
        except BaseException:
            discard_staged()
            raise
        wanted = WeightUpdate(
            update, first.version or str(number), previous, first.folder, staged[0].identity
        )
        await to_the_end(self._desired_state.change(commit))
        try:
            await self._fleet.call_all(updatable, "Sync", SyncRequest(update=update), None)
        except RequestError as error:
            message = f"version {wanted.version!r} is set, and workers that lack it take no requests: {error.message}"
            raise RequestError(error.code, message) from None
        return wanted.version

    async def _checked(self, first: UpdateWeightsRequest) -> UpdateWeightsRequest:
        if first.WhichOneof("source") is None:
            raise invalid("source", "must be one of folder, part, broadcast and shared")
        if not _VERSION.fullmatch(first.version):
            raise invalid(
                "version", f"must be up to 128 ASCII characters without spaces, not {brief(first.version)}"
            )
        if first.HasField("folder") and first.folder != load_roots.ORIGINAL:
            found = await asyncio.to_thread(
                load_roots.find, first.folder, self._roots, load_roots.CONFIG_FILES, "folder"
            )
            first.folder = found.source
        return first

    async def _stage(
        self,
        members: Sequence[Member],
        update: str,
        first: UpdateWeightsRequest,
        rest: AsyncIterator[UpdateWeightsRequest],
    ) -> list[StageResponse]:
        mesh = self._fleet.mesh
        async with AsyncExitStack() as stack:
            channels = [await stack.enter_async_context(mesh.channel(each.peer.address)) for each in members]
            calls = [WorkerStub(channel).Stage(metadata=mesh.metadata) for channel in channels]

            async def reply(member: Member, call: Any) -> StageResponse:
                try:
                    with server_status(call):
                        return await call
                except grpc.aio.AioRpcError as error:
                    raise error_of(member, error) from None

            responses = [asyncio.create_task(reply(*pair)) for pair in zip(members, calls, strict=True)]
            for each in responses:
                stack.callback(each.cancel)

            async def send(**fields: Any) -> None:
                for rank, (call, reply_task) in enumerate(zip(calls, responses, strict=True), 1):
                    with suppress(grpc.RpcError, asyncio.InvalidStateError):
                        await call.write(StageRequest(update=update, rank=rank, **fields))
                        continue
                    await reply_task

            message = first
            await send(weights=first)
            async for message in rest:
                if not (first.HasField("part") and message.HasField("part")):
                    raise invalid("source", "must be in one message, unless every message is a part")
                if message.version not in ("", first.version):
                    raise invalid("version", "belongs in the first message")
                await send(weights=message)
            # A stream that is cut off can look like a complete one.
            if first.HasField("part") and not message.last:
                raise invalid("last", "must be set in the last message of an update by parts")
            await send(last=True)
            return await asyncio.gather(*responses)


def _update_of(contents: DesiredState, member: Member) -> str:
    latest = contents.update_for(member.fingerprint)
    return latest.update if latest else ""


def _common_base(members: Sequence[Member]) -> str:
    bases = {member.fingerprint.get("weights", ""): member.peer.id for member in members}
    if len(bases) > 1:
        message = (
            f"{' and '.join(bases.values())} started from different checkpoints; wait for the upgrade to end"
        )
        raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, message)
    return next(iter(bases))
