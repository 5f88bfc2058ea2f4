"""Bugs to plant, to show that the simulation finds them. They are planted in the memory of one run, and in no file."""

import inspect
import textwrap

from kvbaton.scheduler.service import SchedulerService
from kvbaton.tokenizer.dispatch.request_stream import RequestStream
from kvbaton.worker.kv_tiers.storage_tier import StorageTier
from kvbaton.worker.kv_transfer import receiver
from kvbaton.worker.kv_transfer.bootstrap import BootstrapClient

# A function, a piece of its source, and what takes the place of that.
BUGS = {
    # A read that was given up lands in pages that another sequence has by then.
    "no-quarantine": (receiver.quarantine_unless_done, "if not read.done():", "if False:"),
    # The pages of such a read are never used again.
    "endless-quarantine": (receiver.quarantine_unless_done, "scheduler.lift_quarantine(pages)", "None"),
    # Decode's token overtakes prefill's, and is taken in its place.
    "tokens-as-they-come": (
        RequestStream._on_token,
        "self._early[position] = token",
        "position = self._length",
    ),
    # A worker that loses the KV store waits in its rooms for ever.
    "deaf-rooms": (BootstrapClient._meet, "session.on_update(pb.RoomUpdate(fail=fail))", "pass"),
    # A damaged page from disk counts as good.
    "trusted-disk": (StorageTier._fetch, "all(call.result())", "True"),
    # A scheduler keeps the placements of an API server that has died.
    "kept-placements": (SchedulerService.Place, "[*stream.queued, *stream.placed]", "[*stream.queued]"),
}


def plant(name):
    function, old, new = BUGS[name]
    source, names = textwrap.dedent(inspect.getsource(function)), {}
    assert source.count(old) == 1, f"{function.__qualname__} has changed; plant {name} in another way"
    exec(source.replace(old, new), function.__globals__, names)
    function.__code__ = names[function.__name__].__code__
