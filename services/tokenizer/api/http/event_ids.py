"""Resuming over HTTP. Each event's id says where the stream stands, and `Last-Event-ID` brings it back."""

import binascii
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal

import msgspec

from kvbaton.errors import RequestError

from ...outputs.delta import Delta
from ...protocol.request import Request, invalid
from ...protocol.resume import FORMAT, CallIdentity, Count, Mark, ResumePoint, call_key, cannot_resume
from .encoding import EVENT_END, id_line
from .exchange import HttpExchange

HEADER = "Last-Event-ID"
MOST_SEQUENCES = 32  # every id has a mark for each, so a larger call has no ids
_SECRET_BYTES = 16


class _Cursor(msgspec.Struct, array_like=True):
    """An event's id. The events of one delta are a batch, and a stream can be cut inside it."""

    format: Literal[FORMAT]  # type: ignore[valid-type]
    secret: Annotated[bytes, msgspec.Meta(min_length=_SECRET_BYTES, max_length=_SECRET_BYTES)]
    check: bytes  # of the call's key
    started: Annotated[float, msgspec.Meta(ge=0, le=2**40)]
    marks: Annotated[list[Mark], msgspec.Meta(max_length=MOST_SEQUENCES)]  # the latest last
    events: Count = 0  # up to and including this one
    # Unless this event is known to end its batch: how many events of the batch have come, and where its delta began.
    partial: Count = 0
    repeat_from: Count | None = None


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Cursor).decode


def takes_ids(headers: Mapping[str, str]) -> bool:
    """vLLM's and SGLang's benchmark clients read all of an event as its data. They send aiohttp's default headers."""
    asks = HEADER in headers or "text/event-stream" in headers.get("Accept", "")
    return asks or "aiohttp/" not in headers.get("User-Agent", "")


class EventIds:
    """One for each request to a generating endpoint. Call `identify`, then `admit`, and pass all events through it."""

    def __init__(self, exchange: HttpExchange) -> None:
        given = exchange.request.headers.get(HEADER, "")
        fresh = _Cursor(FORMAT, secrets.token_bytes(_SECRET_BYTES), b"", time.time(), [])
        cursor = self._cursor = _parse(given) if given else fresh
        self.resumed = bool(given)
        self.first_number = cursor.events - cursor.partial  # of the next batch's first event, from 0
        self.request_key = CallIdentity(cursor.secret).derive(16, "request")  # needs no body
        self._exchange = exchange
        self._enabled = exchange.event_ids
        self._marks = {(mark.index, mark.sample): mark for mark in cursor.marks}
        self._skip, cursor.events = cursor.partial, self.first_number

    def identify(self, body: bytes) -> CallIdentity:
        """The key depends on the path, the body and the credentials, so an id is of no use without all three."""
        cursor, exchange = self._cursor, self._exchange
        path = exchange.request.path.encode(errors="replace")
        identity = CallIdentity(call_key(cursor.secret, exchange.authorization, path, body), cursor.started)
        check = identity.derive(3, "check")
        if not self.resumed:
            cursor.check = check
            return identity
        if check != cursor.check:
            raise cannot_resume(f"{HEADER} is of a request with another path, body or key")
        points = {place: ResumePoint(mark) for place, mark in self._marks.items()}
        if cursor.repeat_from is not None:
            last = cursor.marks[-1]
            points[last.index, last.sample] = ResumePoint(last, repeat_from=cursor.repeat_from)
        return replace(identity, points=points)

    def admit(self, identity: CallIdentity, requests: Sequence[Request], *, stream: bool) -> CallIdentity:
        """The identity for the frontend."""
        if self.resumed and not stream:
            raise invalid(HEADER, "applies only to streams")
        self._enabled &= stream and sum(request.options.n for request in requests) <= MOST_SEQUENCES
        return replace(identity, recallable=self._enabled)

    def added_to(self, events: bytes, delta: Delta | None = None, *, final: bool = False) -> bytes:
        """One batch, with ids and without the events that the client has. No batch follows a `final` one."""
        count = events.count(EVENT_END)
        if count == 1 and not (self._skip or final):  # as nearly all are
            self._note(delta)
            return self._id_line(0, None) + events
        return b"".join(self.added_to_parts([events], delta, 0 if final else count))

    def added_to_parts(self, parts: Iterable[bytes], delta: Delta | None, total: int = 0) -> Iterator[bytes]:
        """The same for a batch in parts, none of which divides an `EVENT_END`. `total` counts its events, if known."""
        self._note(delta)
        skip, self._skip = self._skip, 0
        repeat_from = delta.completion_tokens - len(delta.token_ids) if delta else None
        count, inside = 0, False
        for part in parts:
            while part:
                piece, end, part = part.partition(EVENT_END)
                if not inside:
                    count += 1
                    line = self._id_line(0, None) if count == total else self._id_line(count, repeat_from)
                    piece = line + piece
                inside = not end
                if count > skip:
                    yield piece + end

    def _note(self, delta: Delta | None) -> None:
        if delta and delta.mark:
            self._marks.pop(place := (delta.mark.index, delta.mark.sample), None)
            self._marks[place] = delta.mark

    def _id_line(self, partial: int, repeat_from: int | None) -> bytes:
        if not self._enabled:
            return b""
        cursor = self._cursor
        cursor.events += 1
        cursor.marks, cursor.partial, cursor.repeat_from = [*self._marks.values()], partial, repeat_from
        return id_line(binascii.b2a_base64(_encode(cursor), newline=False))


def _parse(text: str) -> _Cursor:
    try:
        cursor = _decode(binascii.a2b_base64(text, strict_mode=True))
    except ValueError:
        raise unknown_id() from None
    cut = cursor.repeat_from
    cut_fits = cut is None or (cursor.marks and cut <= cursor.marks[-1].tokens)
    if cursor.partial > cursor.events or not cut_fits:
        raise unknown_id()
    return cursor


def unknown_id() -> RequestError:
    return invalid(HEADER, "is not the id of an event that this version of kvbaton has sent")
