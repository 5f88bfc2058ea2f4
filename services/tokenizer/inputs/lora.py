"""Finds the LoRA adapter that a request's `model` field names."""

import asyncio
from contextlib import suppress

import grpc

from kvbaton.cluster.desired_state import DesiredStateClient
from kvbaton.errors import RequestError, brief

from ..protocol.request import Request

_LISTING_SECONDS = 0.5


class LoraResolver:
    """Maps model names to adapter identities, by the fleet's desired state. The base model's identity is ""."""

    def __init__(self, base_names: tuple[str, ...], desired_state: DesiredStateClient) -> None:
        self._base_names = base_names
        self._desired_state = desired_state

    async def resolve(self, model: str, field: str) -> str:
        """`field` is the name under which the caller sent `model`."""
        if not model or model in self._base_names:
            return ""
        if model not in self._ready():
            with suppress(RequestError):  # it may have been loaded a moment ago
                await self._desired_state.refresh()
        if model not in (adapters := self._ready()):
            known = ", ".join(map(repr, [*self._base_names, *adapters]))
            message = f"{field} {brief(model)} is not served here; this server has {known}"
            raise RequestError(grpc.StatusCode.NOT_FOUND, message, field=field)
        return adapters[model]

    def check_still_loaded(self, request: Request, identity: str) -> None:
        """Call this just before submitting, because an unload waits only for submitted requests."""
        field, model = request.name("model"), request.options.model
        if identity and self._ready().get(model) != identity:
            raise RequestError(grpc.StatusCode.NOT_FOUND, f"{field} {model!r} has been unloaded", field=field)

    async def names(self) -> list[str]:
        """The loaded adapters. If the KV store is slow to respond, the last known ones."""
        with suppress(RequestError, TimeoutError):
            await asyncio.wait_for(self._desired_state.refresh(), _LISTING_SECONDS)
        return list(self._ready())

    def _ready(self) -> dict[str, str]:
        listed = self._desired_state.contents.adapters
        return {name: each.identity for name, each in sorted(listed.items()) if each.state == "ready"}
