"""Whatever a grammar lets a model write, the parser reads as what was asked for. jsonschema is the judge."""

import random

import jsonschema
import pytest

from kvbaton.errors import RequestError
from kvbaton.tokenizer.parsing.markup import fill
from tests.tokenizer.formats_kit import FAMILIES, Output, Reading
from tests.tokenizer.grammar_kit import HERMES, WEATHER, hermes, tool

TRIP = {
    "type": "object",
    "properties": {
        "from": {"type": "string", "pattern": "^[a-z ]{1,4}$"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
        "seats": {"type": ["integer", "null"], "minimum": 1, "maximum": 9},
        "class": {"enum": ["first", "second", None]},
        "dry-run": {"type": "boolean"},
    },
    "required": ["from", "stops"],
    "additionalProperties": False,
    "$defs": {"Stop": WEATHER},
}
SCHEMAS = {"trip": TRIP, "trip_now": {"const": {}}}
TOOLS = [tool("trip", TRIP), tool("trip_now")]
GOOD = {"from": " a ", "stops": [{"city": "Rome", "days": 2}], "seats": None, "dry-run": True}
ANSWER = {
    "type": "object",
    "properties": {"name": {"enum": ["Ann"]}},
    "required": ["name"],
    "additionalProperties": False,
}
PATCH = 'start: "*** Begin\\n" line+ "*** End"\nline: "+" /[^\\n]*/ "\\n"'
NESTED = 'start: "(" (start | WORD)* ")"\nWORD: /[a-z"]+/'


def laid_out(output, text="", calls=(), thought=None):
    """An output as a model of these formats writes it."""
    form, reasoning = output.plan.calls, output.plan.reasoning
    layouts = reasoning.layouts if reasoning else ("$text", "$text$calls")
    layout = layouts[-1 if text else 1] if calls else layouts[0]
    before = reasoning.open + thought + reasoning.close + reasoning.resume if reasoning and thought else ""
    return before + fill(layout, text=text, calls=form.write(list(calls)) if calls else "")


@pytest.mark.parametrize("formats", FAMILIES, ids=lambda formats: formats[0])
async def test_a_required_call_is_always_read_and_valid(formats):
    output, chance = await Output(*formats, tools=TOOLS, tool_choice="required").compile(), random.Random(1)
    called = set()
    for _ in range(12):
        reading = output.read_tokens([output.babble(chance)])
        assert reading.calls and not reading.content
        for name, arguments in reading.parsed_calls:
            jsonschema.validate(arguments, SCHEMAS[name])
            called.add(name)
    assert called == set(SCHEMAS)
    assert output.allows(laid_out(output, calls=[("trip", GOOD)], thought="Hm."))
    assert not output.allows(laid_out(output, "No.", thought="Hm."))


@pytest.mark.parametrize("tags", [True, False], ids=["tokens", "spelled"])
@pytest.mark.parametrize("formats", FAMILIES, ids=lambda formats: formats[0])
async def test_a_strict_call_binds_once_it_begins(formats, tags):
    tools = [tool("trip", TRIP, strict=True), tool("loose", TRIP)]
    output = await Output(*formats, tools=tools, tags=tags).compile()
    text = "" if output.plan.calls.bare else "Well."
    for calls in ([], [("trip", GOOD)], [("loose", {"town": "a\nb", "n": [1]})]):
        written = laid_out(output, text if calls else '{"a": [b]} < 1', calls, "Hm.")
        assert output.allows(written), written
        assert output.read(written).parsed_calls == calls
    for wrong in (GOOD | {"seats": 10}, GOOD | {"from": "A"}, {"from": "a"}):
        assert not output.allows(laid_out(output, text, [("trip", wrong)], "Hm."))


@pytest.mark.parametrize("formats", FAMILIES, ids=lambda formats: formats[0])
async def test_with_tools_and_a_format_a_model_thinks_and_then_does_either(formats):
    output = await Output(*formats, tools=TOOLS, json_schema=ANSWER).compile()
    thought = "Not { JSON." if formats[1] else ""
    answer, call = (
        laid_out(output, '{"name": "Ann"}', thought=thought),
        laid_out(output, "", [("trip", GOOD)], thought),
    )
    assert output.allows(answer) and output.read(answer) == Reading('{"name": "Ann"}', thought)
    assert output.allows(call) and output.read(call).parsed_calls == [("trip", GOOD)]
    for text in ("Hello.", '{"name": "Bob"}'):
        assert not output.allows(laid_out(output, text, thought=thought))


@pytest.mark.parametrize("formats", FAMILIES, ids=lambda formats: formats[0])
async def test_a_custom_tools_input_follows_its_grammar(formats):
    cases = {
        "patch": ("lark", PATCH, '*** Begin\n+ "a\\b" é\n+\n*** End', "*** Begin\n-a\n*** End"),
        "nested": ("lark", NESTED, '(a(b")())', "(a(b)"),
        "date": ("regex", r"\d{4}-\d\d", "2024-05", "2024-5"),
    }
    tools = [
        {
            "type": "custom",
            "custom": {
                "name": name,
                "format": {"type": "grammar", "grammar": {"syntax": syntax, "definition": text}},
            },
        }
        for name, (syntax, text, _, _) in cases.items()
    ]
    output = await Output(*formats, tools=tools).compile()
    for name, (_, _, right, wrong) in cases.items():
        written = laid_out(output, calls=[(name, {"input": right})])
        assert output.allows(written) and output.read(written).parsed_calls == [(name, {"input": right})]
        assert not output.allows(laid_out(output, calls=[(name, {"input": wrong})]))


@pytest.mark.parametrize("tags", [True, False], ids=["tokens", "spelled"])
@pytest.mark.parametrize(
    ("prompt_end", "options", "right", "wrong"),
    [
        (
            "",
            {"regex": "yes|no"},
            ["yes", "<think>\nno?\n</think>yes"],
            ["<think>a", "<think>a</think>maybe", " no"],
        ),
        ("<think>\n", {"regex": "yes|no"}, ["a</think>no"], ["no", "a</think>b</think>no"]),
        ("<think>\n\n</think>\n\n", {"regex": "yes|no"}, ["no"], ["<think></think>no"]),
        ("", {"json_schema": {"const": 1}}, ["1", "\n<think>2</think>\n\n1"], ["<think>1</think>2"]),
        ("", {"ebnf": 'root ::= "a"+'}, ["<think>b</think>aa"], ["<think>a</think>b"]),
        ("<think>", {"regex": "no", "separate_reasoning": False}, ["no"], ["a</think>no"]),
    ],
)
async def test_a_format_starts_after_the_thought(prompt_end, options, right, wrong, tags):
    output = await Output(None, "qwen3", prompt_end, tags=tags, **options).compile()
    assert [text for text in right + wrong if output.allows(text)] == right


async def test_a_tag_that_is_spelled_out_binds_as_its_token_does():
    output = await Output(HERMES, "qwen3", tools=[tool("trip", TRIP, strict=True)]).compile()
    good, bad = hermes("trip", GOOD), hermes("trip", {})
    assert output.allows(good[:5], good[5:]) and not output.allows(bad[:5], bad[5:])


@pytest.mark.parametrize(
    ("options", "most"),
    [({"tool_choice": "required"}, 2), ({"tool_choice": "required", "parallel_tool_calls": False}, 1)],
)
async def test_how_many_calls_a_grammar_allows(options, most):
    output, call = await Output(HERMES, tools=TOOLS, **options).compile(), hermes("trip_now", {})
    assert [output.allows("\n".join([call] * count)) for count in range(3)] == [False, True, most > 1]


async def test_only_a_strict_tool_is_refused_for_a_keyword_and_by_its_name():
    schema = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    loose = await Output(HERMES, tools=[tool("f", schema)], tool_choice="required").compile()
    assert loose.allows(hermes("f", {"a": [1]})) and not loose.allows(hermes("f", {"a": 1}))
    with pytest.raises(RequestError, match=r"tools .*'f'.*uniqueItems"):
        await Output(HERMES, tools=[tool("f", schema, strict=True)]).compile()
