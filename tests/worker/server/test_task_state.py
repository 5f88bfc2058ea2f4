import re
from pathlib import Path

import pytest

from kvbaton.worker.server.task_state import TRANSITIONS, TaskEvent, TaskState, next_state


def spans(events):
    states = [TaskState.NEW]
    for event in events.split():
        if (state := next_state(states[-1], TaskEvent(event))) is not states[-1]:
            states.append(state)
    return " ".join(states[1:])


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (
            "queued scheduled sampled sampled scheduled sampled",
            "prefill_waiting prefill_forward decode_forward",
        ),
        (
            "joins_as_sender queued scheduled scheduled sampled_for_peer",
            "prefill_bootstrap prefill_waiting prefill_forward prefill_transfer_kv_cache",
        ),
        (
            "joins_as_receiver reserved scheduled sampled received scheduled sampled",
            "decode_bootstrap decode_transferred decode_waiting decode_forward",
        ),
    ],
    ids=["colocated, preempted once", "prefill", "decode, with a step before the confirmation"],
)
def test_each_role_passes_through_its_spans_once(events, expected):
    assert spans(events) == expected


@pytest.mark.parametrize("events", ["received", "queued queued", "joins_as_sender reserved"])
def test_an_impossible_event_raises(events):
    with pytest.raises(KeyError):
        spans(events)


def test_every_state_can_be_reached_and_is_a_span_that_the_manual_lists():
    reached = {state for moves in TRANSITIONS.values() for state in moves.values()}
    assert reached | {TaskState.NEW} == set(TRANSITIONS) == set(TaskState)
    manual = (Path(__file__).parents[3] / "docs/observability.md").read_text()
    assert reached <= set(re.findall(r"\w+", manual))
