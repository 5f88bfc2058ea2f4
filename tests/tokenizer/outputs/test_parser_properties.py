"""Whatever a model writes, and wherever it is cut, the parsers do not raise and give one result."""

import json
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from kvbaton.tokenizer.parsing.cursor import Cursor
from tests.tokenizer.grammar_kit import HERMES, LLAMA
from tests.tokenizer.outputs.test_chat_parser import read
from tests.tokenizer.outputs.test_detokenizer import batch_sizes, run
from tests.tokenizer.scripted import END, ids, oracle

FRAGMENTS = [
    *(
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "<|python_tag|>",
        "<tool_",
        "</th",
        *'{}[]":,;\\< \n',
    ),
    *('<tool_call>{"name": "f"', '{"name": "f"', ', "name": "g"', ', "arguments": ', '{"parameters": '),
    *(
        '{"type": "function", ',
        '{"a": 1}',
        r'"{\"a\": 1}"',
        r'"\ud83c"',
        r'"{\"a\": \"\ud83c\"}"',
        r'"\u0066"',
    ),
    *("NaN", "9" * 5000, "[" * 2000, '{"a":' * 1500),
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=12).map("".join)
places = st.lists(st.floats(0, 1), max_size=20)
values = st.recursive(
    st.none() | st.integers() | st.text('a{}"\\<>/é🌍\n', max_size=5) | st.sampled_from(FRAGMENTS[:5]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text('a}"<', max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)
objects = st.dictionaries(st.sampled_from(["a", "name", "arguments", '}"']), values, max_size=3)
ways = st.fixed_dictionaries(
    {
        "tool_format": st.sampled_from([HERMES, LLAMA]),
        "prompt_end": st.sampled_from(["", "<think>"]),
        "separate_reasoning": st.sampled_from([None, False, True]),
        "parallel_tool_calls": st.booleans(),
    }
)


def cut(text, places):
    """Chunks may be empty, as those of a token that is half a character are."""
    ends = sorted(round(place * len(text)) for place in places)
    return [text[start:end] for start, end in pairwise([0, *ends, len(text)])]


@settings(max_examples=150)
@given(texts, places, ways)
def test_any_reply_has_one_reading(text, places, how):
    content, reasoning, calls = whole = read([text], **how)
    assert read(cut(text, places), **how) == whole
    if len(text) < 200:
        assert read([*text, ""], **how) == whole
    json.dumps(whole, ensure_ascii=False).encode()  # a response can carry it
    if not (calls or how["prompt_end"] or "<think>" in text):
        assert (content, reasoning) == (text, "")


@given(
    st.lists(objects, min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, 1]),
    places,
)
def test_calls_come_back_as_json_reads_them(arguments, hermes, name_first, indent, places):
    calls = [{"name": "f", "arguments": each} for each in arguments]
    written = [json.dumps(call, sort_keys=not name_first, indent=indent) for call in calls]
    text = (
        "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in written) if hermes else "; ".join(written)
    )
    content, _, found = read(cut(text, places), tool_format=HERMES if hermes else LLAMA)
    assert (content, [json.loads(each) for _, each in found]) == ("", arguments)


def drive(chunks, steps):
    """What each step passed on and returned, and then the rest."""
    cursor, results = Cursor(), []

    def reader():
        for name, *arguments in [*steps, ("rest",)]:
            opening, passed = {"json_string": '"', "json_object": "{"}.get(name), []
            if opening is None or (yield from cursor.peek()) == opening:
                result = yield from getattr(cursor, name)(*arguments, passed.append)
                results.append(("".join(passed), result))

    reading = reader()
    for count, chunk in enumerate(chunks, 1):
        cursor.add(chunk, last=count == len(chunks))
        next(reading, None)
    return results


STEPS = [
    ("space",),
    ("json_string",),
    ("json_object",),
    ("word", "<think>"),
    ("until", "</think>"),
    ("until", "{"),
]


@settings(max_examples=200)
@given(texts, places, st.lists(st.sampled_from(STEPS), max_size=6))
def test_a_cursor_passes_on_each_character_once(text, places, steps):
    results = drive(cut(text, places), steps)
    assert results == drive([text], steps) and "".join(passed for passed, _ in results) == text


@given(objects | st.text(max_size=8), st.booleans(), texts, places)
def test_a_cursor_ends_a_value_where_json_does(value, escaped, after, places):
    written = json.dumps(value, ensure_ascii=escaped)
    step = ("json_string",) if isinstance(value, str) else ("json_object",)
    assert drive(cut(written + after, places), [step]) == [(written, None), (after, None)]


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
