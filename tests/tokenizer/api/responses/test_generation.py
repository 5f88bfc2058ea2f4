"""POST /v1/responses: what reaches the model, and what comes back."""

import json

import grpc
import openai
import pydantic
import pytest

from kvbaton.errors import RequestError
from kvbaton.tokenizer.api.http import keep_alive
from tests.tokenizer.api.responses.kit import (
    CITY,
    PATH,
    WEATHER,
    agent_model,
    call,
    create,
    get,
    kinds,
    next_event,
    prompt,
    read_events,
    say,
    stream,
    texts,
    thought,
    turns,
)
from tests.tokenizer.scripted import ANSWER, END, MODEL, ids, serving

PATCH = {"type": "custom", "name": "patch"}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [WEATHER, PATCH]}
TURN = (
    thought("Où?") + "Let me look.\n" + call("weather", city="Köln") + "\n" + call("patch", input='a\n "b"')
)
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}


@pytest.fixture
async def server():
    async with serving(agent_model()) as server:
        yield server


def without_ids(items):
    return [{name: value for name, value in item.items() if name not in ("id", "call_id")} for item in items]


async def test_the_sdk_gets_text_and_usage(server):
    response = await server.openai.responses.create(
        model=MODEL, input="Hello", instructions="Be brief.", metadata={"a": "b"}, temperature=0.5
    )
    assert (response.output_text, response.status, response.metadata) == (ANSWER, "completed", {"a": "b"})
    assert turns(server) == ["system\nBe brief.", "user\nHello"]
    assert server.engine.request.sampling.temperature == response.temperature == 0.5
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens) == (len(ids(prompt(server))), len(ids(ANSWER)) + 1)
    counted = await server.openai.responses.input_tokens.count(input="Hello", instructions="Be brief.")
    assert counted.input_tokens == usage.input_tokens


async def test_a_stream_builds_the_same_output_as_a_plain_response(server):
    say(server, TURN)
    body = {"input": "Hi", "tools": [WEATHER, PATCH], "reasoning": {"summary": "auto"}}
    plain, events = await create(server, **body), await stream(server, **body)
    final = events[-1]["response"]
    assert without_ids(final["output"]) == without_ids(plain["output"])
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == final["output"]
    reasoning, message, function, custom = final["output"]
    assert reasoning["content"][0]["text"] == reasoning["summary"][0]["text"] == "Où?"
    assert (json.loads(function["arguments"]), custom["input"]) == ({"city": "Köln"}, 'a\n "b"')
    for kind, item, whole in [
        ("reasoning_text", reasoning, "Où?"),
        ("reasoning_summary_text", reasoning, "Où?"),
        ("output_text", message, "Let me look."),
        ("function_call_arguments", function, function["arguments"]),
        ("custom_tool_call_input", custom, custom["input"]),
    ]:
        deltas = [event for event in events if event["type"] == f"response.{kind}.delta"]
        assert "".join(event["delta"] for event in deltas) == whole
        assert {event["item_id"] for event in deltas} == {item["id"]}
        assert f"{kind}.done" in kinds(events)
    assert 0 < final["usage"]["output_tokens_details"]["reasoning_tokens"] <= len(ids(thought("Où?")))


async def test_the_events_of_a_text_are_in_order(server):
    assert kinds(await stream(server, input="Hi")) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]


@pytest.mark.parametrize("kept", ["everything", "encrypted_content", "summary", "reference", "previous"])
async def test_the_next_prompt_starts_with_the_last_one_and_its_output(server, kept):
    say(server, TURN)
    question, tools = [{"role": "user", "content": "Hi"}], [WEATHER, PATCH]
    async with server.openai.responses.stream(
        model=MODEL,
        input=question,
        tools=tools,
        reasoning={"summary": "auto"},
        include=["reasoning.encrypted_content"],
        store=kept in ("reference", "previous"),
    ) as events:
        first = await events.get_final_response()
    generated, items = prompt(server) + TURN, [item.model_dump() for item in first.output]
    results = [
        {"type": f"{item.type}_output", "call_id": item.call_id, "output": output}
        for item, output in zip(
            first.output[2:], ["rain", [{"type": "input_text", "text": "ok"}]], strict=True
        )
    ]
    if kept in ("encrypted_content", "summary"):
        items[0] = {"type": "reasoning", kept: items[0][kept]}
    elif kept == "reference":
        items = [
            {"type": "item_reference", "id": items[0]["id"]},
            *({"id": item["id"]} for item in items[1:]),
        ]
    history = {"previous_response_id": first.id, "input": results}
    await create(
        server, tools=tools, **history if kept == "previous" else {"input": question + items + results}
    )
    assert prompt(server).startswith(generated + "<|im_end|>")
    assert turns(server)[-2:] == [
        f"tool\n[{results[0]['call_id']}] rain",
        f"tool\n[{results[1]['call_id']}] ok",
    ]


async def test_items_become_messages(server):
    await create(
        server,
        input=[
            {"role": "user", "content": [{"type": "input_text", "text": text} for text in "ab"]},
            {"type": "web_search_call", "id": "ws_1", "status": "completed"},
            {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "of another provider"},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
            {"role": "assistant", "content": "Well."},
            {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
            {"role": "assistant", "content": [{"type": "output_text", "text": " So."}]},
            {"type": "function_call_output", "call_id": "c", "output": ""},
        ],
    )
    assert turns(server) == [
        "user\na\nb",
        "assistant\nNo.",
        "assistant\nWell. So.\n" + call("n__f"),
        "tool\n[c] ",
    ]


async def test_a_namespace_is_flattened_for_the_model_only(server):
    say(
        server, call("files__weather", city="a") + call("files__patch", input="b") + call("weather", city="c")
    )
    added = {"type": "additional_tools", "role": "developer", "tools": [FILES | {"name": "functions"}]}
    response = await create(server, input=[added, {"role": "user", "content": "Hi"}], tools=[FILES])
    assert [(item["type"], item.get("namespace"), item["name"]) for item in response["output"]] == [
        ("function_call", "files", "weather"),
        ("custom_tool_call", "files", "patch"),
        ("function_call", "functions", "weather"),
    ]
    shown = [json.loads(line)["function"] for line in turns(server)[0].splitlines()[1:]]
    assert [tool["name"] for tool in shown] == ["files__weather", "files__patch", "weather", "patch"]
    assert shown[0]["description"] == "On disk."


async def test_what_has_no_effect_is_named(server):
    body = {
        "input": "x" * 70_000,
        "truncation": "disabled",
        "client_metadata": {},
        "text": {"verbosity": "low"},
    }
    async with server.http.post(
        f"{PATH}/input_tokens", json=body | {"tools": [{"type": "web_search"}]}
    ) as reply:
        assert reply.headers["X-Ignored-Fields"] == "client_metadata, text.verbosity, tools[type=web_search]"
    response = await create(server, input="Hi", tools=[{"type": "web_search"}], tool_choice="auto")
    assert response["tools"] == [] and turns(server) == ["user\nHi"]


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        ("required", "required"),
        (
            {"type": "function", "name": "weather"},
            {"type": "function", "function": {"name": "weather"}},
        ),
        (
            {"type": "allowed_tools", "mode": "auto", "tools": [PATCH, {"type": "web_search"}]},
            {
                "type": "allowed_tools",
                "allowed_tools": {"mode": "auto", "tools": [{"type": "custom", "custom": {"name": "patch"}}]},
            },
        ),
    ],
)
async def test_tool_choice_reaches_the_engine(server, choice, expected):
    say(server, call("weather", city="a"))
    grammar = {"syntax": "regex", "definition": "[a-z]+"}
    tools = [WEATHER, PATCH | {"format": {"type": "grammar"} | grammar}]
    response = await create(server, input="Hi", tools=tools, tool_choice=choice, parallel_tool_calls=False)
    options = server.engine.request.options
    assert (options.tool_choice, options.parallel_tool_calls, response["tool_choice"]) == (
        expected,
        False,
        choice,
    )
    assert server.engine.request.sampling.grammar_source


async def test_the_sdk_parses_a_format(server):
    class Place(pydantic.BaseModel):
        city: str

    say(server, '{"city": "Oslo"}')
    response = await server.openai.responses.parse(
        model=MODEL, input="Hi", text_format=Place, reasoning={"effort": "none"}
    )
    request = server.engine.request
    assert response.output_parsed == Place(city="Oslo") and request.sampling.grammar_source
    assert request.options.strict_schema and request.options.json_schema["required"] == ["city"]
    assert prompt(server).endswith("</think>\n\n")


async def test_logprobs_are_those_of_the_text(server):
    say(server, thought("Hm") + "Yes, sir")
    events = await stream(server, input="Hi", top_logprobs=2, include=["message.output_text.logprobs"])
    logprobs = events[-1]["response"]["output"][1]["content"][0]["logprobs"]
    covered = "".join(each["token"] for each in logprobs)
    assert covered.endswith("Yes, sir<|im_end|>") and "Hm" not in covered
    assert {len(each["top_logprobs"]) for each in logprobs} == {2}
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [each for event in deltas for each in event["logprobs"]] == logprobs


async def test_an_output_that_is_cut_off_is_incomplete_and_an_empty_one_has_a_message(server):
    events = await stream(server, input="Hi", max_output_tokens=2)
    response = events[-1]["response"]
    assert (events[-1]["type"], response["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    say(server, "")
    assert texts(await create(server, input="Hi")) == [""]


async def test_a_stream_that_fails_says_so_in_both_ways(server):
    failure = RequestError(grpc.StatusCode.UNAVAILABLE, "no worker is left")
    server.engine.script = [*ids("Hello"), failure]
    *earlier, error, failed = await stream(server, input="Hi")
    assert earlier[-1]["type"] == "response.output_text.delta"
    assert (error["type"], error["message"], failed["type"]) == ("error", failure.message, "response.failed")
    assert failed["response"]["error"] == {"code": "server_error", "message": failure.message}
    assert texts(failed["response"]) == ["Hello"]
    with pytest.raises(openai.APIError, match=failure.message):
        async for _ in await server.openai.responses.create(model=MODEL, input="Hi", stream=True):
            pass
    server.engine.script = [failure]
    assert (await server.post(PATH, {"input": "Hi", "stream": True}))[0] == 503


async def test_a_long_call_keeps_the_stream_alive(server, monkeypatch):
    monkeypatch.setattr(keep_alive, "QUIET_SECONDS", 0)
    tokens = ids(call("weather", city="Oslo"))
    server.engine.script = tokens[:1]
    async with server.http.post(PATH, json={"input": "Hi", "tools": [WEATHER], "stream": True}) as reply:
        assert [(await next_event(reply))["type"] for _ in range(2)][1] == "response.in_progress"
        server.engine.streams[0].feed(tokens[1:12])
        assert (await next_event(reply))["type"] == "response.in_progress"
        server.engine.streams[0].feed([*tokens[12:], END])
        assert (await read_events(reply, first=3))[-1]["response"]["output"][0]["name"] == "weather"


async def test_truncation_drops_the_oldest_turns_whole(server):
    server.engine.fleet.max_length, filler = 400, " word" * 60
    items = [{"role": "developer", "content": "Rules"}, {"role": "user", "content": "Old" + filler}]
    items += [{"role": "assistant", "content": "Done"}, {"role": "user", "content": "Task"}]
    for step in "12345":
        items.append({"type": "function_call", "call_id": step, "name": "f", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": step, "output": filler})
    status, body = await server.post(PATH, {"input": items})
    assert (status, body["error"]["code"], body["error"]["param"]) == (
        400,
        "context_length_exceeded",
        "input",
    )
    await create(server, input=items, truncation="auto", max_output_tokens=100)
    kept = [turn[:10] for turn in turns(server)]
    assert kept == ["system\nRul", "user\nTask", "assistant\n", "tool\n[4]  ", "assistant\n", "tool\n[5]  "]
    status, body = await server.post(PATH, {"input": filler * 10, "truncation": "auto"})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")


REFUSED = [
    ({"input": None}, "input"),
    ({"input": 3}, "input"),
    ({"input": [3]}, "input[0]"),
    ({"input": [3] * 16385}, "input"),
    ({"input": [{"role": "robot", "content": "x"}]}, "input[0].role"),
    ({"input": [{"role": "user"}]}, "input[0].content"),
    ({"input": [{"type": "compaction"}]}, "input[0].type"),
    ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type"),
    ({"input": [{"role": "user", "content": [IMAGE | {"file_id": "f"}]}]}, "input[0].content[0].file_id"),
    ({"input": [{"role": "user", "content": [IMAGE]}], "instructions": "x"}, "input[0].content[0]"),
    ({"input": [{"type": "function_call_output", "call_id": "c", "output": [IMAGE]}]}, "input[0].output[0]"),
    ({"input": [{"id": "a"}, {"id": "a"}]}, "input[1].id"),
    ({"tools": [{"type": "file_search"}]}, "tools[0].type"),
    ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name"),
    ({"tools": [WEATHER, WEATHER]}, "tools[1]"),
    (
        {"tools": [{"type": "web_search"}, FILES | {"tools": [WEATHER | {"name": "a b"}]}]},
        "tools[1].tools[0]",
    ),
    ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice"),
    ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
    ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema"),
    ({"text": {"format": {"type": "json_schema", "schema": CITY}}, "regex": "a"}, "text.format"),
    ({"max_output_tokens": -1}, "max_output_tokens"),
    ({"max_output_tokens": 5, "max_tokens": 6}, "max_output_tokens"),
    ({"reasoning": {"effort": "huge"}}, "reasoning.effort"),
    ({"top_logprobs": 1000}, "top_logprobs"),
    ({"n": 2}, "n"),
    ({"conversation": "conv_1"}, "conversation"),
    ({"metadata": {"a": "b" * 513}}, "metadata"),
    ({"background": True, "store": False}, "background"),
    ({"background": True, "temperature": -1}, "temperature"),
]


async def test_a_refusal_names_the_field_as_it_was_written(server):
    for change, name in REFUSED:
        status, body = await server.post(PATH, {"input": "Hi"} | change)
        assert (status, body["error"]["param"]) == (400, name), body
    assert not server.engine.streams


async def test_ids_do_not_come_from_the_request_id(server):
    bodies = [await server.post(PATH, {"input": "Hi"}, headers={"X-Request-Id": "mine"}) for _ in range(2)]
    assert len({body["id"] for _, body in bodies}) == 2
    assert (await get(server, "mine"))[0] == 404
