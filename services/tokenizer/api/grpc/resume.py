"""Resuming over gRPC. The client makes the call's key, and sends back the tokens that it has received."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import msgspec

from kvbaton.errors import STREAM_KEY_HEADER
from kvbaton.v1 import inference_pb2 as pb

from ...outputs.delta import Delta
from ...protocol.request import invalid
from ...protocol.resume import FORMAT, CallIdentity, Mark, ResumePoint, call_key
from .convert import refuse_unknown_fields

_KEY_CHARACTERS = range(32, 129)
_TOKEN_BYTES = 256
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(tuple[Literal[FORMAT], Mark, str]).decode  # type: ignore[valid-type]


def resume_token(delta: Delta) -> bytes:
    return _encode((FORMAT, delta.mark, delta.sequence.fingerprint))


def identity_of(
    messages: Sequence[pb.GenerateRequest], paths: Sequence[str], headers: Mapping[str, str], *, stream: bool
) -> CallIdentity | None:
    """None if the call has no stream key. `paths` are as in `Request`."""
    resumed = [index for index, message in enumerate(messages) if message.HasField("resume")]
    if (secret := headers.get(STREAM_KEY_HEADER)) is None:
        if resumed:
            raise invalid(f"{paths[resumed[0]]}resume", f"needs the call's {STREAM_KEY_HEADER}")
        return None
    if len(secret) not in _KEY_CHARACTERS:
        raise invalid(
            STREAM_KEY_HEADER, f"must have {_KEY_CHARACTERS[0]} to {_KEY_CHARACTERS[-1]} characters"
        )
    key = call_key(secret.encode(errors="replace"), headers.get("authorization", ""))
    if not resumed:
        return CallIdentity(key)
    points, age = {}, 0.0
    for index in resumed:
        resume, name = messages[index].resume, f"{paths[index]}resume"
        refuse_unknown_fields(resume, name)
        if not 0 <= (age := resume.age_seconds) < math.inf:
            raise invalid(f"{name}.age_seconds", "must be a finite number, and not negative")
        if resume.samples and not stream:
            raise invalid(f"{name}.samples", "applies only to streams")
        for point in _points(resume, name):
            if point.mark.index != index or (index, point.mark.sample) in points:
                raise invalid(f"{name}.samples", "has a sample twice, or one of another request")
            points[index, point.mark.sample] = point
    return CallIdentity(key, time.time() - age, points=points)


def _points(resume: pb.Resume, name: str) -> Iterator[ResumePoint]:
    for at, sample in enumerate(resume.samples):
        refuse_unknown_fields(sample, path := f"{name}.samples[{at}]")
        try:
            _, mark, fingerprint = _decode(sample.resume_token[:_TOKEN_BYTES])
        except ValueError:
            raise invalid(
                f"{path}.resume_token", "is not one that this version of kvbaton has sent"
            ) from None
        yield ResumePoint(mark, sample.token_ids[:], fingerprint, with_logprobs=False)
