"""Takes one sequence through prefill, a handoff to this same worker and decode, before any request comes."""

import asyncio

from kvbaton.errors import StartupError
from kvbaton.rpc.outbox import Outbox
from kvbaton.sampling_params import SamplingParams
from kvbaton.v1 import worker_pb2 as pb
from kvbaton.v1.mesh_pb2 import Room

from ..kv_transfer.bootstrap import IN_PROCESS
from ..kvcache.manager import KVCacheManager
from .connections import NewTask
from .convert import SharedInputs
from .responses import TaskOutput


async def warm_up(new_task: NewTask, kv: KVCacheManager, max_length: int, *, generates: bool) -> None:
    """`kv` is the first DP rank's. Raises StartupError."""
    page_size = kv.spec.page_size
    length = max(1, min(page_size + 1, max_length - 3))
    start = pb.Start(
        request_id="warm-up",
        token_ids=[0] * length,
        prompt_length=length,
        max_length=min(length + (3 if generates else 1), max_length),
        sampling_params=SamplingParams(temperature=1.0).encode(),
    )
    starts = [start]
    holds_both_sides = kv.num_slots > 1 and kv.cache.total >= 2 * kv.spec.pages(length + 4 * page_size)
    if generates and max_length > 3 and holds_both_sides:
        room = Room(bootstrap_host=IN_PROCESS, bootstrap_room=1)
        starts = [pb.Start(send=room), pb.Start(receive=room)]
        for side in starts:
            side.MergeFrom(start)
    outbox = Outbox(pb.WorkResponse)
    tasks = [new_task(each, SharedInputs(), TaskOutput(outbox, number)) for number, each in enumerate(starts)]
    await asyncio.gather(*(task.run() for task in tasks))
    for finish in outbox.draft.finishes:
        if finish.outcome == pb.OUTCOME_FAILED:
            raise StartupError(f"warm-up failed: {finish.detail}")
    kv.cache.flush()
