"""Bootstrap rooms as a state machine. Plain policy: the caller brings the connections and the time."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum
from typing import Generic, TypeVar

from kvbaton.cluster.fingerprint import differences
from kvbaton.v1 import kvstore_pb2 as pb

C = TypeVar("C", bound=Hashable)  # a worker's connection
OWNER, READER = pb.SIDE_SENDER, pb.SIDE_RECEIVER


class RoomState(Enum):
    BOOTSTRAPPING = "bootstrapping"  # until both sides are in and the reader has reserved its pages
    WAITING_FOR_INPUT = "waiting_for_input"  # until the first post
    TRANSFERRING = "transferring"  # until the owner confirms
    SUCCESS = "success"
    FAILED = "failed"


@dataclass(eq=False)
class Room(Generic[C]):
    id: int
    deadline: float  # of a live room: when it fails. Of an ended one: when it is forgotten.
    state: RoomState = RoomState.BOOTSTRAPPING
    sessions: dict[pb.Side, C] = field(default_factory=dict)
    first: pb.Join | None = None
    mail: list[pb.RoomUpdate] = field(default_factory=list)  # for the side that has not joined yet
    reserved: bool = False
    unread: int = 0  # posts without a receipt
    has_handoff_state: bool = False
    failure: pb.Fail | None = None

    @property
    def live(self) -> bool:
        return self.state not in (RoomState.SUCCESS, RoomState.FAILED)


def other(side: pb.Side) -> pb.Side:
    return READER if side == OWNER else OWNER


class Rooms(Generic[C]):
    def __init__(
        self, timeout: float, send: Callable[[C, pb.RoomUpdate], None], on_state: Callable[[Room[C]], None]
    ) -> None:
        self.rooms: dict[int, Room[C]] = {}
        self._timeout = timeout
        self._send = send
        self._on_state = on_state

    def counts(self) -> Counter[RoomState]:
        return Counter(room.state for room in self.rooms.values())

    def apply(self, sender: C, update: pb.RoomUpdate, now: float) -> None:
        room, move = self.rooms.get(update.room), update.WhichOneof("move")
        if move == "join":
            self._join(room, sender, update, now)
        elif room is None or not room.live or room.sessions.get(update.side) != sender:
            return  # from a side that was refused, or that has not heard of the end yet
        elif move == "fail":
            self._fail(room, update.fail, now, spare=update.side)
        elif not self._allows(room, update):
            detail = f"a {move} came out of turn in state {room.state.name}"
            self._fail(room, pb.Fail(cause=pb.CAUSE_PROTOCOL, detail=detail), now)
        else:
            room.reserved |= move == "reserve"
            room.unread += (move == "chunk") - (move == "ack")
            room.has_handoff_state |= update.chunk.HasField("handoff_state")
            self._advance(room, update, now)

    def disconnect(self, connection: C, now: float) -> None:
        failure = pb.Fail(
            cause=pb.CAUSE_DISCONNECTED, detail="the other worker lost its connection to the KV store"
        )
        for room in self.rooms.values():
            for side, session in room.sessions.items():
                if session == connection and room.live:
                    self._fail(room, failure, now, spare=side)

    def expire(self, now: float) -> None:
        for room in [room for room in self.rooms.values() if room.deadline <= now]:
            if room.live:
                detail = f"no progress for {self._timeout:g} s in state {room.state.name}"
                self._fail(room, pb.Fail(cause=pb.CAUSE_DEADLINE, detail=detail), now)
            else:
                del self.rooms[room.id]

    def _join(self, room: Room[C] | None, sender: C, update: pb.RoomUpdate, now: float) -> None:
        if room is None:
            room = self.rooms[update.room] = Room(update.room, now, first=update.join)
            self._on_state(room)
        if update.side in room.sessions or not room.live:
            taken = pb.Fail(cause=pb.CAUSE_PROTOCOL, detail=f"room {room.id:x} is in use")
            self._send(
                sender, pb.RoomUpdate(room=room.id, side=other(update.side), fail=room.failure or taken)
            )
            return
        room.sessions[update.side] = sender
        assert room.first is not None
        if different := differences(room.first.fingerprint, update.join.fingerprint):
            detail = f"{room.first.peer.id} and {update.join.peer.id} cannot be paired: {different}"
            self._fail(room, pb.Fail(cause=pb.CAUSE_PROTOCOL, detail=detail), now)
            return
        for letter in room.mail:
            self._send(sender, letter)
        room.mail.clear()
        self._advance(room, update, now)

    @staticmethod
    def _allows(room: Room[C], update: pb.RoomUpdate) -> bool:
        match update.WhichOneof("move"):
            case "reserve":
                return update.side == READER and not room.reserved
            case "chunk":
                return (
                    update.side == OWNER
                    and room.state is not RoomState.BOOTSTRAPPING
                    and not room.has_handoff_state
                )
            case "checksums":
                return update.side == OWNER and room.unread > 0
            case "ack":
                return update.side == READER and room.unread > 0
            case "confirm":
                return update.side == OWNER and room.has_handoff_state and not room.unread
            case move:
                return move == "renew"

    def _advance(self, room: Room[C], update: pb.RoomUpdate, now: float) -> None:
        """Count a valid move as progress, and pass it on."""
        room.deadline = now + self._timeout
        if update.HasField("renew"):
            return
        if other(update.side) in room.sessions:
            self._send(room.sessions[other(update.side)], update)
        else:
            room.mail.append(update)
        if update.HasField("confirm"):
            self._enter(room, RoomState.SUCCESS)
        elif update.HasField("chunk"):
            self._enter(room, RoomState.TRANSFERRING)
        elif room.state is RoomState.BOOTSTRAPPING and room.reserved and len(room.sessions) == 2:
            self._enter(room, RoomState.WAITING_FOR_INPUT)

    def _fail(self, room: Room[C], failure: pb.Fail, now: float, spare: pb.Side | None = None) -> None:
        """The room stays for one more timeout, so that a side that comes late hears why."""
        room.failure, room.deadline = failure, now + self._timeout
        for side, session in room.sessions.items():
            if side != spare:
                self._send(session, pb.RoomUpdate(room=room.id, side=other(side), fail=failure))
        self._enter(room, RoomState.FAILED)

    def _enter(self, room: Room[C], state: RoomState) -> None:
        if room.state is not state:
            room.state = state
            self._on_state(room)
