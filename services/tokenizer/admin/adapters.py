"""Loading and unloading LoRA adapters across the fleet."""

import asyncio
import re
import time

import grpc

from kvbaton.checkpoint import load_roots
from kvbaton.cluster.desired_state import POLL_SECONDS, Adapter, DesiredState, DesiredStateClient
from kvbaton.errors import RequestError, brief
from kvbaton.v1.worker_pb2 import DescribeRequest, SyncRequest

from ..protocol.request import invalid
from .fleet_calls import FleetCalls

_NAME = re.compile(r"[A-Za-z0-9][\w.:/@-]{0,199}", re.ASCII)
# By then every API server knows that an adapter is being unloaded, and no request is between two attempts.
QUIET_SECONDS = 1.5 * POLL_SECONDS


class AdapterAdmin:
    """Changes the LoRA adapters in the desired state, and waits until workers have followed."""

    def __init__(
        self,
        desired_state: DesiredStateClient,
        fleet: FleetCalls,
        model_names: tuple[str, ...],
        roots: str | None,
    ) -> None:
        self._desired_state = desired_state
        self._fleet = fleet
        self._model_names = model_names
        self._roots = roots

    async def load(self, name: str, source: str) -> None:
        if not _NAME.fullmatch(name):
            raise invalid("name", f"must be up to 200 letters, digits and _.:/@- and not {brief(name)}")
        if name in self._model_names:
            raise invalid("name", f"{name!r} is the model's own")
        found = await asyncio.to_thread(
            load_roots.find, source, self._roots, load_roots.ADAPTER_FILES, "source"
        )
        identity = await asyncio.to_thread(load_roots.adapter_identity, name, found.folder)
        members = await self._fleet.ours()

        def enter(contents: DesiredState) -> None:
            old = contents.adapters.get(name)
            if old and old.state == "unloading":
                message = f"name {name!r} is being unloaded; call that again to wait for it"
                raise RequestError(grpc.StatusCode.FAILED_PRECONDITION, message, field="name")
            if old and old.identity != identity and old.state != "loading":
                message = f"name {name!r} belongs to another adapter; unload that first"
                raise RequestError(grpc.StatusCode.ALREADY_EXISTS, message, field="name")
            if not old or old.identity != identity:
                contents.adapters[name] = Adapter(identity, found.source, "loading")

        def confirm(contents: DesiredState) -> None:
            entered = contents.adapters.get(name)
            if not entered or entered.identity != identity or entered.state == "unloading":
                raise RequestError(grpc.StatusCode.ABORTED, f"another call has changed the adapter {name!r}")
            contents.adapters[name] = Adapter(identity, found.source, "ready")

        await self._desired_state.change(enter)
        try:
            await self._fleet.call_all(members, "Sync", SyncRequest(adapter=identity), None)
        except RequestError:
            await self._remove(name, identity, "loading")
            raise
        await self._desired_state.change(confirm)

    async def unload(self, name: str) -> None:
        adapters = (await self._desired_state.refresh()).adapters
        if name not in adapters:
            message = f"no adapter is called {brief(name)}; loaded: {', '.join(sorted(adapters)) or 'none'}"
            raise RequestError(grpc.StatusCode.NOT_FOUND, message, field="name")
        identity = adapters[name].identity

        def retire(contents: DesiredState) -> None:
            if name in contents.adapters and contents.adapters[name].identity == identity:
                contents.adapters[name].state = "unloading"

        await self._desired_state.change(retire)
        last_used = time.monotonic()
        while time.monotonic() - last_used < QUIET_SECONDS:
            await asyncio.sleep(QUIET_SECONDS / 6)
            if await self._in_use(identity):
                last_used = time.monotonic()
        await self._remove(name, identity, "unloading")

    async def _in_use(self, identity: str) -> bool:
        """Schedulers know what is queued. Workers know what runs, also after a scheduler's restart."""
        try:
            lists = await self._fleet.listed_by_all()
        except RequestError:
            return True
        responses = await self._fleet.try_all(lists[0].members, "Describe", DescribeRequest())
        return any(
            identity in each.adapters_in_use
            for each in (*lists, *responses)
            if not isinstance(each, RequestError)
        )

    async def _remove(self, name: str, identity: str, state: str) -> None:
        def remove(contents: DesiredState) -> None:
            if (adapter := contents.adapters.get(name)) and (adapter.identity, adapter.state) == (
                identity,
                state,
            ):
                del contents.adapters[name]

        await self._desired_state.change(remove)
        await self._fleet.try_all((await self._fleet.listed()).members, "Sync", SyncRequest())
