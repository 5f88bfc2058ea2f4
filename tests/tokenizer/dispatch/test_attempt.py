"""Attempt's state machine, over real worker clients that are not connected."""

import pytest

from kvbaton.rpc.lifecycle import Signal
from kvbaton.tokenizer.dispatch.attempt import TRANSITIONS, Attempt, Event, State
from kvbaton.tokenizer.dispatch.worker_client import WorkerClient
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.kvstore_pb2 import CAUSE_WITHDRAWN
from kvbaton.v1.mesh_pb2 import Peer
from kvbaton.v1.scheduler_pb2 import Placement

FINISHES = {
    "HANDED_OFF": {"outcome": pb.OUTCOME_HANDED_OFF},
    "WITHDRAWN": {"outcome": pb.OUTCOME_FAILED, "cause": CAUSE_WITHDRAWN, "detail": "withdrawn"},
    "FINISHED": {"outcome": pb.OUTCOME_FINISHED},
    "FAILED": {"outcome": pb.OUTCOME_FAILED, "detail": "failed"},
    "ENDED": {"outcome": pb.OUTCOME_REFUSED, "detail": "refused"},
}


class Fleet:
    """Stands in for the scheduler and the workers of one attempt. Placements are numbered from 1."""

    def __init__(self, disaggregated=True, events=()):
        self.workers, self.releases, self.avoided, self.placements = [], [], [], 1
        self.attempt = Attempt(self, self, Signal(), None, None, None, lambda start, worker: start)
        prefill = Peer(id="prefill") if disaggregated else None
        self.attempt.begin(Placement(id=1, prefill=prefill, decode=Peer(id="decode 1")), pb.Start())
        self.roles = {worker.peer.id.split()[0].upper(): worker for worker in self.workers}
        for event in events:
            assert self.send(event)

    def to(self, peer):
        self.workers.append(WorkerClient(peer))
        return self.workers[-1]

    def avoid(self, peer):
        self.avoided.append(peer.id)

    def release(self, release):
        self.releases.append((release.id, "prefill" if release.prefill_only else "all"))

    def send(self, event):
        """Returns False if the event cannot occur now, because no such task is running."""
        attempt = self.attempt
        if event is Event.MIGRATE:
            if attempt.failure or attempt.target or not attempt.decode:
                return False
            self.placements += 1
            attempt.migrate(
                Placement(id=self.placements, decode=Peer(id=f"decode {self.placements}")), pb.Start()
            )
            self.roles["TARGET"] = self.workers[-1]
            return True
        role, _, kind = event.name.partition("_")
        if role not in self.roles:
            return False
        self.roles.pop(role).end(pb.Finish(task=1, **FINISHES[kind]))
        if event is Event.DECODE_HANDED_OFF and "TARGET" in self.roles and not attempt.target:
            self.roles["DECODE"] = self.roles.pop("TARGET")
        return True


def histories(disaggregated, past=()):
    """Every sequence of events with up to two migrations."""
    yield past
    for event in Event:
        if (*past, event).count(Event.MIGRATE) <= 2 and Fleet(disaggregated, past).send(event):
            yield from histories(disaggregated, (*past, event))


def test_the_table_has_exactly_the_pairs_that_can_occur_and_each_leaves_a_consistent_attempt():
    walked = set()
    for disaggregated in (True, False):
        for events in filter(None, histories(disaggregated)):
            fleet = Fleet(disaggregated, events[:-1])
            attempt, first_failure = fleet.attempt, fleet.attempt.failure
            walked.add((attempt.state, events[-1]))
            fleet.send(events[-1])
            live = tuple(task is not None for task in (attempt.prefill, attempt.decode, attempt.target))
            assert attempt.state is State.FAILED or live in LIVE_TASKS[attempt.state], events
            assert (attempt.state is State.FAILED) == bool(attempt.failure and attempt.failure.detail), events
            assert first_failure is None or attempt.failure is first_failure, events
            attempt.close([])
            released = sorted(number for number, part in fleet.releases if part == "all")
            assert released == list(range(1, fleet.placements + 1)), events
            # The bootstrap room ends a decode task whose prefill worker has sampled the last token.
            assert Event.PREFILL_FINISHED in events or not any(each.tasks for each in fleet.workers), events
    assert walked == {(state, event) for state in State for event in TRANSITIONS[state]}


LIVE_TASKS = {  # prefill, decode, target
    State.PREFILLING: [(True, True, False)],
    State.PREFILLING_AND_MIGRATING: [(True, True, True)],
    State.DECODING: [(False, True, False)],
    State.MIGRATING: [(False, True, True)],
    State.AWAITING_PREFILL: [(True, False, False), (True, False, True)],
}
INCOMPLETE = "could take the sequence no further"


@pytest.mark.parametrize(
    ("events", "failure", "migrations", "releases"),
    [
        ("PREFILL_HANDED_OFF", None, 0, [(1, "prefill")]),
        ("PREFILL_HANDED_OFF MIGRATE DECODE_HANDED_OFF", None, 1, [(1, "prefill"), (1, "all")]),
        ("PREFILL_HANDED_OFF MIGRATE TARGET_ENDED", None, 0, [(1, "prefill"), (2, "all")]),
        ("MIGRATE DECODE_HANDED_OFF PREFILL_HANDED_OFF", None, 1, [(1, "all"), (2, "prefill")]),
        ("MIGRATE TARGET_ENDED DECODE_HANDED_OFF", f"decode 1 {INCOMPLETE}", 0, [(2, "all")]),
        ("DECODE_WITHDRAWN PREFILL_FAILED", "failed", 0, []),
        ("PREFILL_WITHDRAWN DECODE_FAILED", "failed", 0, []),
        ("DECODE_WITHDRAWN PREFILL_FINISHED", None, 0, []),
        ("DECODE_FINISHED", None, 0, []),
        ("DECODE_FINISHED PREFILL_HANDED_OFF", f"prefill {INCOMPLETE}", 0, [(1, "prefill")]),
        ("PREFILL_FAILED DECODE_WITHDRAWN", "failed", 0, []),
    ],
)
def test_what_an_attempt_reports(events, failure, migrations, releases):
    fleet = Fleet(events=[Event[name] for name in events.split()])
    attempt = fleet.attempt
    assert (attempt.failure and attempt.failure.detail, attempt.migrations) == (failure, migrations)
    assert fleet.releases == releases
    assert fleet.avoided == ["decode 2"] * ("TARGET_ENDED" in events)
