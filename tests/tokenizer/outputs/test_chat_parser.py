import time
import timeit

import pytest

from tests.tokenizer.formats_kit import Output, Reading
from tests.tokenizer.grammar_kit import HERMES, LLAMA, hermes, llama, tool
from tests.tokenizer.scripted import CHAT, END

TOOLS = [tool("f"), tool("g")]
F, G = hermes("f", {"a": 1}), hermes("g", {})
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", "{}")
TRICKY = r'{"a": "}\"</tool_call>\\", "b": {"c": [{}]}}'


def output(calls=HERMES, prompt_end="", tools=TOOLS, **options):
    return Output(calls, "qwen3" if calls != LLAMA else None, prompt_end, tools=tools, **options)


def continuing(content):
    messages = [*CHAT, {"role": "assistant", "content": content}]
    return {"prompt_end": f"assistant\n{content}", "messages": messages, "continue_final_message": True}


@pytest.mark.parametrize(
    ("text", "how", "content", "reasoning", "calls"),
    [
        ("\n<think>\nA\n\nB\n</think>\n\nC\n", {}, "C\n", "A\n\nB", []),
        ("A\n</think>\n\nC", {"prompt_end": "assistant\n<think>\n"}, "C", "A", []),
        ("C", {"prompt_end": "<think>\n\n</think>\n\n"}, "C", "", []),
        ("C", {"prompt_end": "<think><|im_end|>\n<|im_start|>assistant\n"}, "C", "", []),
        ("A</think>C", continuing("<think>" + "So far. " * 99), "C", "A", []),
        (" C", continuing("<think>A</think>B"), " C", "", []),
        ("<think>A</think>C", {"calls": LLAMA, "separate_reasoning": True}, "C", "A", []),
        (f"<think>{F}</think>{G}", {}, "", F, [CALL_G]),
        (f"<think>A\n{F}", {}, "", "A", [CALL_F]),
        (f"<think>{F}</think>\n{G}", {"separate_reasoning": False}, f"<think>{F}</think>", "", [CALL_G]),
        (f"Look:\n{F}\n{G}\n", {}, "Look:", "", [CALL_F, CALL_G]),
        (f"A {F} B", {}, "A  B", "", [CALL_F]),
        (F + G, {"parallel_tool_calls": False}, "", "", [CALL_F]),
        (f"<tool_call>{F}", {}, "<tool_call>", "", [CALL_F]),
        (f'<tool_call>{{"name":"f","arguments":{TRICKY}}}</tool_call>', {}, "", "", [("f", TRICKY)]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', {}, "", "", [CALL_F]),
        (r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>', {}, "", "", [CALL_F]),
        ('<tool_call>{"name": "f", "arguments": {"a": "x\ny"}}', {}, "", "", [("f", r'{"a": "x\ny"}')]),
        ('<tool_call>{"name": "g"}</tool_call>', {}, "", "", [CALL_G]),
        (F[:-15] + F[-12:] + G, {}, F[:-15] + F[-12:], "", [CALL_G]),
        (llama("f", {"a": 1}), {"calls": LLAMA}, "", "", [CALL_F]),
        (
            f"<|python_tag|>{llama('f', {'a': 1})}; {llama('g', {})}",
            {"calls": LLAMA},
            "",
            "",
            [CALL_F, CALL_G],
        ),
        ("<|python_tag|>print(1)", {"calls": LLAMA}, "print(1)", "", []),
        ('{"type": "function", "name": "g", "parameters": {}} Done', {"calls": LLAMA}, " Done", "", [CALL_G]),
        # Under a format, a call is the whole answer, or else it is a part of a string.
        (f"<think>A</think>\n{F}", {"json_schema": {}}, "", "A", [CALL_F]),
        (f"[{F}]", {"regex": ".*"}, f"[{F}]", "", []),
        ("<think>A</think> 1", {"regex": " 1"}, " 1", "A", []),
    ],
)
def test_answers(text, how, content, reasoning, calls):
    assert output(**how).read(text) == Reading(content, reasoning, calls)


@pytest.mark.parametrize("calls", [HERMES, LLAMA, "pythonic", "qwen3_coder"])
@pytest.mark.parametrize(
    "text",
    [
        " \n plain \n",
        "Write <think>x</think> or <tool_",
        " " + hermes("unknown", {}) + " ",
        "<tool_call>\n{name: f}\n</tool_call>",
        '<tool_call>{"arguments": {oops}, "name": "f"}</tool_call>',
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        r'<tool_call>{"name": "f", "arguments": "{\"a\": \"\ud800\"}"}</tool_call>',
        '<tool_call>\n{"name": "f',
        "<tool_call>\n<function=unknown>\n</function>\n</tool_call>",
        llama("unknown", {}),
        '{"name": "f", "age": 3}',
        "Such as " + llama("f", {}),
        "[]",
        "[f(x)]",
        "[f(a=1), unknown()]",
        "[f(a=1) for a in b]",
    ],
)
def test_what_only_looks_like_a_call_is_content(calls, text):
    assert output(calls, tags=False).read(text) == Reading(text)


@pytest.mark.parametrize("missing", ["</function>\n", "\n</tool_call>"])
def test_a_call_that_lacks_a_closing_tag_does_not_swallow_the_next(missing):
    reader = output("qwen3_coder")
    text = reader.plan.calls.write([("f", {"a": "x"}), ("g", {"a": "y"})]).replace(missing, "", 1)
    assert reader.read(text).parsed_calls == [("f", {"a": "x"}), ("g", {"a": "y"})]


def test_a_json_answer_that_starts_like_a_bare_call_is_content():
    reader = output(LLAMA, tools=[tool("f", {"required": ["a"]})])
    assert reader.read('{"name": "f"}') == Reading('{"name": "f"}')
    assert reader.read('{"type": "function", "x', whole=False) == Reading('{"type": "function", "x')


def test_an_output_that_is_cut_off_has_its_text_and_its_whole_calls():
    text = f"<think>A</think>B\n{F}\n{G}"
    for end in range(len(text)):
        reading = output().read_chunks(text[:end], whole=False)
        assert reading.calls == [CALL_F] * (end >= text.index(F) + len(F))
        assert "<tool_call>" not in reading.content and "{" not in reading.content
    assert output().read("<think>cut off </thi", whole=False).reasoning == "cut off </thi"
    assert output().read("1 <", whole=False).content == "1 <"


def test_text_is_passed_on_as_it_comes_and_a_call_once_it_is_whole():
    reader = output()
    reader.read("")
    parser = type(reader.parser)(reader.plan, reader.request.options)
    taken = []
    for chunk in ("<think>Hm", "</think>So <", F[1:-1], ">", "\n<tool"):
        parser.feed(chunk)
        content, reasoning, calls = parser.take()
        taken.append((content, reasoning, len(calls)))
    assert taken == [("", "Hm", 0), ("So", "", 0), ("", "", 0), ("", "", 1), ("", "", 0)]


@pytest.mark.parametrize(
    ("text", "options", "expected", "matched"),
    [
        ("<think>a STOP b</think>c STOP d", {}, Reading("c ", "a STOP b"), "STOP"),
        ("<think>a ST</think>OP", {}, Reading("OP", "a ST"), ""),
        (
            "<think>STOP</think>c STOP",
            {"separate_reasoning": False},
            Reading("<think>STOP</think>c "),
            "STOP",
        ),
        ("c STOP d", {"include_stop_str_in_output": True}, Reading("c STOP"), "STOP"),
        ("STOP a b c STOP d", {"min_tokens": 4}, Reading("STOP a b c "), "STOP"),
        (hermes("f", {"a": "STOP"}), {}, Reading(calls=[("f", '{"a": "STOP"}')]), ""),
        (f"\n<think>\na\n</think>\n\n{F}\n{G}", {"stop": "\n"}, Reading("", "a", [CALL_F, CALL_G]), ""),
        (f"c STOP {F}", {}, Reading("c "), "STOP"),
    ],
)
def test_a_stop_string_counts_only_in_the_answer(text, options, expected, matched):
    reader = output(**{"stop": "STOP"} | options)
    tokens = [*reader.encode(text), END]
    assert reader.read_tokens([tokens]) == reader.read_tokens([[token] for token in tokens]) == expected
    assert reader.detokenizer.stops.matched == matched and reader.detokenizer.stopped == bool(matched)


def test_an_output_ends_with_its_only_call_and_counts_its_thought():
    reader, thought = output(parallel_tool_calls=False), "<think>One two three</think>"
    reader.read(thought + F + G)
    assert reader.detokenizer.stopped and reader.detokenizer.tokens == len(reader.encode(thought + F))
    assert reader.parser.reasoning_tokens == len(reader.encode(thought))


def test_a_special_token_is_skipped_in_the_content_and_kept_in_arguments():
    reading = output().read("a<|sep|>b" + hermes("f", {"a": "<|sep|>"}))
    assert reading == Reading("ab", "", [("f", '{"a": "<|sep|>"}')])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", '"null"'),
        ({"type": ["string", "null"]}, "None", "null"),
        ({"type": "string", "nullable": True}, "null", "null"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", '"12"'),
        ({"$ref": "#/$defs/Code"}, "12", '"12"'),
        ({"$ref": "#/$defs/Code/anyOf/0"}, "12", '"12"'),
        ({"type": "string"}, "see\n<parameter=b>\nmore", r'"see\n<parameter=b>\nmore"'),
        ({"enum": ["1", 2]}, "2", "2"),
        ({"enum": ["1", 2]}, "1", '"1"'),
        ({"type": ["integer", "string"]}, "3.10", '"3.10"'),
        ({"type": ["number", "string"]}, "-3", "-3"),
        ({"type": "integer"}, " 12345678901234567890123 ", "12345678901234567890123"),
        ({"type": "integer"}, "many", '"many"'),
        ({"type": "object"}, "{'a': (1, None,), 'b': 'it\\'s'}", '{"a": [1, null], "b": "it\'s"}'),
        ({}, "[1]", "[1]"),
        ({}, '"quoted"', r'"\"quoted\""'),
        ({}, "(1)", '"(1)"'),
    ],
)
def test_an_element_gets_its_type_from_the_schema(schema, text, value):
    parameters = {
        "properties": {"a": schema, "b": {}},
        "$defs": {"Code": {"anyOf": [{"const": "1"}, {"$ref": "#/$defs/Code"}]}},
    }
    call = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert output("qwen3_coder", tools=[tool("f", parameters)]).read(call).calls == [
        ("f", f'{{"a": {value}}}')
    ]


@pytest.mark.parametrize(
    ("calls", "start", "chunk"),
    [
        (HERMES, "a", " " * 50),
        (HERMES, F[:40], "1" * 50),
        (HERMES, "", '<tool_call>{"arguments": {"'),
        (HERMES, f"<think>{F}", F),
        ("qwen3_coder", "<function=f><parameter=a>", "</parameter> x\n<"),
        ("pythonic", "[f(a='", "\\'" * 20),
    ],
)
def test_time_is_linear(calls, start, chunk):
    reader = output(calls)

    def seconds(count):
        """timeit turns the collector off, whose pauses depend on what other tests have loaded."""
        return timeit.timeit(
            lambda: reader.read_chunks([start, *[chunk] * count]), timer=time.thread_time, number=1
        )

    assert seconds(8000) < 48 * min(seconds(500), seconds(500)) + 0.1


def test_there_is_no_parser_without_anything_to_parse():
    assert (
        output(tools=[]).plan
        and not output(LLAMA, tools=[]).plan
        and not output(LLAMA, tool_choice="none").plan
    )
