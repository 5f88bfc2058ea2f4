"""What a read that never ends may hold up: only the memory that it could land in."""

import asyncio

import pytest

from kvbaton.errors import RequestError
from kvbaton.worker.admin import reconciler
from testing.oracle import greedy
from tests.mesh.test_requests import GREEDY, PROMPT


async def test_quarantined_pages_hold_up_no_weight_update_and_keep_only_the_pool(
    real, checkpoints, monkeypatch
):
    monkeypatch.setattr(reconciler, "SETTLE_SECONDS", 0.2)
    await real.serve(checkpoints / "text", "p1", "d1", load_roots=str(checkpoints))
    keeper, end_read = real.workers["d1"].reconciler, real.workers["d1"].quarantine(3)
    await asyncio.wait_for(real.client.load_weights(checkpoints / "retrained", version="v2"), 15)
    await keeper.set_memory(["weights"], release=True)
    with pytest.raises(RequestError, match="quarantine"):
        await keeper.set_memory(["kv_cache"], release=True)
    await keeper.set_memory(["weights"], release=False)
    answer = await real.client.generate(PROMPT, max_tokens=8, **GREEDY)
    assert list(answer.token_ids) == greedy(str(checkpoints / "retrained"), PROMPT, 8)
    end_read()
    await keeper.set_memory(["kv_cache"], release=True)
