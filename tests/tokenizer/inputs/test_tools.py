import json

import jsonschema
import pytest

from kvbaton.errors import RequestError
from kvbaton.tokenizer.inputs.tools import ToolPlan, plan_tools
from kvbaton.tokenizer.outputs.chat_parser import chat_parser
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from tests.tokenizer.grammar_kit import (
    HERMES,
    LLAMA,
    WEATHER,
    allows,
    babble,
    compile_request,
    encode,
    grammars,
    hermes,
    llama,
    model_with,
    tool,
)
from tests.tokenizer.scripted import CHAT, oracle

TOOLS = [tool("weather", WEATHER), tool("weather_now")]
STRICT = [tool("weather", WEATHER, strict=True), tool("loose", WEATHER)]
ROME = {"city": "Rome", "days": 2}
TEMPLATES = {
    HERMES: "{% for c in messages[0].tool_calls %}{{ '' if loop.first else '\n' }}<tool_call>\n"
    '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}\n</tool_call>{% endfor %}{# <think> #}',
    LLAMA: "{% for c in messages[0].tool_calls %}<|python_tag|>"
    '{"name": "{{ c.name }}", "parameters": {{ c.arguments | tojson }}}{% endfor %}',
}


def chat(**options):
    return Request(Chat(CHAT), Options(**options))


def named(name):
    return {"type": "function", "function": {"name": name}}


async def grammar_for(tool_format, tags=True, **options):
    request = chat(**options)
    return await compile_request(
        request, plan_tools(request, model_with(tool_format, tags)).grammar, grammars(tags=tags)
    )


def test_only_a_call_that_is_forced_or_strict_has_a_grammar():
    assert plan_tools(chat(tool_choice="auto"), model_with(None)) == ToolPlan()
    assert plan_tools(chat(tools=STRICT, tool_choice="none", regex="a"), model_with(HERMES)) == ToolPlan()
    plan = plan_tools(chat(tools=TOOLS), model_with(HERMES))
    assert (plan.grammar, list(plan.choice.tools), plan.kept_tokens) == (
        "",
        ["weather", "weather_now"],
        frozenset(),
    )
    plan = plan_tools(chat(tools=TOOLS), model_with(HERMES, special=True))
    assert plan.kept_tokens == set(encode("<tool_call></tool_call>"))


@pytest.mark.parametrize("tool_format", TEMPLATES)
async def test_a_forced_call_is_what_the_template_writes_and_the_parser_reads(tool_format):
    request = chat(tools=TOOLS, tool_choice="required")
    plan = plan_tools(request, model_with(tool_format))
    grammar = await compile_request(request, plan.grammar)
    turn = {"role": "assistant", "content": "", "tool_calls": [{"name": "weather", "arguments": ROME}]}
    assert allows(
        grammar, oracle().apply_chat_template([turn], chat_template=TEMPLATES[tool_format], tokenize=False)
    )
    called = set()
    for seed in range(20):
        parser = chat_parser(model_with(tool_format), request, plan, [], constrained=True)
        parsed = parser.feed(babble(grammar, seed), last=True)
        (call,) = parsed.tool_calls
        assert not parsed.content
        jsonschema.validate(json.loads(call.arguments), WEATHER if call.name == "weather" else {"const": {}})
        called.add(call.name)
    assert called == {"weather", "weather_now"}


@pytest.mark.parametrize("tags", [True, False])
async def test_forcing_in_the_hermes_format(tags):
    one, other = hermes("weather", ROME), hermes("weather_now", {})
    for options, right, wrong in (
        (
            {"tool_choice": "required"},
            [one, f"{other}\n{one}"],
            ["", "Hi", hermes("weather", {}), hermes("x", {})],
        ),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [one, other], [f"{other}\n{one}"]),
        ({"tool_choice": named("weather")}, [one], [other, f"{one}\n{one}"]),
    ):
        grammar = await grammar_for(HERMES, tags, tools=TOOLS, **options)
        assert [text for text in right + wrong if allows(grammar, text, tags=tags)] == right


@pytest.mark.parametrize("tags", [True, False])
async def test_strict_tools_bind_once_a_hermes_call_begins(tags):
    good, bad = hermes("weather", ROME), hermes("weather", {"town": 1})
    right = ["No call.", f"<think>\nHm.\n</think>\n\nWell:\n{good}", hermes("loose", {"town": 1})]
    for parallel in (True, False):
        grammar = await grammar_for(HERMES, tags, tools=STRICT, parallel_tool_calls=parallel)
        assert all(allows(grammar, text, tags=tags) for text in right)
        assert allows(grammar, f"{good}\n{good}", tags=tags) == parallel
        assert not allows(grammar, f"Well: {bad}", tags=tags)
        assert not allows(grammar, bad[:5], bad[5:], tags=tags)


async def test_the_llama_format():
    good, bad = llama("weather", ROME), llama("weather", {"town": 1})
    texts = ["Use {x}.", good, "<|python_tag|>" + good, bad, " " + bad, "<|python_tag|>" + bad, good + good]
    forced = await grammar_for(LLAMA, tools=STRICT, tool_choice="required")
    assert [text for text in texts if allows(forced, text)] == texts[1:3]
    free = await grammar_for(LLAMA, tools=STRICT)
    assert [text for text in texts if allows(free, text)] == texts[:3]


async def test_each_tool_keeps_its_own_definitions():
    def schema(kind):
        return {"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": kind}}}

    tools = [tool("text", schema("string")), tool("count", schema("integer"))]
    grammar = await grammar_for(HERMES, tools=tools, tool_choice="required")
    assert allows(grammar, hermes("text", {"a": "1"}) + "\n" + hermes("count", {"a": 1}))
    assert not allows(grammar, hermes("count", {"a": "1"}))


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "'any'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice", "must be"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice", "'other'"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "function"),
        ({"tools": [tool("a"), tool('b"')]}, "tools[1]", "letters"),
        ({"tools": [tool("a"), tool("a")]}, "tools[1]", "repeats"),
        ({"tools": [tool("a", {"type": "array"})]}, "tools[0]", "object"),
        ({"tools": [tool("a", "{}")]}, "tools[0]", "parameters"),
        ({"tools": [tool(f"t{number}") for number in range(129)]}, "tools", "128"),
        ({"tools": [tool("a", {"x-guidance": {}}, strict=True)]}, "tools", "x-guidance"),
        ({"tools": [tool("a", {"propertyNames": {}}, strict=True)]}, "tools", "propertyNames"),
        ({"tools": TOOLS, "json_schema": {}}, "json_schema", "tool_choice"),
    ],
)
async def test_refusals(options, field, words):
    with pytest.raises(RequestError) as caught:
        await grammar_for(HERMES, **options)
    assert caught.value.field == field and words in caught.value.message


def test_tools_need_a_chat_and_a_tool_format():
    with pytest.raises(RequestError, match="tools apply only to chat"):
        plan_tools(Request("Hi", Options(tools=TOOLS)), model_with(HERMES))
    with pytest.raises(RequestError, match="tools need a chat template"):
        plan_tools(chat(tools=TOOLS), model_with(None))
