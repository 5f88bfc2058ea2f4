"""Chat completions with histories and fields as SDKs and other servers' users send them."""

import json

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from kvbaton.tokenizer.api.openai import chat
from kvbaton.tokenizer.protocol.resume import CallIdentity
from tests.tokenizer.api.responses.kit import CITY, agent_model, call, thought
from tests.tokenizer.grammar_kit import allows, compile_request
from tests.tokenizer.scripted import CHAT, END, MODEL, ids, oracle, serving

PATH = "/v1/chat/completions"


@pytest.fixture
async def server():
    async with serving(agent_model()) as server:
        yield server


def request_of(**fields):
    return chat.ChatCompletion(
        agent_model(), json.dumps({"messages": CHAT} | fields).encode(), "", CallIdentity()
    ).requests[0]


async def chunks_of(server, **fields):
    async with server.http.post(PATH, json={"messages": CHAT, "stream": True} | fields) as response:
        return [json.loads(line[6:]) async for line in response.content if line.startswith(b"data: {")]


class Weather(pydantic.BaseModel):
    city: str


async def test_what_the_sdk_returns_continues_the_prompt_that_made_it(server):
    written = thought("Hm") + call("weather", city="Oslo") + "\n" + call("shell", input='ls "ü"\n')
    server.engine.script = [*ids(written), END]
    tools = [
        openai.pydantic_function_tool(Weather, name="weather"),
        {"type": "custom", "custom": {"name": "shell"}},
    ]
    ask, completions = {"model": MODEL, "messages": CHAT, "tools": tools}, server.openai.chat.completions
    plain = await completions.create(**ask)
    first = oracle().decode(server.engine.request.prompt)
    ChatCompletion.model_validate(plain.to_dict(), strict=True)
    assert 0 < plain.usage.completion_tokens_details.reasoning_tokens <= len(ids(thought("Hm")))
    function, custom = plain.choices[0].message.tool_calls
    assert (function.function.name, custom.type, custom.custom.input) == ("weather", "custom", 'ls "ü"\n')
    *_, streamed = [
        each
        for chunk in await chunks_of(server, tools=tools)
        for each in chunk["choices"][0]["delta"].get("tool_calls", ())
    ]
    assert (streamed["index"], streamed["custom"]) == (1, custom.custom.to_dict())

    async def continued(message, **fields):
        results = [{"role": "tool", "tool_call_id": each.id, "content": None} for each in message.tool_calls]
        for sent in (message, message.model_dump()):
            await completions.create(**ask | fields | {"messages": [*CHAT, sent, *results]})
            yield oracle().decode(server.engine.request.prompt)

    assert [each.startswith(first + written) async for each in continued(plain.choices[0].message)] == [
        True
    ] * 2
    ask["tools"], written = tools[:1], thought("Hm") + call("weather", city="Oslo")
    server.engine.script = [*ids(written), END]
    async with completions.stream(**ask) as stream:
        replies = [await stream.get_final_completion(), await completions.parse(**ask)]
    first = oracle().decode(server.engine.request.prompt)
    for message in (reply.choices[0].message for reply in replies):
        assert message.tool_calls[0].function.parsed_arguments == Weather(city="Oslo")
        assert [each.startswith(first + written) async for each in continued(message)] == [True] * 2


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ({}, {"content": ""}),
        ({"content": None, "tool_calls": None, "function_call": None, "audio": None}, {"content": ""}),
        (
            {"content": "Yes", "provider_specific_fields": {"refusal": None}, "annotations": []},
            {"content": "Yes"},
        ),
        ({"content": None, "refusal": "No"}, {"content": "No"}),
        ({"content": ["Well", {"type": "refusal", "refusal": "No"}]}, {"content": "Well\nNo"}),
        ({"content": [{"type": "thinking", "thinking": "Hm"}]}, {"content": "", "reasoning_content": "Hm"}),
        (
            {
                "tool_calls": [
                    {"index": 0, "id": "a", "type": None, "function": {"name": "f", "arguments": None}}
                ]
            },
            {
                "content": "",
                "tool_calls": [{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
            },
        ),
    ],
)
def test_an_assistants_message_in_each_clients_form(sent, expected):
    role = {"role": "assistant"}
    assert request_of(messages=[role | sent]).prompt.messages == [role | expected]


def test_only_low_detail_changes_an_image():
    parts = [
        {"type": "image_url", "image_url": {"url": "u", "detail": each}} for each in ("low", "original", None)
    ]
    content = request_of(messages=[{"role": "user", "content": parts}]).prompt.messages[0]["content"]
    assert [part.get("detail") for part in content] == ["low", None, None]


def named(**fields):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", **fields}}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (named(schema=CITY), {"json_schema": CITY, "strict_schema": False}),
        (named(schema=CITY, strict=True), {"json_schema": CITY, "strict_schema": True}),
        (named(strict=None), {"json_schema": {"type": "object"}}),
        ({"guided_json": CITY}, {"json_schema": CITY}),
        ({"guided_grammar": 'root ::= "a"'}, {"ebnf": 'root ::= "a"'}),
        ({"structured_outputs": {"regex": "a+", "json": None}}, {"regex": "a+", "json_schema": None}),
        ({"structured_outputs": {"json_object": True}}, {"json_schema": {"type": "object"}}),
        ({"reasoning_effort": "low", "store": True, "verbosity": "low"}, {"reasoning_effort": "low"}),
    ],
)
def test_fields_become_options(fields, expected):
    options = request_of(**fields).options
    assert {name: getattr(options, name) for name in expected} == expected


async def test_a_choice_is_taken_literally():
    choices = ["a.b", "C++ (17)", "x|y", "[$^]{2}\\d?*", "#ü/ &-~\n"]
    grammar = await compile_request(request_of(guided_choice=choices))
    assert [allows(grammar, each) for each in choices] == [True] * len(choices)
    assert not any(allows(grammar, each) for each in ("axb", "x", "CC 17"))


async def test_a_stream_starts_with_the_role_alone(server):
    server.engine.script = [*ids("one two"), END]
    chunks = await chunks_of(server, return_token_ids=True, logprobs=True)
    first, *others = [ChatCompletionChunk.model_validate(chunk, strict=True).choices[0] for chunk in chunks]
    assert (first.delta.to_dict(), first.token_ids) == ({"role": "assistant", "content": ""}, [])
    assert first.prompt_token_ids == server.engine.request.prompt
    assert "".join(each.delta.content for each in others) == "one two"
    assert not any(each.delta.role or "prompt_token_ids" in each.model_extra for each in others)


async def test_stop_reason_and_include_reasoning_are_as_in_vllm(server):
    server.engine.script, (two,) = [*ids(thought("Hm") + "one two three"), END], ids(" two")
    for fields, expected in (({}, None), ({"stop": "thr"}, "thr"), ({"stop_token_ids": [two]}, two)):
        _, answer = await server.post(PATH, {"messages": CHAT} | fields)
        assert answer["choices"][0]["message"]["reasoning_content"] == "Hm"
        assert answer["choices"][0]["stop_reason"] == expected
        assert (await chunks_of(server, **fields))[-1]["choices"][0]["stop_reason"] == expected
    _, answer = await server.post(PATH, {"messages": CHAT, "include_reasoning": False})
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": "one two three"}
