"""What a read that never ends may hold up: only the memory that it could land in."""

import asyncio

import pytest

from benchmarks.oracle import greedy
from kvbaton.errors import RequestError
from kvbaton.worker import steward
from kvbaton.worker.batching.sequence import Sequence
from tests.mesh.test_requests import GREEDY, PROMPT


async def test_quarantined_pages_hold_up_no_weight_update_and_keep_only_the_pool(real, shelf, monkeypatch):
    monkeypatch.setattr(steward, "SETTLE_SECONDS", 0.2)
    await real.serve(shelf / "text", "p1", "d1", load_roots=str(shelf))
    planner, keeper = real.workers["d1"].planner, real.workers["d1"].worker._steward
    planner.quarantine(Sequence("", [], 0, 0), pages := planner.cache.allocate(3))
    await asyncio.wait_for(real.client.load_weights(shelf / "retrained", version="v2"), 15)
    await keeper.set_memory(["weights"], release=True)
    with pytest.raises(RequestError, match="quarantine"):
        await keeper.set_memory(["kv_cache"], release=True)
    await keeper.set_memory(["weights"], release=False)
    answer = await real.client.generate(PROMPT, max_tokens=8, **GREEDY)
    assert list(answer.token_ids) == greedy(str(shelf / "retrained"), PROMPT, 8)
    planner.lift(pages)
    await keeper.set_memory(["kv_cache"], release=True)
