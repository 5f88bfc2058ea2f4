"""Whatever a model writes, and wherever it is cut, the parsers do not raise and give one result."""

import json
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.tokenizer.parsing.markup import fill
from kvbaton.tokenizer.tool_parsers.registry import TOOL_PARSERS
from tests.tokenizer.formats_kit import FAMILIES, Output
from tests.tokenizer.grammar_kit import tool
from tests.tokenizer.outputs.test_detokenizer import batch_sizes, run
from tests.tokenizer.scripted import END, ids, oracle

ODD = [*"{}[]()\":,;\\<' \n", "é", "NaN", "None", r'"\ud83c"', "9" * 5000, "[" * 2000, '{"a":' * 1500]
_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array", dict: "object", type(None): "null"}
texts = st.text("a1{}\"'\\<>/é🌍\n ,:", max_size=6) | st.sampled_from(
    ["</tool_call>", "<think>", "true", "None"]
)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["k", "a b"]), inner, max_size=2)
    ),
    max_leaves=4,
)
objects = st.dictionaries(st.sampled_from(["a", "name", "arguments", "from", "dry-run"]), values, max_size=3)


def cut(text, chance):
    """Chunks may be empty, as those of a token that is half a character are."""
    ends = sorted(chance.choices(range(len(text) + 1), k=chance.randrange(1, 30)))
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


@pytest.mark.parametrize(("calls", "reasoning"), FAMILIES)
def test_any_output_has_one_reading(calls, reasoning):
    chance, called = random.Random(calls), 0
    outputs = [
        Output(calls, reasoning, tools=[tool("f"), tool("g")], **options)
        for options in (
            {},
            {},
            {"separate_reasoning": False},
            {"parallel_tool_calls": False},
            {"stop": ["é", "a<"]},
        )
    ]
    form, thought = outputs[0].plan.calls, outputs[0].plan.reasoning
    whole_calls = [
        form.write(each) for each in ([("f", {"a": 'x"}'})], [("g", {}), ("f", {"b": [1]})], [("h", {})])
    ]
    markup = [
        *form.texts,
        *(fill(head, name="f", id="1") for head in form.heads),
        *(thought.texts if thought else ()),
    ]
    for _ in range(250):
        picked = [
            chance.choice(chance.choice([whole_calls, markup, ODD])) for _ in range(chance.randrange(1, 7))
        ]
        text = "".join(
            part[: chance.randrange(len(part))] if chance.random() < 0.1 else part for part in picked
        )
        output, whole = chance.choice(outputs), chance.random() < 0.7
        reading = output.read_chunks([text], whole)
        assert output.read_chunks(cut(text, chance), whole) == reading, text
        assert len(text) > 400 or output.read_chunks(text, whole) == reading, text
        json.dumps([reading.content, reading.reasoning, reading.parsed_calls], ensure_ascii=False).encode()
        assert all(name in "fg" and isinstance(arguments, dict) for name, arguments in reading.parsed_calls)
        called += bool(reading.calls)
    assert called > 25


@settings(max_examples=300)
@given(st.sampled_from(FAMILIES), objects, st.integers(1, 2), st.randoms())
def test_values_keep_their_types_and_their_whitespace(formats, arguments, count, chance):
    form = TOOL_PARSERS[formats[0]]
    schema = {"properties": {key: {"type": _TYPES[type(value)]} for key, value in arguments.items()}}
    calls = [("f", arguments)] * (1 if form.single else count)
    reading = Output(*formats, tools=[tool("f", schema)]).read_chunks(cut(form.write(calls), chance))
    assert (reading.content, json.dumps(reading.parsed_calls, sort_keys=True)) == (
        "",
        json.dumps(calls, sort_keys=True),
    )


@settings(max_examples=200)
@given(
    st.lists(
        st.integers(0, 260) | st.sampled_from([END, 60_000]) | st.integers(0, 49151), min_size=1, max_size=20
    ),
    batch_sizes,
    st.data(),
)
def test_any_tokens_have_one_text_under_any_options(tokens, sizes, data):
    tokens += ids(data.draw(st.text("a世🌍", max_size=3)))
    whole = oracle().decode(tokens)
    parts = st.tuples(st.integers(0, len(whole)), st.integers(1, 4)).map(lambda at: whole[at[0] :][: at[1]])
    options = {
        "stop": data.draw(st.lists(parts.map(lambda part: part or "a"), max_size=3)),
        "stop_ids": data.draw(st.sampled_from([(), (END,)])),
        "min_tokens": data.draw(st.integers(0, 5)),
        "include_stop_str_in_output": data.draw(st.booleans()),
        "skip_special_tokens": data.draw(st.booleans()),
    }
    (chunks, first), (at_once, second) = run(tokens, sizes, **options), run(tokens, [len(tokens)], **options)
    assert ("".join(chunks), first.tokens, first.stopped) == (at_once[0], second.tokens, second.stopped)
    hidden = () if options["include_stop_str_in_output"] else options["stop_ids"]
    shown = [token for token in tokens if token not in hidden]
    expected = oracle().decode(shown, skip_special_tokens=options["skip_special_tokens"])
    assert expected.startswith(at_once[0]) if first.stopped else expected == at_once[0]
