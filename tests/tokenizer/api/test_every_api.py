"""What holds alike in chat completions, Responses and Messages."""

import asyncio

import pytest

from tests.tokenizer.grammar_kit import HERMES, encode, hermes, model_with, tool
from tests.tokenizer.scripted import CHAT, END, serving

CALL = hermes("f", {})
BODIES = {
    "/v1/responses": {"input": CHAT, "tools": [{"type": "function", "name": "f"}]},
    "/v1/messages": {"messages": CHAT, "max_tokens": 99, "tools": [{"name": "f", "input_schema": {}}]},
}


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("at_once", [False, True])
async def test_text_and_calls_keep_their_order_however_the_tokens_arrive(path, at_once):
    tokens = [*encode(f"Ä{CALL}B{CALL}{CALL}C"), END]
    async with serving(model_with(HERMES)) as api_server:
        api_server.engine.script = [] if at_once else tokens
        posting = asyncio.create_task(api_server.post(path, BODIES[path]))
        if at_once:
            (await api_server.engine.stream()).feed(tokens)
        _, body = await posting
    parts = [each.get("content", [each])[0] for each in body.get("output") or body["content"]]
    assert [each.get("text") or each["name"] for each in parts] == list("ÄfBffC")


async def test_unknown_fields_of_a_tool_are_named_and_stay_out_of_the_prompt():
    async with serving(model_with(HERMES)) as api_server:
        body = {
            "messages": CHAT,
            "tools": [tool("f", stirct=True) | {"cache_control": {"type": "ephemeral"}}],
        }
        async with api_server.http.post("/v1/chat/completions", json=body) as response:
            assert response.headers["X-Ignored-Fields"] == "tools[].cache_control, tools[].function.stirct"
        assert api_server.engine.request.options.tools == [tool("f")]


async def test_strict_schema_covers_a_format_and_tools():
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    form = {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}
    tools = {"tools": [{"type": "function", "name": "f", "parameters": schema}], "tool_choice": "required"}
    async with serving(model_with(HERMES)) as api_server:
        for fields in (form, tools):
            status, body = await api_server.post(
                "/v1/responses", {"input": "Hi", "strict_schema": True} | fields
            )
            assert status == 400 and "uniqueItems" in body["error"]["message"]
