"""Sliding windows and recurrent state on their way through the mesh. The toy model checks them at every step."""

import pytest

from tests.mesh.rig import eventually
from tests.mesh.test_migration import with_peer

TAILED = pytest.mark.parametrize("stores", ["sliding", "mixed", "recurrent"])


@pytest.mark.parametrize(
    ("stores", "full", "hybrid"), [("sliding", 0, 2), ("mixed", 50, 4), ("recurrent", 50, 3)]
)
async def test_only_the_window_is_held_and_moved_and_the_hybrid_pages_are_sent_again_on_a_hit(
    rig, stores, full, hybrid
):
    await rig.start("p1", "d1", stores=stores, delay=0.002)
    prompt, decode = list(range(200)), rig.workers["d1"]
    stream = await rig.read(rig.submit(prompt, 100), 50)
    assert decode.report().load.pages_received == full + hybrid
    assert decode.report().load.pages_held <= full * 1.5 + 2 * hybrid
    await rig.read(stream)
    assert (await rig.read(rig.submit(prompt))).cached_tokens == 196
    assert decode.report().load.pages_received == full + hybrid + bool(full) + hybrid
    await rig.assert_clean()


@TAILED
async def test_a_hit_stops_at_a_snapshot_and_one_is_taken_where_prompts_part(rig, stores):
    await rig.start("u1", stores=stores, chunk=64)
    hits = [(await rig.read(rig.submit([*range(90), *[end] * 20]))).cached_tokens for end in (1, 2, 3)]
    assert hits == [0, 64, 88]


@TAILED
@pytest.mark.parametrize("length", [100, 103])
async def test_the_next_turn_hits_though_it_lacks_the_tokens_that_opened_a_thought(rig, stores, length):
    await rig.start("u1", stores=stores, chunk=64)
    await rig.read(rig.submit([*range(length), 1, 1, 1, 1]))
    assert (await rig.read(rig.submit([*range(length), *[2] * 20]))).cached_tokens == 100


@TAILED
@pytest.mark.parametrize("host_pages", [0, 200])
async def test_streams_survive_preemption(rig, stores, host_pages):
    await rig.start(
        "p1",
        "d1",
        stores=stores,
        pages=9 if stores == "sliding" else 40,
        reserve_tokens=0,
        host_pages=host_pages,
    )
    streams = await rig.read_all([rig.submit(3, 30 if stores == "sliding" else 60) for _ in range(8)])
    assert any(stream.retractions for stream in streams)
    await rig.assert_clean()


@TAILED
async def test_a_migration_moves_the_tail_and_a_damaged_one_is_never_used(rig, stores):
    await rig.start("d1", stores=stores, delay=0.005)
    streams = await rig.read_all([rig.submit(length, 400) for length in (2, 50)], 5)
    heir = await with_peer(rig, "d2", stores=stores)
    heir.model.damage = 1
    gone = await rig.drain("d1")
    await rig.read_all(streams)
    assert heir.model.computed_tokens and not heir.model.damage
    assert gone.model.computed_tokens + heir.model.computed_tokens == 52 + 2 * 399
    await eventually(lambda: heir.clean)
