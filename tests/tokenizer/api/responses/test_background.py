"""Background responses, started on one API server and followed or cancelled through another."""

import asyncio
import re

import grpc
import pytest

from kvbaton.errors import RequestError
from kvbaton.tokenizer.api.http import keep_alive
from kvbaton.tokenizer.api.responses import background
from kvbaton.tokenizer.api.responses import store as response_store
from tests.tokenizer.api.responses.kit import (
    PATH,
    WEATHER,
    call,
    checked,
    create,
    get,
    next_event,
    read_events,
    replica,
    texts,
    thought,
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


async def test_a_failure_is_stored(pair):
    owner, other = pair
    response = await create(owner, input="Hi", background=True)
    owner.engine.streams[0].end(RequestError(grpc.StatusCode.UNAVAILABLE, "no worker is left"))
    assert (await ended(other, response["id"]))["error"]["message"] == "no worker is left"


def cut_off(server):
    """It can no longer reach the metadata store, which to the others is as if it had died."""

    async def unreachable(_):
        raise RequestError(grpc.StatusCode.UNAVAILABLE, "cut off")

    server.engine.records.read = server.engine.records.write = unreachable


async def taken_over(server, response_id, monkeypatch):
    """The stream on which this server goes on with the response."""
    with monkeypatch.context() as patch:
        patch.setattr(response_store.State, "orphaned", True)
        await get(server, response_id)
    return await server.engine.stream()


@pytest.mark.parametrize("twice", [False, True])
async def test_a_stream_outlives_its_server_and_shuts_it_out(pair, records, monkeypatch, twice):
    owner, other = pair
    records.twice = twice
    owner.engine.script = ids(thought("Hm") + "Hello")
    other.engine.script = [*owner.engine.script, *ids(" you" + call("weather", city="Oslo"))]
    async with owner.http.post(PATH, json=STREAMED | {"tools": [WEATHER], "top_logprobs": 1}) as reply:
        seen = [await next_event(reply)]
        while seen[-1].get("delta") != "Hello":
            seen.append(await next_event(reply))
        reply.close()
    response_id = seen[0]["response"]["id"]
    cut_off(owner)
    owner.engine.streams[0].feed(ids(" them"))
    stream = await taken_over(other, response_id, monkeypatch)
    assert (stream.request.output, stream.request.seed) == (owner.engine.script, owner.engine.request.seed)
    owner.engine.records.read, owner.engine.records.write = records.read, records.write
    await until(lambda: owner.engine.streams[0].closed and memory(owner) == 0)
    await until(lambda: stream.token_ids == other.engine.script)
    stream.feed([END])
    events = seen + await events_of(other, response_id, after=len(seen) - 1)
    assert await events_of(owner, response_id) == events
    async with other.openai.responses.stream(response_id=response_id) as replay:
        response = await replay.get_final_response()
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call"]
    assert response.output_text == "Hello you" and response.created_at == seen[0]["response"]["created_at"]
    assert (
        "".join(each["delta"] for each in events if each["type"].endswith("output_text.delta")) == "Hello you"
    )
    assert not [name for name in await records.fields() if name.startswith(("job", "tokens"))]


async def test_a_reader_takes_over_what_a_server_leaves_at_its_shutdown(pair, records, monkeypatch):
    monkeypatch.setattr(response_store, "ORPHAN_SECONDS", 0.3)
    async with replica(records, drain_timeout=0) as leaving:
        leaving.engine.script, pair[1].engine.script = ids("Hello"), [*ids("Hello you"), END]
        response = await create(leaving, input="Hi", background=True)
        await leaving.server.drain()
        assert texts(await ended(pair[1], response["id"])) == ["Hello you"]


@pytest.mark.parametrize("cause", ["no other could", "previous_response_id"])
async def test_it_fails_if_no_server_can_go_on_with_it(pair, monkeypatch, cause):
    owner, other = pair
    first = await create(other, input="Hi")
    response = await create(owner, input="Hi", background=True, previous_response_id=first["id"])
    cut_off(owner)
    if cause == "previous_response_id":
        await get(other, first["id"], "DELETE")
    else:
        monkeypatch.setattr(background, "MOST_TAKEOVERS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(response_store.State, "orphaned", True)
        await get(other, response["id"])
    assert cause in (await ended(other, response["id"]))["error"]["message"]
    owner.engine.streams[0].close()
    await until(lambda: memory(owner) == memory(other) == 0)


async def test_its_event_ids_resume_it_and_keep_alives_do_not_break_the_sdk(pair, monkeypatch):
    monkeypatch.setattr(keep_alive, "QUIET_SECONDS", 0)
    owner, other = pair
    async for event in await owner.openai.responses.create(**STREAMED):
        if (
            event.type == "response.output_text.delta"
        ):  # the reader looks, and finds nothing, before the end comes
            asyncio.get_running_loop().call_later(0.1, owner.engine.streams[0].feed, [END])
    assert event.type == "response.completed"
    url = f"{PATH}/{event.response.id}?stream=true&starting_after=0"
    async with other.http.get(url) as reply:
        headers = {"Last-Event-ID": re.findall("(?m)^id: (.*)", await reply.text())[2]}
    for asking in (
        other.http.get(url, headers=headers),
        other.http.post(PATH, json=STREAMED, headers=headers),
    ):
        async with asking as reply:
            assert (await read_events(reply, first=4))[-1]["type"] == "response.completed"
    assert not other.engine.streams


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
