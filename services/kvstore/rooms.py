"""Bootstrap rooms as a state machine. Plain policy: it is given the connections and the time."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, TypeVar

from kvbaton.cluster.fingerprint import differences
from kvbaton.v1 import kvstore_pb2 as pb

C = TypeVar("C", bound=Hashable)  # a worker's connection
SENDER, RECEIVER = pb.SIDE_SENDER, pb.SIDE_RECEIVER


class RoomState(Enum):
    """How far a handoff has come."""

    BOOTSTRAPPING = "bootstrapping"  # until both sides are in and the receiver has reserved its pages
    WAITING_FOR_INPUT = "waiting_for_input"  # until the first chunk
    TRANSFERRING = "transferring"  # until the sender confirms
    SUCCESS = "success"
    FAILED = "failed"


@dataclass(eq=False)
class Room(Generic[C]):
    """One handoff, as the KV store sees it."""

    id: int
    deadline: float  # of a live room: when it fails. Of an ended one: when it is forgotten.
    state: RoomState = RoomState.BOOTSTRAPPING
    connections: dict[pb.Side, C] = field(default_factory=dict)
    first: pb.Join | None = None
    backlog: list[pb.RoomUpdate] = field(default_factory=list)  # for the side that has not joined yet
    reserved: bool = False
    unacked: int = 0  # chunks without an ack
    has_handoff_state: bool = False
    failure: pb.Fail | None = None

    @property
    def live(self) -> bool:
        return self.state not in (RoomState.SUCCESS, RoomState.FAILED)


def other(side: pb.Side) -> pb.Side:
    return RECEIVER if side == SENDER else SENDER


class Rooms(Generic[C]):
    """Checks each side's updates against its room's state, and passes them to the other side."""

    def __init__(
        self, timeout: float, send: Callable[[C, pb.RoomUpdate], None], on_state: Callable[[Room[C]], None]
    ) -> None:
        self.rooms: dict[int, Room[C]] = {}
        self._timeout = timeout
        self._send = send
        self._on_state = on_state

    def counts(self) -> Counter[RoomState]:
        return Counter(room.state for room in self.rooms.values())

    def apply(self, connection: C, update: pb.RoomUpdate, now: float) -> None:
        room, kind = self.rooms.get(update.room), update.WhichOneof("kind")
        if kind == "join":
            self._join(room, connection, update, now)
        elif room is None or not room.live or room.connections.get(update.side) != connection:
            return  # from a side that was refused, or that has not heard of the end yet
        elif kind == "fail":
            self._fail(room, update.fail, now, except_side=update.side)
        elif not self._allows(room, update):
            detail = f"the {kind} came out of order in state {room.state.name}"
            self._fail(room, pb.Fail(cause=pb.CAUSE_PROTOCOL, detail=detail), now)
        else:
            room.reserved |= kind == "reserve"
            room.unacked += (kind == "chunk") - (kind == "ack")
            room.has_handoff_state |= update.chunk.HasField("handoff_state")
            self._advance(room, update, now)

    def disconnect(self, connection: C, now: float) -> None:
        failure = pb.Fail(
            cause=pb.CAUSE_DISCONNECTED, detail="the other worker lost its connection to the KV store"
        )
        for room in self.rooms.values():
            for side, member in room.connections.items():
                if member == connection and room.live:
                    self._fail(room, failure, now, except_side=side)

    def expire(self, now: float) -> None:
        for room in [room for room in self.rooms.values() if room.deadline <= now]:
            if room.live:
                detail = f"no progress for {self._timeout:g} s in state {room.state.name}"
                self._fail(room, pb.Fail(cause=pb.CAUSE_DEADLINE, detail=detail), now)
            else:
                del self.rooms[room.id]

    def _join(self, room: Room[C] | None, connection: C, update: pb.RoomUpdate, now: float) -> None:
        if room is None:
            room = self.rooms[update.room] = Room(update.room, now, first=update.join)
            self._on_state(room)
        if update.side in room.connections or not room.live:
            taken = pb.Fail(cause=pb.CAUSE_PROTOCOL, detail=f"room {room.id:x} is in use")
            self._send(
                connection, pb.RoomUpdate(room=room.id, side=other(update.side), fail=room.failure or taken)
            )
            return
        room.connections[update.side] = connection
        assert room.first is not None
        if different := differences(room.first.fingerprint, update.join.fingerprint):
            detail = f"{room.first.peer.id} and {update.join.peer.id} cannot be paired: {different}"
            self._fail(room, pb.Fail(cause=pb.CAUSE_PROTOCOL, detail=detail), now)
            return
        for earlier in room.backlog:
            self._send(connection, earlier)
        room.backlog.clear()
        self._advance(room, update, now)

    @staticmethod
    def _allows(room: Room[C], update: pb.RoomUpdate) -> bool:
        match update.WhichOneof("kind"):
            case "reserve":
                return update.side == RECEIVER and not room.reserved
            case "chunk":
                return (
                    update.side == SENDER
                    and room.state is not RoomState.BOOTSTRAPPING
                    and not room.has_handoff_state
                )
            case "checksums":
                return update.side == SENDER and room.unacked > 0
            case "ack":
                return update.side == RECEIVER and room.unacked > 0
            case "confirm":
                return update.side == SENDER and room.has_handoff_state and not room.unacked
            case kind:
                return kind == "renew"

    def _advance(self, room: Room[C], update: pb.RoomUpdate, now: float) -> None:
        """Count a valid update as progress, and pass it on."""
        room.deadline = now + self._timeout
        if update.HasField("renew"):
            return
        if other(update.side) in room.connections:
            self._send(room.connections[other(update.side)], update)
        else:
            room.backlog.append(update)
        if update.HasField("confirm"):
            self._enter(room, RoomState.SUCCESS)
        elif update.HasField("chunk"):
            self._enter(room, RoomState.TRANSFERRING)
        elif room.state is RoomState.BOOTSTRAPPING and room.reserved and len(room.connections) == 2:
            self._enter(room, RoomState.WAITING_FOR_INPUT)

    def _fail(self, room: Room[C], failure: pb.Fail, now: float, except_side: pb.Side | None = None) -> None:
        """The room stays for one more timeout, so that a side that comes late hears why."""
        room.failure, room.deadline = failure, now + self._timeout
        for side, member in room.connections.items():
            if side != except_side:
                self._send(member, pb.RoomUpdate(room=room.id, side=other(side), fail=failure))
        self._enter(room, RoomState.FAILED)

    def _enter(self, room: Room[C], state: RoomState) -> None:
        if room.state is not state:
            room.state = state
            self._on_state(room)
