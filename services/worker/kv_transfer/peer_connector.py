"""The KV connector for handoffs: it ties the scheduler's decisions to a sequence's transfer session."""

from collections.abc import Iterator
from contextlib import contextmanager

from ..kvcache.connector import ExternalKV, KVConnector, PoolHit
from ..protocol.scheduler_output import SchedulerOutput
from ..protocol.sequence import Sequence
from .bootstrap import TransferSession


class PeerConnector(KVConnector):
    """Writes `Sequence.transfer`. The pages themselves are moved by `KVSender` and `KVReceiver`."""

    def __init__(self) -> None:
        self._sessions: dict[Sequence, TransferSession] = {}

    @contextmanager
    def attach(self, sequence: Sequence, session: TransferSession) -> Iterator[None]:
        """A sender attaches for as long as its lease lasts."""
        self._sessions[sequence] = session
        try:
            yield
        finally:
            del self._sessions[sequence]

    def set_sending(self, sequence: Sequence, sending: bool) -> None:
        sequence.transfer.sending = sending

    def lookup(self, sequence: Sequence, pool: PoolHit) -> ExternalKV | None:
        return ExternalKV(len(sequence.tokens), in_background=True) if sequence.transfer.receiving else None

    def on_preempt(self, sequence: Sequence, pages: list[int], step: SchedulerOutput) -> bool:
        """Only a late mask preempts a sender. Its pages will be reused, so the lease must not be confirmed."""
        if sequence.transfer.sending and (session := self._sessions.get(sequence)):
            session.withdraw("the sequence has given up its pages")
        return False

    def release(self, sequence: Sequence) -> None:
        sequence.transfer.receiving = False
