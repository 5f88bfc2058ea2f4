"""Who is in the mesh: the workers whose heartbeats keep coming."""

import asyncio
import math
import random
from dataclasses import dataclass, field

from kvbaton.cluster.fingerprint import UPDATE, lineage_id, update_number
from kvbaton.rpc.outbox import Outbox
from kvbaton.v1.kvstore_pb2 import RegisterResponse, WatchResponse
from kvbaton.v1.mesh_pb2 import WORKER_STATE_DRAINING, Member

NEIGHBOURS = 8  # peers that a worker probes ahead of need; it links to others on first use
DONORS = 3  # peers that a worker may ask for weights
BEATS_PER_SECOND = 2000  # the most that a busy fleet should send


@dataclass(eq=False)
class Registration:
    """One worker's open Register stream."""

    outbox: Outbox[RegisterResponse] = field(default_factory=lambda: Outbox(RegisterResponse))
    member: Member = field(default_factory=Member)
    incarnation: str = ""
    group: str = ""
    seen: float = 0.0
    told: tuple[list[str], frozenset[str], float] | None = None  # its last neighbours, donors and pace


class Members:
    """The registered workers, and the schedulers that watch them."""

    def __init__(self, timeout: float) -> None:
        self.registered: dict[str, Registration] = {}  # by incarnation
        self._timeout = timeout
        self._watchers: set[Outbox[WatchResponse]] = set()
        self._expected: dict[str, float] = {}  # incarnations that may register again, and until when
        self._changed_groups: set[str] = set()
        self.changed = asyncio.Event()  # `introduce` has work to do

    def __contains__(self, item: object) -> bool:
        return isinstance(item, Registration) and self.registered.get(item.incarnation) is item

    def beat(self, registration: Registration, member: Member, now: float) -> None:
        incarnation = registration.incarnation = member.peer.incarnation
        before = registration.member
        news = registration not in self or _standing(member) != _standing(before)
        before.beat = member.beat
        changed = news or member != before
        registration.member, registration.seen = member, now
        registration.group = registration.group or lineage_id(member.fingerprint)
        self.registered[incarnation] = registration
        self._expected.pop(incarnation, None)
        if changed:
            for watcher in self._watchers:
                if incarnation in watcher.draft.gone:  # it is back before the watcher has heard
                    watcher.draft.gone.remove(incarnation)
                watcher.draft.members.append(member)
        if news:
            self._note_change(registration.group)

    def leave(self, registration: Registration, *, expected_until: float | None = None) -> None:
        """Watchers hear of it at once, or at `expected_until` if the worker has not registered again by then."""
        incarnation = registration.incarnation
        if registration not in self:
            return
        del self.registered[incarnation]
        if expected_until is None:
            self._announce_gone(incarnation)
        else:
            self._expected[incarnation] = expected_until
        self._note_change(registration.group)

    def introduce(self) -> None:
        """Tell workers of their new peers. It visits whole groups, so one call should cover many changes."""
        self.changed.clear()
        while self._changed_groups:
            self._introduce(self._changed_groups.pop())

    def expire(self, now: float) -> None:
        for registration in [each for each in self.registered.values() if now - each.seen > self._timeout]:
            self.leave(registration)
        for incarnation in [name for name, until in self._expected.items() if now > until]:
            del self._expected[incarnation]
            self._announce_gone(incarnation)

    def watch(self) -> Outbox[WatchResponse]:
        watcher = Outbox(WatchResponse)
        watcher.draft.members.extend(each.member for each in self.registered.values())
        self._watchers.add(watcher)
        return watcher

    def unwatch(self, watcher: Outbox[WatchResponse]) -> None:
        self._watchers.discard(watcher)

    def _note_change(self, group: str) -> None:
        self._changed_groups.add(group)
        self.changed.set()

    def _announce_gone(self, incarnation: str) -> None:
        for watcher in self._watchers:
            watcher.draft.gone.append(incarnation)

    def _introduce(self, group: str) -> None:
        """Tell each worker about the compatible workers that registered after it, wrapping around to the first."""
        ring = [
            each
            for each in self.registered.values()
            if each.group == group and each.member.state != WORKER_STATE_DRAINING
        ]
        newest = max((_update(each.member) for each in ring), key=update_number, default="")
        donors = [each.member.peer for each in ring if _update(each.member) == newest]
        names = frozenset(peer.incarnation for peer in donors)
        pace = gather_seconds(len(self.registered))
        for index, registration in enumerate(ring):
            nearest = (ring[(index + step) % len(ring)] for step in range(1, min(NEIGHBOURS + 1, len(ring))))
            peers = [each.member.peer for each in nearest if "kv_cache" not in each.member.released]
            lags = _update(registration.member) != newest
            told = ([peer.incarnation for peer in peers], names if lags else frozenset(), pace)
            if told != registration.told:
                registration.told = told
                updated = random.sample(donors, min(DONORS, len(donors))) if lags else []
                registration.outbox.draft.CopyFrom(
                    RegisterResponse(peers=peers, updated=updated, gather_seconds=pace)
                )


def gather_seconds(workers: int) -> float:
    """How long each worker gathers its news: 0.1 to 0.5 s, in steps, so that few changes of size are news."""
    return min(max(math.ceil(10 * workers / BEATS_PER_SECOND), 1), 5) / 10


def _update(member: Member) -> str:
    return member.fingerprint.get(UPDATE, "")


def _standing(member: Member) -> tuple[object, ...]:
    """The fields of a heartbeat that decide which peers a worker is told about."""
    return member.state, _update(member), list(member.released)
