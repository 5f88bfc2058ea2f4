"""Every position gets its own score once, whatever happens to the request on the way."""

import asyncio

import pytest

from kvbaton.v1.worker_pb2 import LogprobsParams, PositionLogprobs
from tests.mesh.rig import eventually
from tests.toy_model import kv_of, logprob

PROMPT = list(range(70))


async def prefix_hit(rig, submit):
    await rig.read(rig.submit(PROMPT))
    await rig.assert_clean()
    (stream,) = await rig.read_all([submit()])
    assert stream.cached_tokens == (stream.request.logprobs.first_position - 1) // 4 * 4
    return [stream]


async def preemption(rig, submit):
    streams = await rig.read_all([submit(cache_salt=str(index)) for index in range(4)])
    assert any(stream.retractions for stream in streams)
    return streams


async def migration(rig, submit):
    stream = await rig.read(submit(), 3)
    heir = await rig.add("d2")
    await eventually(lambda: rig.dispatcher.fleet.workers == 3)
    await rig.drain("d1")
    await rig.read(stream)
    assert heir.report().load.pages_received
    return [stream]


async def prefill_dies(rig, submit):
    rig.workers["p1"].model.delay = 0.1
    stream = submit()
    await eventually(lambda: rig.workers["p1"].model.computed_tokens >= 48)
    await asyncio.sleep(0.03)
    await rig.kill("p1")
    return [await rig.read(stream)]


def logprobs_of(stream):
    scores = map(PositionLogprobs.FromString, [*stream.logprobs.prompt, *stream.logprobs.output.values()])
    return {score.position: score.logprob for score in scores}


async def decode_dies(rig, submit):
    stream = await rig.read(submit(), 10)
    await rig.kill("d1")
    return [await rig.read(stream)]


@pytest.mark.parametrize("first", [1, 30, len(PROMPT)])
@pytest.mark.parametrize("event", [prefix_hit, preemption, migration, prefill_dies, decode_dies])
async def test_scores_survive(rig, event, first):
    await rig.start(
        "p1", "d1", pages=80, reserve_tokens=0, host_pages=30, delay=0.006 if event is migration else 0.001
    )

    def submit(**fields):
        return rig.submit(PROMPT, 150, logprobs=LogprobsParams(first_position=first), **fields)

    for stream in await event(rig, submit):
        tokens = PROMPT + stream.got
        kv = kv_of(tokens)
        expected = {at: logprob(kv[:at], tokens[at]) for at in range(first, len(tokens))}
        assert logprobs_of(stream) == expected


async def test_max_tokens_0_scores_the_prompt_and_warms_the_cache_without_a_decode_worker(rig):
    await rig.start("p1", "d1")
    stream = await rig.read(rig.submit(PROMPT, 0, logprobs=LogprobsParams(first_position=1)))
    assert (stream.got, stream.finish_reason) == ([], "length")
    assert set(logprobs_of(stream)) >= set(range(1, len(PROMPT)))
    assert rig.workers["d1"].model.computed_tokens == rig.workers["d1"].report().load.pages_received == 0
    await eventually(lambda: rig.workers["p1"].scheduler.idle)
    assert (await rig.read(rig.submit(PROMPT))).cached_tokens == 68
