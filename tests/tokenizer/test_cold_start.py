"""An API server whose workers have scaled to zero."""

import asyncio
from contextlib import asynccontextmanager

import anthropic
import openai
import pytest
from prometheus_client import REGISTRY

from kvbaton.tokenizer.api.http import keep_alive
from kvbaton.v1.scheduler_pb2 import Fleet
from tests.mesh.rig import Rig
from tests.tokenizer.scripted import ANSWER, CHAT, MODEL, serving, until

PATH, BODY = "/v1/completions", {"prompt": "a", "max_tokens": 99}


def held():
    return REGISTRY.get_sample_value("kvbaton_held_requests")


def report(server, **fleet):
    server.engine.fleet = Fleet(**{"stores": ["store"]} | fleet)
    server.server.fleet_changed()


@asynccontextmanager
async def asleep(**changes):
    async with serving(**{"cold_start_timeout": 60} | changes) as server:
        server.server._frontend._fleet_length = 0  # it has never seen a worker
        report(server)
        yield server


async def health(server):
    async with server.http.get("/health") as response:
        return response.status


async def test_it_is_ready_and_refuses_an_invalid_request_at_once():
    async with asleep() as server:
        assert await health(server) == 200
        assert [each.id async for each in server.openai.models.list()] == [MODEL]
        assert (await server.post(PATH, {"prompt": " a" * 9000, "stream": True}))[0] == 400


@pytest.mark.parametrize(
    ("changes", "fleet"), [({"cold_start_timeout": 0}, {}), ({}, {"stores": []}), ({}, {"resting": 1})]
)
async def test_nothing_is_held_when_no_new_worker_is_expected(changes, fleet):
    async with asleep(**changes) as server:
        report(server, **fleet)
        assert (await health(server), (await server.post(PATH, BODY))[0]) == (503, 503)


async def test_streams_of_every_api_are_kept_alive_and_then_answered(monkeypatch):
    monkeypatch.setattr(keep_alive, "QUIET_SECONDS", 0)
    async with (
        asleep() as server,
        anthropic.AsyncAnthropic(base_url=server.url, api_key="unused", max_retries=0) as theirs,
        # Each of these returns once the first bytes have come.
        server.openai.chat.completions.stream(model=MODEL, messages=CHAT) as chat,
        server.openai.responses.stream(model=MODEL, input="a") as response,
        theirs.messages.stream(model=MODEL, messages=CHAT, max_tokens=99) as message,
    ):
        plain, call = (
            asyncio.create_task(each) for each in (server.post(PATH, BODY), server.grpc.generate("a"))
        )
        await until(lambda: held() == 5)
        assert not server.engine.streams
        report(server, max_length=4096)
        assert (await chat.get_final_completion()).choices[0].message.content == ANSWER
        assert (await response.get_final_response()).output_text == ANSWER
        assert await message.get_final_text() == ANSWER
        assert (await plain)[1]["choices"][0]["text"] == (await call).text == ANSWER
        assert held() == 0 and all(each.request.patient for each in server.engine.streams)


async def test_held_requests_are_fitted_to_the_pool_of_the_worker_that_comes():
    async with asleep() as server:
        calls = asyncio.gather(server.grpc.generate([5] * 10), server.post(PATH, BODY | {"max_tokens": 500}))
        await until(lambda: held() == 2)
        report(server, max_length=100)
        _, (status, _) = await calls
        assert ([each.request.max_tokens for each in server.engine.streams], status) == ([90], 400)


async def test_only_so_many_are_held_and_one_that_ends_makes_room():
    async with asleep(max_held=2) as server:
        leaving = asyncio.create_task(server.post(PATH, BODY))
        aborted = asyncio.create_task(server.grpc.generate("a", request_id="mine"))
        await until(lambda: held() == 2)
        async with server.http.post(PATH, json=BODY) as refused:
            assert (refused.status, refused.headers["Retry-After"]) == (429, "10")
        leaving.cancel()
        assert await server.grpc.abort("mine")
        assert (await aborted).finish_reason == "abort"
        await until(lambda: held() == 0)


async def test_the_wait_is_bounded_and_so_is_a_drain(monkeypatch):
    monkeypatch.setattr(keep_alive, "QUIET_SECONDS", 0)
    async with asleep(cold_start_timeout=0.05) as server:
        assert (await server.post(PATH, BODY))[0] == 503
        chunks = await server.openai.completions.create(model=MODEL, prompt="a", stream=True)
        with pytest.raises(openai.APIError, match="no worker became ready"):
            await anext(chunks)
    async with asleep(drain_timeout=0) as server:
        call = asyncio.create_task(server.post(PATH, BODY))
        await until(held)
        await server.server.drain()
        assert (await call)[0] == 503


async def test_a_request_that_just_misses_the_last_worker_waits_for_the_next():
    rig = await Rig().start("u1", api_server={"cold_start_timeout": 60, "outage_timeout": 0})
    try:
        await rig.drain("u1")
        await until(lambda: not rig.dispatcher.fleet.max_length)
        assert rig.dispatcher.fleet.stores
        stream = rig.submit()
        await asyncio.sleep(0.2)
        await rig.add("u2")
        await rig.read(stream)
    finally:
        await rig.close()
