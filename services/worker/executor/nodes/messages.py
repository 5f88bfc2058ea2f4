"""What the leader and a follower's main process tell each other: a line of JSON each."""

from typing import Literal

import msgspec

BEAT_SECONDS = 0.5


class Beat(msgspec.Struct):
    """The leader's state. It is repeated, so that silence means a frozen leader or a broken network."""

    state: Literal["loading", "loaded", "ready", "drained", "failed"]
    reason: str = ""


class Notice(msgspec.Struct):
    """From a follower."""

    digests: dict[str, str] | None = None  # of its weights, once they are loaded
    leaving: bool = False  # it has had a SIGTERM


def line(message: Beat | Notice) -> bytes:
    return msgspec.json.encode(message) + b"\n"
