"""The states of a task, each of which is a span of its request's trace, and the events that move it on."""

from enum import StrEnum, auto


class TaskState(StrEnum):
    """The value is the name of the state's span."""

    NEW = ""  # its grammar and its plug-in are being built, which has no span
    PREFILL_BOOTSTRAP = "prefill_bootstrap"  # waits for the receiver to reserve pages
    PREFILL_WAITING = "prefill_waiting"
    PREFILL_FORWARD = "prefill_forward"
    PREFILL_TRANSFER = "prefill_transfer_kv_cache"  # the receiver reads the last pages
    DECODE_BOOTSTRAP = "decode_bootstrap"  # waits for pages to receive into
    DECODE_TRANSFER = "decode_transferred"  # reads the sender's pages, until the sender confirms
    DECODE_WAITING = "decode_waiting"
    DECODE_FORWARD = "decode_forward"  # a migration is sent from this state too


class TaskEvent(StrEnum):
    """What can happen to a task. It may end in any state, so that is not an event."""

    JOINS_AS_SENDER = auto()
    JOINS_AS_RECEIVER = auto()
    QUEUED = auto()  # for the prompt to be computed here
    RESERVED = auto()
    RECEIVED = auto()
    SCHEDULED = auto()
    SAMPLED = auto()
    SAMPLED_FOR_PEER = auto()  # the token that a prefill hands off with its KV


_S, _E = TaskState, TaskEvent
TRANSITIONS: dict[TaskState, dict[TaskEvent, TaskState]] = {
    _S.NEW: {
        _E.QUEUED: _S.PREFILL_WAITING,
        _E.JOINS_AS_SENDER: _S.PREFILL_BOOTSTRAP,
        _E.JOINS_AS_RECEIVER: _S.DECODE_BOOTSTRAP,
    },
    _S.PREFILL_BOOTSTRAP: {_E.QUEUED: _S.PREFILL_WAITING},
    _S.PREFILL_WAITING: {_E.SCHEDULED: _S.PREFILL_FORWARD},
    _S.PREFILL_FORWARD: {_E.SAMPLED: _S.DECODE_FORWARD, _E.SAMPLED_FOR_PEER: _S.PREFILL_TRANSFER},
    _S.PREFILL_TRANSFER: {},
    _S.DECODE_BOOTSTRAP: {_E.RESERVED: _S.DECODE_TRANSFER},
    _S.DECODE_TRANSFER: {_E.RECEIVED: _S.DECODE_WAITING},
    _S.DECODE_WAITING: {_E.SCHEDULED: _S.DECODE_FORWARD},
    _S.DECODE_FORWARD: {},
}
# The engine reports these whatever the state: for every token, after a preemption, or before a confirmation.
_REPEATING = frozenset({_E.SCHEDULED, _E.SAMPLED, _E.SAMPLED_FOR_PEER})


def next_state(state: TaskState, event: TaskEvent) -> TaskState:
    """Raises KeyError for an event that cannot happen in this state."""
    return TRANSITIONS[state].get(event, state) if event in _REPEATING else TRANSITIONS[state][event]
