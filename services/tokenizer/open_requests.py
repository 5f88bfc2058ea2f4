"""An API server's open requests, by the `request_key` that their tenant gives their id."""

import grpc

from kvbaton.errors import RequestError

from .dispatch.recent_aborts import RecentAborts
from .outputs.processor import OutputProcessor
from .protocol.resume import CallIdentity
from .protocol.tenant import Tenant

Samples = list[OutputProcessor]  # the `n` sequences of one request


class OpenRequests:
    """Finds the requests that an abort names, and the call that a resumed one replaces."""

    def __init__(self, aborts: RecentAborts) -> None:
        self._by_id: dict[str, dict[OutputProcessor, bytes]] = {}  # each with the key of its call
        self._aborts = aborts

    def add(self, samples: Samples, tenant: Tenant, identity: CallIdentity) -> None:
        first = samples[0].sequence
        holders = self._by_id.setdefault(key := tenant.request_key(first.request_id), {})
        others = [holder for holder in holders if not holder.ended]
        if identity.resumed:
            others = _without_predecessors(others, holders, samples[0], identity)
            if self._aborts.since(key, identity.started):
                for processor in samples:
                    processor.abort()
        if first.request.owns_id and others:
            name = first.request.name("request_id")
            message = f"{name} {first.request_id!r} belongs to a request that is still running"
            raise RequestError(grpc.StatusCode.ALREADY_EXISTS, message, field=name)
        holders.update(dict.fromkeys(samples, identity.key))

    def remove(self, samples: Samples, tenant: Tenant) -> None:
        holders = self._by_id.get(key := tenant.request_key(samples[0].sequence.request_id), {})
        for processor in samples:
            holders.pop(processor, None)
        if not holders:
            self._by_id.pop(key, None)

    def abort(self, key: str) -> bool:
        self._aborts.note(key)
        running = [processor for processor in self._by_id.get(key, ()) if not processor.ended]
        for processor in running:
            processor.abort()
        return bool(running)


def _without_predecessors(
    holders: Samples, call_keys: dict[OutputProcessor, bytes], new: OutputProcessor, identity: CallIdentity
) -> Samples:
    """End the call that is being resumed, if this server has yet to notice that its client has left it."""
    others = []
    for holder in holders:
        if call_keys[holder] == identity.key and holder.sequence.index == new.sequence.index:
            holder.abort(RequestError(grpc.StatusCode.ABORTED, "another call has resumed this request"))
        else:
            others.append(holder)
    return others
