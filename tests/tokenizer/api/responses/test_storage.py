"""Stored responses, over a real KV store that two API servers share."""

import asyncio
import json
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import grpc
import openai
import pytest
from openai.types.responses import ResponseItemList

from kvbaton.errors import RequestError
from kvbaton.tokenizer.api.responses import store as response_store
from kvbaton.tokenizer.api.responses import threads
from kvbaton.tokenizer.api.responses.record import key_of
from kvbaton.tokenizer.protocol.tenant import EVERYONE
from kvbaton.v1.records_pb2 import ReadRequest, WriteRequest
from tests.kvstore.valkey_server import valkey_server
from tests.tokenizer.api.responses.kit import PATH, create, get, replica, say, stream, texts, turns
from tests.tokenizer.scripted import ANSWER, MODEL
from tests.tokenizer.sessions.test_sessions import store


def stored_bytes(folder):
    with closing(sqlite3.connect(folder / "records.sqlite")) as database:
        return b"".join(value for (value,) in database.execute("SELECT value FROM fields"))


async def chain(servers, questions, previous=None):
    made = []
    for index, question in enumerate(questions):
        say(server := servers[index % len(servers)], f"Re {question[:3]}")
        made.append(previous := (await create(server, input=question, previous_response_id=previous))["id"])
    return made


async def history(server, response_id):
    await create(server, previous_response_id=response_id, store=False)
    return [turn.partition("\n")[2] for turn in turns(server)]


async def test_another_server_has_a_response_once_its_stream_has_ended(pair):
    first, second = pair
    events = await stream(first, input="Grüße", instructions="Only now", top_logprobs=1)
    response = events[-1]["response"]
    assert await get(second, response["id"]) == (200, response)
    assert await history(second, response["id"]) == ["Grüße", ANSWER]
    await second.openai.responses.delete(response["id"])
    for path, method in (("", "GET"), ("", "DELETE"), ("/cancel", "POST"), ("/input_items", "GET")):
        assert (await get(first, response["id"] + path, method))[0] == 404
    with pytest.raises(openai.BadRequestError) as refusal:
        await first.openai.responses.create(model=MODEL, input="Hi", previous_response_id=response["id"])
    assert (refusal.value.code, refusal.value.param) == (
        "previous_response_not_found",
        "previous_response_id",
    )
    status, body = await first.post(PATH, {"input": [{"id": response["output"][0]["id"]}]})
    assert (status, body["error"]["param"]) == (404, "input[0].id")


async def test_old_responses_make_room_for_new_ones(records, tmp_path):
    async with replica(records, response_store_mib=1) as server:
        made = [(await create(server, input="Hi", user="x" * 200_000))["id"] for _ in range(12)]
        assert [(await get(server, each))[0] for each in made] == [404] * 7 + [200] * 5
        assert await history(server, made[-1]) == ["Hi", ANSWER] and len(stored_bytes(tmp_path)) < 2**20


async def test_a_chain_stores_each_input_once_and_is_read_in_a_few_calls(pair, records, tmp_path):
    questions = [f"Q{index:02} is a long question" for index in range(12)]
    made = await chain(pair, questions)
    assert {stored_bytes(tmp_path).count(question.encode()) for question in questions} == {1}
    records.reads.clear()
    assert (await history(pair[0], made[-1]))[::2] == questions
    assert len(records.reads) == 4
    assert not any(made[0][5:] in write.key for write in records.writes)


async def test_branches_keep_their_own_histories(pair):
    root, _ = await chain(pair, ["A", "B"])
    forks = await asyncio.gather(*(create(pair[0], input=text, previous_response_id=root) for text in "CDE"))
    tip = forks[0]["id"]
    racers = await asyncio.gather(
        *(
            create(server, input=text, previous_response_id=tip)
            for server, text in zip(pair, "FG", strict=True)
        )
    )
    found = [(await history(pair[1], response["id"]))[::2] for response in (*forks, *racers)]
    assert found == [list(text) for text in ("AC", "AD", "AE", "ACF", "ACG")]


async def test_a_deleted_ancestor_breaks_no_chain_and_a_deleted_chain_leaves_nothing(pair, tmp_path):
    first, second, third = await chain(pair, ["One", "Two", "Three"])
    assert (await get(pair[0], first, "DELETE"))[1] == {"id": first, "object": "response", "deleted": True}
    await get(pair[0], third, "DELETE")
    assert await history(pair[1], second) == ["One", "Re One", "Two", "Re Two"]
    assert b"Three" not in stored_bytes(tmp_path)
    await get(pair[0], second, "DELETE")
    assert stored_bytes(tmp_path) == b""


async def test_a_response_expires_and_its_descendants_outlive_it(pair, monkeypatch):
    now = time.time()
    clock = SimpleNamespace(time=lambda: now, monotonic=time.monotonic)
    for module in (response_store, threads):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr("kvbaton.kvstore.records.sqlite.time", clock)
    (old,) = await chain(pair, ["One"])
    now += 86_000
    (new,) = await chain(pair, ["Two"], old)
    now += 1000
    assert (await get(pair[0], old))[0] == 404
    assert (await history(pair[0], new))[::2] == ["One", "Two"]
    now += 86_000
    assert (await get(pair[0], f"{new}/input_items"))[0] == 404


async def test_valkey_holds_a_chain_though_every_write_is_sent_twice(tmp_path):
    with valkey_server(tmp_path) as valkey:
        async with store(valkey.url) as records, replica(records) as server:
            records.twice = True
            made = await chain([server], ["A", "B", "C"])
            assert (await history(server, made[2]))[::2] == ["A", "B", "C"]
            for response_id in made:
                assert (await get(server, response_id, "DELETE"))[0] == 200
            keys = {write.key for write in records.writes}
            assert len(keys) == 4
            assert not any([(await records.read(ReadRequest(key=key))).version for key in keys])


async def test_input_items_come_in_pages(pair):
    items = [
        {"role": "assistant", "content": "Hello"},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "g", "input": "x"},
        {"type": "function_call_output", "call_id": "a", "output": "1"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "2", "id": "mine"},
    ]
    (first,) = await chain(pair, ["One"])
    path = (await create(pair[0], input=items, previous_response_id=first))["id"] + "/input_items"
    _, whole = await get(pair[1], path)
    ResponseItemList.model_validate_json(json.dumps(whole), strict=True)
    assert (whole["first_id"], whole["data"][-1]["content"][0]["text"]) == ("mine", "One")
    pages = pair[1].openai.responses.input_items.list(path.split("/")[0], limit=3, order="asc")
    assert [item.id async for item in pages] == [item["id"] for item in whole["data"][::-1]]
    assert len(whole["data"]) == 8
    for query in ("limit=0", "limit=x", "order=up", "after=none"):
        status, body = await get(pair[1], f"{path}?{query}")
        assert (status, body["error"]["param"]) == (400, query.split("=")[0])


async def test_nothing_is_stored_if_the_caller_or_the_operator_says_so(records):
    async with replica(records) as usual, replica(records, response_ttl=0) as forgetful:
        for server, response in (
            (usual, await create(usual, input="Hi", store=False)),
            (forgetful, await create(forgetful, input="Hi")),
        ):
            assert response["store"] is False and (await get(server, response["id"]))[0] == 404
        status, body = await forgetful.post(PATH, {"input": "Hi", "background": True})
        assert status == 400 and "--response-ttl" in body["error"]["message"]
    assert not records.writes


async def test_a_failure_to_store_is_reported_with_the_output(pair):
    async def refuse(_):
        raise RequestError(grpc.StatusCode.UNAVAILABLE, "its storage is full")

    server = pair[0]
    server.engine.records.write = refuse
    failed = (await stream(server, input="Hi"))[-1]["response"]
    assert (failed["status"], texts(failed)) == ("failed", [ANSWER])
    assert "not stored" in failed["error"]["message"] and "full" in failed["error"]["message"]
    for more in ({}, {"background": True}):
        assert (await server.post(PATH, {"input": "Hi"} | more))[0] == 503
    assert all(each.closed for each in server.engine.streams)
    assert texts(await create(server, input="Hi", store=False)) == [ANSWER]


async def test_a_later_format_is_refused_by_its_number(pair, records):
    (made,) = await chain(pair, ["One"])
    key = key_of(EVERYONE, "response", made)
    version = (await records.read(ReadRequest(key=key))).version
    await records.write(WriteRequest(key=key, version=version, put={"state": b'{"format": 2}'}))
    status, body = await get(pair[0], made)
    assert status == 409 and "format 2" in body["error"]["message"]


async def test_a_background_response_is_not_evicted_while_it_runs(records):
    async with replica(records, response_store_mib=1) as server:
        script, server.engine.script = server.engine.script, []
        running = await create(server, input="Hi", background=True)
        server.engine.script = script
        for _ in range(7):
            await create(server, input="Hi", user="x" * 200_000)
        assert (await get(server, running["id"]))[1]["status"] == "in_progress"
        await server.openai.responses.cancel(running["id"])
