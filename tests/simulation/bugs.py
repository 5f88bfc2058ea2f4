"""Bugs to plant, to show that the simulation finds them. They are planted in the memory of one run, and in no file."""

import inspect
import textwrap
from collections.abc import Callable
from typing import NamedTuple

from kvbaton.scheduler.service import SchedulerService
from kvbaton.tokenizer.dispatch.request_stream import RequestStream
from kvbaton.tokenizer.dispatch.worker_client import RemoteTask
from kvbaton.worker.kv_tiers.storage_tier import StorageTier
from kvbaton.worker.kv_transfer.bootstrap import BootstrapClient
from kvbaton.worker.kv_transfer.receiver import quarantine_unless_done


class Bug(NamedTuple):
    function: Callable
    right: str  # a piece of its source
    wrong: str
    symptom: str  # a part of the violation


BUGS = {
    # A read that was given up lands in pages that another sequence has by then.
    "no-quarantine": Bug(quarantine_unless_done, "if not read.done():", "if False:", "has changed"),
    # The pages of such a read are never used again.
    "endless-quarantine": Bug(
        quarantine_unless_done, "scheduler.lift_quarantine(pages)", "None", "quarantined"
    ),
    # Decode's token overtakes prefill's, and is taken in its place.
    "tokens-as-they-come": Bug(
        RequestStream._on_token, "self._early[position] = token", "position = self._length", "has changed"
    ),
    # A worker that loses the KV store waits in its rooms for ever.
    "deaf-rooms": Bug(
        BootstrapClient._meet, "session.on_update(pb.RoomUpdate(fail=fail))", "pass", "do not end"
    ),
    # A damaged page from disk counts as good.
    "trusted-disk": Bug(StorageTier._fetch, "all(call.result())", "True", "has changed"),
    # A stream fails over to a worker with other weights.
    "any-weights": Bug(
        RequestStream._place, "if migrating or self._output else", "if migrating else", "has changed"
    ),
    # A worker is not told that a client has gone.
    "silent-abort": Bug(
        RemoteTask.abort, "self.worker.outbox.draft.commands.add", "dict", "without its client"
    ),
    # A scheduler keeps the placements of an API server that has died.
    "kept-placements": Bug(SchedulerService.Place, ", *stream.placed]", "]", "placements"),
}


def plant(name):
    function, right, wrong, _ = BUGS[name]
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(right) == 1, f"{function.__qualname__} has changed; plant {name} in another way"
    exec(source.replace(right, wrong), function.__globals__, names)
    function.__code__ = names[function.__name__].__code__
