"""Anthropic's Messages API, read by Anthropic's own client and checked against its types."""

import asyncio
import json
import re

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.tokenizer.api.anthropic.body import UNSUPPORTED, MessagesBody
from kvbaton.tokenizer.api.anthropic.request import request_of
from kvbaton.tokenizer.api.http import json_body, keep_alive
from tests.tokenizer.api.responses.kit import CITY, agent_model, call, prompt, say, thought
from tests.tokenizer.scripted import ANSWER, CHAT, END, MODEL, ids, oracle, serving, without_ids

PATH = "/v1/messages"
ASK = {"model": MODEL, "max_tokens": 500, "messages": CHAT}
WEATHER = {"name": "weather", "description": "Looks out", "input_schema": CITY}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
PICTURE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


@pytest.fixture
async def server():
    async with (
        serving(agent_model()) as server,
        anthropic.AsyncAnthropic(base_url=server.url, api_key="unused", max_retries=0, timeout=60) as client,
    ):
        server.messages, server.beta = client.messages, client.beta
        yield server


def text(words, **more):
    return {"type": "text", "text": words, **more}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "a", "content": content, **more}


def converted(**fields):
    return request_of(json_body.convert(ASK | fields, MessagesBody, UNSUPPORTED))


def events_in(stream):
    stream = without_ids(stream)
    pairs = re.findall(r"event: (.*)\ndata: (.*)\n\n", stream)
    assert "".join(f"event: {name}\ndata: {data}\n\n" for name, data in pairs) == stream
    events = [json.loads(data) for _, data in pairs]
    assert [event["type"] for event in events] == [name for name, _ in pairs]
    for event in events:
        if event["type"] not in ("ping", "error"):
            EVENT.validate_python(event, strict=True)
    return events


async def answer(server, streamed, **fields):
    if not streamed:
        status, body = await server.post(PATH, ASK | fields)
        assert status == 200, body
        return Message.model_validate(body, strict=True)
    async with server.messages.stream(**ASK | fields) as stream:
        return await stream.get_final_message()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
async def test_a_turn_sent_back_continues_the_prompt_that_made_it(server, streamed, display):
    written = (
        thought("Hm, 世界") + "Looking.\n" + call("weather", city="Oslo") + "\n" + call("weather", city="Rom")
    )
    say(server, written)
    fields = {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}
    message = await answer(server, streamed, **fields)
    thinking, said, *calls = message.content
    assert (thinking.thinking, said.text) == ("Hm, 世界" * (display != "omitted"), "Looking.")
    assert [(each.name, each.input) for each in calls] == [
        ("weather", {"city": city}) for city in ("Oslo", "Rom")
    ]
    assert (message.stop_reason, message.usage.output_tokens) == ("tool_use", len(ids(written)) + 1)
    assert 0 < message.usage.output_tokens_details.thinking_tokens <= len(ids(thought("Hm, 世界")))

    first, (good, bad) = prompt(server), (each.id for each in calls)
    results = user(result("Sun", tool_use_id=good), result([text("Where?")], tool_use_id=bad, is_error=True))
    for content in (message.content, message.model_dump()["content"]):
        history = [*CHAT, {"role": "assistant", "content": content}, results]
        await server.messages.create(**ASK | fields | {"messages": history})
        assert prompt(server) == (
            f"{first}{written}<|im_end|>\n<|im_start|>tool\n[{good}] Sun<|im_end|>\n"
            f"<|im_start|>tool\n[{bad}] Error:\nWhere?<|im_end|>\n<|im_start|>assistant\n"
        )


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_tool_runner_goes_on_without_the_thread_that_it_asks_for(server, streamed):
    @anthropic.beta_async_tool
    async def weather(city: str) -> str:
        say(server, "Take a hat.")
        return f"Sun in {city}"

    say(server, call("weather", city="Oslo"))
    message = await server.beta.messages.tool_runner(**ASK, tools=[weather], stream=streamed).until_done()
    assert message.content[0].text == "Take a hat."
    assert "Hello" in prompt(server) and "Sun in Oslo" in prompt(server)


async def test_the_events_of_a_stream_are_in_order_and_pings_fill_a_long_call(server, monkeypatch):
    monkeypatch.setattr(keep_alive, "QUIET_SECONDS", 0)
    server.engine.script = []
    body = ASK | {"stream": True, "tools": [WEATHER], "thinking": {"type": "adaptive"}}
    reply = asyncio.ensure_future(server.http.post(PATH, json=body))
    (stream := await server.engine.stream()).feed(ids(thought("Hm") + "So\n<tool_call>"))
    async with await reply as response:
        assert response.headers["request-id"] == response.headers["X-Request-Id"]
        start = await response.content.readuntil(b"text_delta") + await response.content.readuntil(b"\n\n")
        stream.feed(ids('\n{"name": "weather", '))
        start += await response.content.readuntil(b'{"type":"ping"}\n\n')
        stream.feed([*ids('"arguments": {"city": "Oslo"}}\n</tool_call>'), END])
        events = events_in((start + await response.content.read()).decode())
    steps = [(event.get("index"), event.get("delta", {}).get("type", event["type"])) for event in events]
    assert list(dict.fromkeys(steps)) == [
        *((None, name) for name in ("message_start", "ping")),
        *(
            (0, name)
            for name in ("content_block_start", "thinking_delta", "signature_delta", "content_block_stop")
        ),
        *((1, name) for name in ("content_block_start", "text_delta", "content_block_stop")),
        *((2, name) for name in ("content_block_start", "input_json_delta", "content_block_stop")),
        *((None, name) for name in ("message_delta", "message_stop")),
    ]


@pytest.mark.parametrize("streamed", [False, True])
async def test_stop_reasons(server, streamed):
    for fields, expected in (
        ({}, ("end_turn", None, ANSWER)),
        ({"stop_sequences": ["never", " is"]}, ("stop_sequence", " is", ANSWER.partition(" is")[0])),
        ({"max_tokens": 1}, ("max_tokens", None, oracle().decode(ids(ANSWER)[:1]))),
    ):
        message = await answer(server, streamed, **fields)
        assert (message.stop_reason, message.stop_sequence, message.content[0].text) == expected
    server.engine.fleet.max_length = len(server.engine.request.prompt) + 2
    message = await answer(server, streamed, max_tokens=32000)
    assert (message.stop_reason, message.usage.output_tokens) == ("model_context_window_exceeded", 2)


@pytest.mark.parametrize("streamed", [False, True])
async def test_cached_tokens_are_not_among_the_input_tokens(server, streamed):
    server.engine.script, fields = [], {"system": "Be brief", "tools": [WEATHER]}
    reply = asyncio.create_task(answer(server, streamed, **fields))
    (stream := await server.engine.stream()).cached_tokens = 16
    stream.feed([END])
    message, length = await reply, len(stream.request.prompt)
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (length - 16, 16)
    assert message.content == []
    assert (await server.messages.count_tokens(model=MODEL, messages=CHAT, **fields)).input_tokens == length


async def test_messages_that_share_a_request_id_have_ids_of_their_own(server):
    one, two = [await server.messages.create(**ASK, extra_headers={"X-Request-Id": "a"}) for _ in range(2)]
    assert one.id != two.id and one._request_id == two._request_id == "a"


async def test_a_prefill_is_continued_and_not_repeated(server):
    say(server, " two")
    message = await server.messages.create(
        **ASK | {"messages": [*CHAT, {"role": "assistant", "content": "One,"}]}
    )
    assert prompt(server).endswith("<|im_start|>assistant\nOne,") and message.content[0].text == " two"
    request = converted(messages=[*CHAT, {"role": "assistant", "content": []}])
    assert (request.prompt.messages, request.options.continue_final_message) == (CHAT, False)


def test_what_changes_between_turns_without_being_for_the_model_is_left_out():
    marked = text("Be brief", cache_control={"type": "ephemeral"})
    for system in (
        [text("x-anthropic-billing-header: n=1;"), marked],
        "x-anthropic-billing-header: n=2;\nBe brief",
    ):
        messages = converted(system=system, messages=[user(text("Hello"))]).prompt.messages
        assert messages == [{"role": "system", "content": "Be brief"}, *CHAT]


def test_blocks_become_parts():
    source = {"type": "text", "media_type": "text/plain", "data": "Rain"}
    found = {"type": "search_result", "source": "wiki", "title": "", "content": [text("Snow")]}
    foreign = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "", "signature": "x"},
    ]
    messages = [
        user({"type": "document", "source": source, "title": "Log"}, found),
        {"role": "system", "content": "Only now", "clear_at": "next_user_message"},
        {"role": "assistant", "content": [*foreign, text("A"), text("B")]},
        user(text("And?"), result([text("Shot"), PICTURE])),
        {"role": "system", "content": "Still", "clear_at": "next_user_message"},
    ]
    assert [tuple(each.values()) for each in converted(messages=messages).prompt.messages] == [
        (
            "user",
            "<document>\n<title>Log</title>\nRain\n</document>\n"
            "<search_result>\n<source>wiki</source>\nSnow\n</search_result>",
        ),
        ("assistant", "AB"),
        ("tool", [text("Shot"), {"type": "image", "image": "data:;base64,AAAA"}], "a"),
        ("user", "And?"),
        ("system", "Still"),
    ]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"reasoning_effort": "none", "tool_choice": None, "parallel_tool_calls": True}),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "low"}},
            {"reasoning_effort": "none"},
        ),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, {"reasoning_effort": "max"}),
        ({"output_config": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"reasoning_effort": "high", "thinking_token_budget": 1024},
        ),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": CITY}}},
            {"json_schema": CITY, "strict_schema": True},
        ),
        ({"output_format": {"type": "json_schema", "schema": CITY}}, {"json_schema": CITY}),
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "f"}},
            {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        ),
        ({"top_k": 5, "seed": 7, "cache_salt": "a"}, {"top_k": 5, "seed": 7, "cache_salt": "a"}),
    ],
)
def test_fields_become_options(fields, expected):
    options = converted(**fields).options
    assert {name: getattr(options, name) for name in expected} == expected


def test_a_deferred_tool_is_offered_once_the_conversation_loads_it():
    def offered(*messages, more=()):
        tools = [WEATHER, WEATHER | {"name": "late", "defer_loading": True}, *more]
        options = converted(tools=tools, messages=[*CHAT, *messages]).options
        return [tool["function"]["name"] for tool in options.tools]

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    assert offered() == ["weather"]
    assert offered(user(result([{"type": "tool_reference", "tool_name": "late"}]))) == ["weather", "late"]
    assert offered(more=[{"type": "tool_search_tool_regex_20251119", "name": "find"}]) == ["weather", "late"]
    assert offered(
        change("tool_addition", type="tool_definition", definition=WEATHER | {"name": "new"}),
        change("tool_addition", type="tool_reference", name="late"),
        change("tool_removal", type="tool_reference", name="weather"),
    ) == ["late", "new"]


async def test_a_server_tool_beside_others_is_left_out_and_named(server):
    body = ASK | {
        "tools": [SEARCH, WEATHER],
        "context_management": {},
        "cache_control": {"type": "ephemeral"},
    }
    async with server.http.post(PATH, json=body) as response:
        assert response.headers["X-Ignored-Fields"] == "context_management, tools[].type=web_search_20250305"
    assert "weather" in prompt(server) and "web_search" not in prompt(server)


async def test_a_refusal_names_the_field_as_the_caller_wrote_it(server):
    pdf = {"type": "document", "source": {"type": "base64", "data": ""}}
    damaged = {"role": "assistant", "content": [{"type": "thinking", "signature": "kvbaton.1.!"}]}
    for fields, start in (
        ({"max_tokens": None}, "max_tokens is required"),
        ({"max_tokens": -1}, "max_tokens must"),
        ({"messages": []}, "messages must"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role is 'tool'"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text is required"),
        ({"messages": [user(pdf)]}, "messages[0].content[0].source.type is 'base64'"),
        ({"messages": [*CHAT, damaged]}, "messages[1].content[0].signature is damaged"),
        (
            {"system": "a", "messages": [user(text("a"), result([PICTURE], is_error=True))]},
            "messages[0].content[1].content[0] is an image",
        ),
        ({"stop_sequences": [""]}, "stop_sequences strings"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens"),
        ({"output_config": {"effort": "utmost"}}, "output_config.effort"),
        (
            {"output_config": {"format": {"type": "json_schema", "schema": {"type": 1}}}},
            "output_config.format.schema",
        ),
        ({"tools": [SEARCH]}, "tools[0] is a server tool"),
        (
            {"tools": [WEATHER, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "tools[1] is a server",
        ),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1] repeats"),
        ({"tools": [SEARCH, WEATHER | {"name": "a b"}]}, "tools[1]"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "tool_choice"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"n": 2}, "n is not supported"),
    ):
        status, body = await server.post(PATH, ASK | fields)
        error = ErrorResponse.model_validate(body).error
        assert (status, error.type) == (400, "invalid_request_error") and error.message.startswith(start), (
            error
        )
    assert server.engine.streams == []


async def test_a_long_prompt_gets_the_words_that_make_agents_compact(server):
    async def refusal(words):
        with pytest.raises(anthropic.BadRequestError) as caught:
            await server.messages.create(**ASK | {"messages": [user(text(" a" * words))]})
        return caught.value.body["error"]["message"]

    assert re.fullmatch(r"prompt is too long: 50\d\d tokens > 4096 maximum", await refusal(5000))
    for words in (50_000, 600_000):  # refused before it is tokenized, and before it is rendered
        assert (await refusal(words)).startswith("prompt is too long: messages has")


async def test_failures_have_anthropics_types(server):
    for code, kind in (
        (StatusCode.RESOURCE_EXHAUSTED, "rate_limit_error"),
        (StatusCode.UNAVAILABLE, "overloaded_error"),
        (StatusCode.INTERNAL, "api_error"),
    ):
        server.engine.script = [RequestError(code, "no")]
        assert ErrorResponse.model_validate((await server.post(PATH, ASK))[1]).error.type == kind
    server.engine.script = [*ids("one"), RequestError(StatusCode.UNAVAILABLE, "no worker is left")]
    with pytest.raises(anthropic.APIStatusError, match=r"no worker is left.*overloaded_error"):
        await answer(server, True)
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        await server.messages.create(**ASK | {"model": "other"})


async def test_the_key_is_taken_from_either_header():
    async with serving(api_key="key") as server:
        for headers in ({"x-api-key": "key"}, {"Authorization": "Bearer key"}):
            assert (await server.post(PATH, ASK, headers=headers))[0] == 200
        for headers in ({}, {"x-api-key": "other"}):
            status, body = await server.post(f"{PATH}/count_tokens", ASK, headers=headers)
            assert (status, ErrorResponse.model_validate(body).error.type) == (401, "authentication_error")
