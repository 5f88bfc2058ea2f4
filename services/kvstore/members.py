"""Who is in the mesh: the workers whose heartbeats keep coming."""

from dataclasses import dataclass, field

from kvbaton.fingerprint import fingerprint_id
from kvbaton.rpc import Outbox
from kvbaton.v1.kvstore_pb2 import RegisterResponse, WatchResponse
from kvbaton.v1.mesh_pb2 import WORKER_STATE_DRAINING, Member

NEIGHBOURS = 8  # peers that a worker probes ahead of need; it links to others on first use


@dataclass(eq=False)
class Registration:
    """One worker's open Register stream."""

    outbox: Outbox[RegisterResponse] = field(default_factory=lambda: Outbox(RegisterResponse))
    member: Member = field(default_factory=Member)
    group: str = ""
    seen: float = 0.0
    told: list[str] | None = None  # the neighbours that it last heard of


class Members:
    def __init__(self, timeout: float) -> None:
        self.registered: dict[str, Registration] = {}  # by incarnation
        self._timeout = timeout
        self._watchers: set[Outbox[WatchResponse]] = set()

    def beat(self, registration: Registration, member: Member, now: float) -> None:
        incarnation = member.peer.incarnation
        news = (
            self.registered.get(incarnation) is not registration or member.state != registration.member.state
        )
        changed = (
            news
            or member.load != registration.member.load
            or member.transport != registration.member.transport
        )
        registration.member, registration.seen = member, now
        registration.group = registration.group or fingerprint_id(member.fingerprint)
        self.registered[incarnation] = registration
        if changed:
            for watcher in self._watchers:
                if incarnation in watcher.draft.gone:  # it is back before the watcher has heard
                    watcher.draft.gone.remove(incarnation)
                watcher.draft.members.append(member)
        if news:
            self._introduce(registration.group)

    def leave(self, registration: Registration) -> None:
        incarnation = registration.member.peer.incarnation
        if self.registered.get(incarnation) is not registration:
            return
        del self.registered[incarnation]
        for watcher in self._watchers:
            watcher.draft.gone.append(incarnation)
        self._introduce(registration.group)

    def expire(self, now: float) -> None:
        for registration in [each for each in self.registered.values() if now - each.seen > self._timeout]:
            self.leave(registration)

    def watch(self) -> Outbox[WatchResponse]:
        watcher = Outbox(WatchResponse)
        watcher.draft.members.extend(each.member for each in self.registered.values())
        self._watchers.add(watcher)
        return watcher

    def unwatch(self, watcher: Outbox[WatchResponse]) -> None:
        self._watchers.discard(watcher)

    def _introduce(self, group: str) -> None:
        """Tell each worker of a group about those that registered after it, round the ring."""
        ring = [
            each
            for each in self.registered.values()
            if each.group == group and each.member.state != WORKER_STATE_DRAINING
        ]
        for index, registration in enumerate(ring):
            steps = range(1, min(NEIGHBOURS + 1, len(ring)))
            peers = [ring[(index + step) % len(ring)].member.peer for step in steps]
            if (names := [peer.incarnation for peer in peers]) != registration.told:
                registration.told = names
                registration.outbox.draft.CopyFrom(RegisterResponse(peers=peers))
