"""An API server's open requests by id."""

import grpc

from kvbaton.errors import RequestError

from .dispatch.recent_aborts import RecentAborts
from .outputs.processor import OutputProcessor
from .protocol.resume import CallIdentity

Samples = list[OutputProcessor]  # the `n` sequences of one request


class OpenRequests:
    """Finds the requests that an abort names, and the call that a resumed one replaces."""

    def __init__(self, aborts: RecentAborts) -> None:
        self._by_id: dict[str, dict[OutputProcessor, bytes]] = {}  # each with the key of its call
        self._aborts = aborts

    def add(self, samples: Samples, identity: CallIdentity) -> None:
        first = samples[0].sequence
        holders = self._by_id.setdefault(first.request_id, {})
        others = [holder for holder in holders if not holder.ended]
        if identity.resumed:
            others = self._without_predecessors(others, samples[0], identity)
            if self._aborts.since(first.request_id, identity.started):
                for processor in samples:
                    processor.abort()
        if first.request.owns_id and others:
            name = first.request.name("request_id")
            message = f"{name} {first.request_id!r} belongs to a request that is still running"
            raise RequestError(grpc.StatusCode.ALREADY_EXISTS, message, field=name)
        holders.update(dict.fromkeys(samples, identity.key))

    def remove(self, samples: Samples) -> None:
        holders = self._by_id.get(request_id := samples[0].sequence.request_id, {})
        for processor in samples:
            holders.pop(processor, None)
        if not holders:
            self._by_id.pop(request_id, None)

    def abort(self, request_id: str) -> bool:
        self._aborts.note(request_id)
        running = [processor for processor in self._by_id.get(request_id, ()) if not processor.ended]
        for processor in running:
            processor.abort()
        return bool(running)

    def _without_predecessors(
        self, holders: Samples, new: OutputProcessor, identity: CallIdentity
    ) -> Samples:
        """End the call that is being resumed, if this server has yet to notice that its client has left it."""
        keys, others = self._by_id[new.sequence.request_id], []
        for holder in holders:
            if keys[holder] == identity.key and holder.sequence.index == new.sequence.index:
                holder.abort(RequestError(grpc.StatusCode.ABORTED, "another call has resumed this request"))
            else:
                others.append(holder)
        return others
