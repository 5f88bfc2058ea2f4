import random
from collections import defaultdict

import pytest

from kvbaton.kvstore.rooms import RECEIVER, SENDER, Rooms, RoomState
from kvbaton.v1 import kvstore_pb2 as pb

SCRIPT = [
    (SENDER, {"join": {}}, RoomState.BOOTSTRAPPING),
    (RECEIVER, {"join": {}}, RoomState.BOOTSTRAPPING),
    (RECEIVER, {"reserve": {}}, RoomState.WAITING_FOR_INPUT),
    (SENDER, {"chunk": {"pages": [3]}}, RoomState.TRANSFERRING),
    (SENDER, {"checksums": {"sums": [7]}}, RoomState.TRANSFERRING),
    (SENDER, {"chunk": {"handoff_state": {}}}, RoomState.TRANSFERRING),
    (RECEIVER, {"ack": {}}, RoomState.TRANSFERRING),
    (RECEIVER, {"ack": {}}, RoomState.TRANSFERRING),
    (SENDER, {"confirm": {}}, RoomState.SUCCESS),
]


class Store:
    def __init__(self):
        self.heard, self.states = defaultdict(list), defaultdict(list)
        self.rooms = Rooms(
            10,
            lambda to, update: self.heard[to].append(update),
            lambda room: self.states[room].append(room.state),
        )

    def say(self, side, kind, now=0, room=1, connection=None):
        self.rooms.apply(connection or side, pb.RoomUpdate(room=room, side=side, **kind), now)

    def play(self, moves):
        for side, kind, state in moves:
            self.say(side, kind)
            assert self.rooms.rooms[1].state is state
        return self

    def failures(self, session):
        return [update.fail for update in self.heard[session] if update.HasField("fail")]


def test_a_handoff_goes_through_the_states_and_each_side_hears_the_other():
    store = Store().play(SCRIPT)
    assert [update.WhichOneof("kind") for update in store.heard[RECEIVER]] == [
        "join",
        "chunk",
        "checksums",
        "chunk",
        "confirm",
    ]
    assert [update.WhichOneof("kind") for update in store.heard[SENDER]] == [
        "join",
        "reserve",
        "ack",
        "ack",
    ]


def test_a_side_that_comes_late_hears_what_was_said():
    store = Store()
    store.say(RECEIVER, {"join": {}})
    store.say(RECEIVER, {"reserve": {"first_page": 4}})
    store.say(SENDER, {"join": {}})
    assert store.heard[SENDER][1].reserve.first_page == 4
    assert store.rooms.rooms[1].state is RoomState.WAITING_FOR_INPUT


@pytest.mark.parametrize("played", range(2, len(SCRIPT)))
def test_every_state_has_a_deadline_that_progress_renews(played):
    store = Store().play(SCRIPT[:played])
    store.say(SENDER, {"renew": {}}, now=9)
    store.rooms.expire(18)
    assert not store.failures(RECEIVER)
    store.rooms.expire(19)
    assert [fail.cause for side in (SENDER, RECEIVER) for fail in store.failures(side)] == [
        pb.CAUSE_DEADLINE
    ] * 2
    store.rooms.expire(29)
    assert not store.rooms.rooms


def test_a_newcomer_to_a_live_room_is_refused_and_the_handoff_goes_on():
    store = Store().play(SCRIPT[:4])
    store.say(RECEIVER, {"join": {}}, connection="newcomer")
    store.say(RECEIVER, {"fail": {}}, connection="newcomer")
    store.rooms.disconnect("newcomer", 0)
    store.play(SCRIPT[4:])
    assert "in use" in store.failures("newcomer")[0].detail


def test_workers_with_different_fingerprints_are_told_the_field_and_both_values():
    store = Store()
    store.say(SENDER, {"join": {"fingerprint": {"page_size": "16", "config": "a"}}})
    store.say(RECEIVER, {"join": {"fingerprint": {"page_size": "32", "config": "a"}}})
    for side in (SENDER, RECEIVER):
        assert store.failures(side)[0].detail.endswith("cannot be paired: page_size is 16 and 32")


def test_the_lease_cannot_be_confirmed_before_every_ack():
    store = Store().play(SCRIPT[:-2])
    store.say(SENDER, {"confirm": {}})
    assert store.failures(RECEIVER)[0].cause == pb.CAUSE_PROTOCOL
    assert not any(update.HasField("confirm") for update in store.heard[RECEIVER])


def test_under_random_faults_every_side_hears_one_end_and_every_room_is_forgotten():
    rng, store, now = random.Random(0), Store(), 0
    progress, quit_rooms = dict.fromkeys(range(1, 600), 0), set()
    while progress:
        room, luck = rng.choice(list(progress)[:4]), rng.random()
        side, kind, _ = SCRIPT[progress[room]]
        if luck < 0.03:
            side, kind, _ = rng.choice(SCRIPT[2:])  # out of order
        elif luck < 0.06 and progress[room] > 1:
            kind = {"fail": {"cause": pb.CAUSE_WITHDRAWN}}
            quit_rooms.add((room, side))
        elif luck < 0.08 and progress[room] > 1:
            store.rooms.disconnect((room, side), now)
            quit_rooms.add((room, side))
        now += 11 if luck > 0.995 else 0.01
        store.rooms.expire(now)
        store.say(side, kind, now, room, connection=(room, side))
        progress[room] += 1
        if progress[room] == len(SCRIPT):
            del progress[room]
    store.rooms.expire(now + 10)
    store.rooms.expire(now + 20)
    assert not store.rooms.rooms
    order = list(RoomState)
    for room, states in store.states.items():
        assert states == sorted(set(states), key=order.index)
        assert (RoomState.SUCCESS in states) != (RoomState.FAILED in states)
        for side, session in room.connections.items():
            ends = [each for each in store.heard[session] if each.WhichOneof("kind") in ("fail", "confirm")]
            silent = session in quit_rooms or (side == SENDER and room.state is RoomState.SUCCESS)
            assert len(ends) == 1 or (silent and not ends)
    assert 100 < sum(room.state is RoomState.SUCCESS for room in store.states) < 550
