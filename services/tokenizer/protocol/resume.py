"""What lets any API server go on with a call that another one began.

No API server keeps anything of a stream for the others. All that is random in a call follows from its key, so the same
request gives the same seeds and ids anywhere. A mark says how much of a sequence the client has. The server that
resumes replays those tokens through its own detokenizer and parser, and goes on only if it arrives at the same mark.
"""

import hashlib
import secrets
import time
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple
from zlib import crc32

import grpc
import msgspec

from kvbaton.errors import RequestError

FORMAT = 1  # of resume tokens and event ids
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
Place = tuple[int, int]  # of a sequence in its call: the index of its request, and its sample


class Mark(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A sequence's output up to the end of one delta. It comes back from a client, which may have forged it."""

    index: Count
    sample: Count
    tokens: Count
    token_checksum: int  # of the prompt, and then of those tokens
    text_checksum: int  # of the text, reasoning and tool calls that were made of them
    ended: bool
    cached_tokens: Count
    retractions: Count


class ResumePoint(NamedTuple):
    """Where one sequence goes on."""

    mark: Mark
    token_ids: Sequence[int] | None = None  # the mark's; None if the workers must be asked for them
    fingerprint: str = ""  # of the workers that generated them
    repeat_from: int | None = None  # the client has only a part of the last delta, which began at this token
    with_logprobs: bool = True  # the API needs those of the replayed tokens again


@dataclass(frozen=True, slots=True)
class CallIdentity:
    """What a call is known by on every API server, and how far its client has come."""

    key: bytes = field(default_factory=lambda: secrets.token_bytes(32), repr=False)
    started: float = field(default_factory=time.time)
    recallable: bool = False  # workers keep its tokens for a while, since its client cannot send them back
    # None unless the call is resumed. A sequence of which the client has nothing is left out.
    points: Mapping[Place, ResumePoint] | None = None

    @property
    def resumed(self) -> bool:
        return self.points is not None

    def derive(self, size: int, *purpose: object) -> bytes:
        """Bytes that look random, and reveal neither the key nor those of another purpose."""
        return hashlib.blake2b(repr(purpose).encode(), digest_size=size, key=self.key).digest()


def call_key(secret: bytes, authorization: str, *bound: bytes) -> bytes:
    """To resume the call, a caller must repeat the API key in `authorization`, and all that is `bound`."""
    digest, api_key = hashlib.sha256(), authorization.partition(" ")[2].strip()
    for part in (secret, api_key.encode(errors="replace"), *bound):
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()


def token_checksum(token_ids: Sequence[int], before: int) -> int:
    """It does not depend on how the tokens are divided into deltas."""
    return crc32(array("i", token_ids), before)


def cannot_resume(cause: str) -> RequestError:
    message = f"the stream cannot be resumed: {cause}"
    return RequestError(grpc.StatusCode.FAILED_PRECONDITION, message, reason="cannot_resume")
