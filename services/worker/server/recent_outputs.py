"""The tokens of running and recent tasks, from which an API server resumes a stream that another one began.

An HTTP client returns only the id of its last event, which cannot hold the tokens. The worker that generated them has
them all, and keeping them here costs nothing for each token.
"""

import time
from array import array
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

from kvbaton.v1.worker_pb2 import RecalledOutput

from .task import Task

KEEP_SECONDS = 300.0
KEEP_BYTES = 64 * 2**20
_ENTRY_BYTES = 512  # beside the tokens


class _Output(NamedTuple):
    token_ids: "array[int]"
    fingerprint: str
    expires: float

    @property
    def size(self) -> int:
        return self.token_ids.itemsize * len(self.token_ids) + _ENTRY_BYTES


class RecentOutputs:
    """Holds token ids alone, and no KV page. Only tasks with a `recall_key` are kept."""

    def __init__(self) -> None:
        self._running: set[Task] = set()
        self._ended: OrderedDict[bytes, _Output] = OrderedDict()  # the oldest first
        self._size = 0

    def on_start(self, task: Task) -> None:
        if task.start.recall_key:
            self._running.add(task)

    def on_end(self, task: Task) -> None:
        if key := task.start.recall_key:
            self._running.remove(task)
            self._remove(key)
            output = self._ended[key] = _output_of(task)
            self._size += output.size
            self.trim()

    def recall(self, keys: Collection[bytes]) -> list[RecalledOutput]:
        found = [(key, self._ended[key]) for key in keys if key in self._ended]
        found += [(key, _output_of(task)) for task in self._running if (key := task.start.recall_key) in keys]
        return [
            RecalledOutput(key=key, token_ids=each.token_ids, fingerprint=each.fingerprint)
            for key, each in found
        ]

    def trim(self) -> None:
        while self._ended:
            key, oldest = next(iter(self._ended.items()))
            if self._size <= KEEP_BYTES and oldest.expires > time.monotonic():
                return
            self._remove(key)

    def _remove(self, key: bytes) -> None:
        if output := self._ended.pop(key, None):
            self._size -= output.size


def _output_of(task: Task) -> _Output:
    token_ids = array("i", task.sequence.tokens[task.start.prompt_length :])
    return _Output(token_ids, task.start.fingerprint, time.monotonic() + KEEP_SECONDS)
