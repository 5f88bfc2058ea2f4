"""What a read that never ends may hold up: only the memory that it could land in."""

import asyncio

import pytest

from kvbaton.errors import RequestError
from kvbaton.worker.admin import memory
from testing.oracle import greedy
from tests.mesh.test_requests import GREEDY, PROMPT


async def test_quarantined_pages_hold_up_no_weight_update_and_keep_only_the_pool(
    real, checkpoints, monkeypatch
):
    monkeypatch.setattr(memory, "SETTLE_SECONDS", 0.2)
    await real.serve(checkpoints / "text", "p1", "d1", load_roots=str(checkpoints))
    control, end_read = real.workers["d1"].reconciler.memory, real.workers["d1"].quarantine(3)
    await asyncio.wait_for(real.client.load_weights(checkpoints / "retrained", version="v2"), 15)
    await control.change(["weights"], release=True)
    with pytest.raises(RequestError, match="quarantine"):
        await control.change(["kv_cache"], release=True)
    await control.change(["weights"], release=False)
    answer = await real.client.generate(PROMPT, max_tokens=8, **GREEDY)
    assert list(answer.token_ids) == greedy(str(checkpoints / "retrained"), PROMPT, 8)
    end_read()
    await control.change(["kv_cache"], release=True)
