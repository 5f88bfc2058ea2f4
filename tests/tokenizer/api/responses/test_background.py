"""Background responses, started on one API server and followed or cancelled through another."""

import asyncio

import grpc
import pytest

from kvbaton.errors import RequestError
from kvbaton.tokenizer.api.responses import store as response_store
from tests.tokenizer.api.responses.kit import (
    PATH,
    checked,
    create,
    get,
    next_event,
    read_events,
    replica,
    texts,
    turns,
)
from tests.tokenizer.scripted import END, ids, until

STREAMED = {"input": "Hi", "background": True, "stream": True}


@pytest.fixture
def pair(pair):
    pair[0].engine.script = ids("Hello")
    return pair


def memory(server):
    return server.server._frontend.budget.used


async def ended(server, response_id):
    async with asyncio.timeout(10):
        while (response := (await get(server, response_id))[1])["status"] == "in_progress":
            await asyncio.sleep(0.005)
    return checked(response)


async def events_of(server, response_id, after=-1):
    async with server.http.get(f"{PATH}/{response_id}?stream=true&starting_after={after}") as reply:
        return await read_events(reply, first=after + 1)


async def test_it_runs_after_its_request_and_holds_memory_until_it_ends(pair):
    owner, other = pair
    response = await create(owner, input="Hi", background=True)
    assert response["status"] == "in_progress" and await get(other, response["id"]) == (200, response)
    assert (await other.post(PATH, {"previous_response_id": response["id"]}))[0] == 409
    assert (await get(other, response["id"] + "?stream=true"))[0] == 400
    assert memory(owner) > 0
    owner.engine.streams[0].feed([*ids(" you"), END])
    assert texts(await ended(other, response["id"])) == ["Hello you"]
    await until(lambda: memory(owner) == 0)
    assert (await other.openai.responses.cancel(response["id"])).status == "completed"
    plain = await create(other, previous_response_id=response["id"], input="More")
    assert turns(other) == ["user\nHi", "assistant\nHello you", "user\nMore"]
    assert (await get(other, plain["id"] + "/cancel", "POST"))[0] == 400


@pytest.mark.parametrize("twice", [False, True])
async def test_a_stream_resumes_on_another_server_after_a_disconnect(pair, records, twice):
    owner, other = pair
    records.twice = twice
    async with owner.http.post(PATH, json=STREAMED) as reply:
        seen = [await next_event(reply) for _ in range(5)]
        reply.close()
    response_id = seen[0]["response"]["id"]
    rest = asyncio.create_task(events_of(other, response_id, after=4))
    owner.engine.streams[0].feed([*ids(" you"), END])
    events = seen + await rest
    assert "".join(event.get("delta", "") for event in events) == "Hello you"
    assert events[-1]["response"] == await ended(other, response_id)
    assert await events_of(owner, response_id) == events
    assert await events_of(owner, response_id, after=len(events) - 1) == []
    async with other.openai.responses.stream(response_id=response_id, starting_after=2) as replay:
        assert (await replay.get_final_response()).output_text == "Hello you"


@pytest.mark.parametrize("how", ["cancel", "delete"])
async def test_another_server_stops_it(pair, how):
    owner, other = pair
    async with owner.http.post(PATH, json=STREAMED) as reply:
        response_id = (await next_event(reply))["response"]["id"]
        await getattr(other.openai.responses, how)(response_id)
        last = (await read_events(reply, first=1))[-1]
    await until(lambda: owner.engine.streams[0].closed and memory(owner) == 0)
    status, response = await get(owner, response_id)
    if how == "cancel":
        assert response["status"] == "cancelled" and last["response"] == response
    else:
        assert (status, last["type"]) == (404, "error")


async def test_a_failure_and_a_drain_are_stored(pair, records):
    owner, other = pair
    response = await create(owner, input="Hi", background=True)
    owner.engine.streams[0].end(RequestError(grpc.StatusCode.UNAVAILABLE, "no worker is left"))
    assert (await ended(other, response["id"]))["error"]["message"] == "no worker is left"
    async with replica(records, drain_timeout=0) as leaving:
        leaving.engine.script = []
        response = await create(leaving, input="Hi", background=True)
        await leaving.server.drain()
        assert "shutting down" in (await ended(other, response["id"]))["error"]["message"]


async def test_it_fails_once_its_server_is_silent_and_stays_failed(pair, records, monkeypatch):
    async def unreachable(_):
        raise RequestError(grpc.StatusCode.UNAVAILABLE, "cut off")

    owner, other = pair
    response = await create(owner, input="Hi", background=True)
    owner.engine.records.read = owner.engine.records.write = unreachable
    monkeypatch.setattr(response_store, "ORPHAN_SECONDS", 0.02)
    failed = await ended(other, response["id"])
    assert failed["status"] == "failed" and not owner.engine.streams[0].closed
    owner.engine.records.read, owner.engine.records.write = records.read, records.write
    await until(lambda: memory(owner) == 0)
    assert owner.engine.streams[0].closed and await ended(other, response["id"]) == failed


async def test_a_silent_generation_shows_that_it_lives(pair, records, monkeypatch):
    monkeypatch.setattr(response_store, "ORPHAN_SECONDS", 0.02)
    response = await create(pair[0], input="Hi", background=True)
    await until(lambda: sum(write.key.startswith("response:") for write in records.writes) > 3)
    monkeypatch.setattr(response_store, "ORPHAN_SECONDS", 60)
    pair[0].engine.streams[0].feed([END])
    assert texts(await ended(pair[1], response["id"])) == ["Hello"]


async def test_running_responses_fill_the_budget_and_one_that_is_evicted_fails(records):
    async with replica(records) as server:
        server.engine.script, budget = [], server.server._frontend.budget
        first = await create(server, input="Hi", background=True)
        budget.capacity = 4 * budget.used
        statuses = [(await server.post(PATH, {"input": "Hi", "background": True}))[0] for _ in range(3)]
        assert statuses[-1] == 429
        server.engine.streams[0].request.meter(budget.capacity)
        assert (await ended(server, first["id"]))["error"]["code"] == "rate_limit_exceeded"
        for stream in server.engine.streams:
            stream.feed([END])
        await until(lambda: budget.used == 0)


async def test_it_is_not_refused_for_a_ttft_target_since_no_client_could_retry(pair):
    await create(pair[0], input="Hi", background=True)
    assert pair[0].engine.streams[0].request.patient
    pair[0].engine.streams[0].feed([END])
