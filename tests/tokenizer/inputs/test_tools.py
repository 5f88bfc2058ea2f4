import pytest

from kvbaton.errors import RequestError
from kvbaton.tokenizer.inputs.tools import tool_choice_of
from kvbaton.tokenizer.protocol.request import Options, Request
from tests.tokenizer.formats_kit import Output
from tests.tokenizer.grammar_kit import HERMES, WEATHER, model_with, tool

TOOLS = [tool("weather", WEATHER), tool("now"), {"type": "custom", "custom": {"name": "patch"}}]


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {
        "type": "allowed_tools",
        "allowed_tools": {"mode": mode, "tools": [named(name) for name in names]},
    }


@pytest.mark.parametrize(
    ("tool_choice", "names", "required", "parallel"),
    [
        (None, "weather now patch", False, True),
        ("required", "weather now patch", True, True),
        (named("now"), "now", True, False),
        ({"type": "custom", "custom": {"name": "patch"}}, "patch", True, False),
        (allowed("auto", "now"), "now", False, True),
        (allowed("required", "now", "weather"), "now weather", True, True),
    ],
)
def test_what_a_choice_allows(tool_choice, names, required, parallel):
    plan = Output(HERMES, tools=TOOLS, tool_choice=tool_choice).plan
    assert (list(plan.choice.tools), plan.choice.required, plan.choice.parallel) == (
        names.split(),
        required,
        parallel,
    )
    assert plan.constrained == required


@pytest.mark.parametrize(
    ("options", "field", "words"),
    [
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice", "'any'"),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice", "must be"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice", "'other'"),
        ({"tools": TOOLS, "tool_choice": allowed("auto", "other")}, "tool_choice", "'other'"),
        ({"tools": TOOLS, "tool_choice": allowed("required")}, "tool_choice", "no tool"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]", "function"),
        (
            {"tools": [{"type": "custom", "custom": {"name": "a", "format": {"type": "grammar"}}}]},
            "tools[0]",
            "grammar",
        ),
        ({"tools": [tool("a"), tool('b"')]}, "tools[1]", "letters"),
        ({"tools": [tool("a"), tool("a")]}, "tools[1]", "repeats"),
        ({"tools": [tool("a", {"type": "array"})]}, "tools[0]", "object"),
        ({"tools": [tool("a", "{}")]}, "tools[0]", "parameters"),
        ({"tools": [tool(f"t{number}") for number in range(513)]}, "tools", "512"),
    ],
)
def test_refusals(options, field, words):
    with pytest.raises(RequestError) as caught:
        Output(HERMES, **options)
    assert caught.value.field == field and words in caught.value.message


def test_tools_need_a_chat_and_a_tool_format():
    with pytest.raises(RequestError, match="tools apply only to chat"):
        tool_choice_of(Request("Hi", Options(tools=TOOLS)), model_with(HERMES))
    with pytest.raises(RequestError, match="tools need a chat template"):
        Output(None, tools=TOOLS)
