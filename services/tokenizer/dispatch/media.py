"""Sends a worker the data of multimodal inputs that it lacks, and tells it which to forget.

The stream to it is in order, so this side knows exactly what it holds.
"""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from kvbaton.rpc.outbox import Outbox
from kvbaton.v1 import worker_pb2 as pb

from ..protocol.engine_request import MultimodalInput

MESSAGE_BYTES = 2**20  # a larger one would hold up both event loops while it is copied


class SentMedia:
    """The data that one worker keeps for this API server."""

    def __init__(self, outbox: Outbox[pb.WorkRequest], capacity: int) -> None:
        self._outbox, self._capacity = outbox, capacity
        self._held: OrderedDict[bytes, int] = OrderedDict()  # bytes by digest, the least recently used first
        self._used = 0

    def send(self, inputs: Sequence[MultimodalInput]) -> list[pb.MultimodalInput]:
        """Returns what names them, which must go into the outbox's current draft."""
        missing = []
        for each in inputs:
            if each.digest not in self._held:
                missing.append(each)
                self._held[each.digest] = each.held_bytes
                self._used += each.held_bytes
            self._held.move_to_end(each.digest)
        if missing:
            self._outbox.send_lazily(_messages(missing))
        while self._used > self._capacity:
            digest, size = self._held.popitem(last=False)
            self._outbox.draft.forget_media.append(digest)
            self._used -= size
        return [
            pb.MultimodalInput(
                start=start, length=length, digest=digest, kind=kind, height=height, width=width
            )
            for start, length, digest, _, kind, (height, width) in inputs
        ]


def _messages(inputs: list[MultimodalInput]) -> Iterator[pb.WorkRequest]:
    message, size = pb.WorkRequest(), 0
    for each in inputs:
        for at in range(0, len(each.data), MESSAGE_BYTES):
            piece = each.data[at : at + MESSAGE_BYTES]
            message.media.add(digest=each.digest, data=piece)
            if (size := size + len(piece)) >= MESSAGE_BYTES:
                yield message
                message, size = pb.WorkRequest(), 0
    if size:
        yield message
