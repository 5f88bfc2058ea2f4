import random
import time

import pytest

from kvbaton.tokenizer.inputs.tools import plan_tools
from kvbaton.tokenizer.outputs.chat_parser import chat_parser
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from tests.tokenizer.grammar_kit import HERMES, LLAMA, encode, hermes, llama, model_with, tool
from tests.tokenizer.scripted import CHAT

TOOLS = [tool("f"), tool("g")]
F, G = hermes("f", {"a": 1}), hermes("g", {})
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", "{}")
TRICKY = r'{"a": "}\"</tool_call>\\", "b": {"c": [{}]}}'


def parser(tool_format=HERMES, prompt_end="", constrained=False, tools=TOOLS, **options):
    request = Request(Chat(CHAT), Options(tools=tools, **options))
    model = model_with(tool_format)
    return chat_parser(
        model, request, plan_tools(request, model), encode(prompt_end), constrained=constrained
    )


def read(chunks, **how):
    reader, content, reasoning, calls, ids = parser(**how), [], [], [], set()
    for place, chunk in enumerate(chunks, 1):
        parsed = reader.feed(chunk, last=place == len(chunks))
        content.append(parsed.content)
        reasoning.append(parsed.reasoning)
        for call in parsed.tool_calls:
            assert bool(call.id) == bool(call.name) == (call.index == len(calls))
            if call.id:
                calls.append((call.name, []))
                ids.add(call.id)
            calls[call.index][1].append(call.arguments)
    assert reader.num_calls == len(calls) == len(ids)
    return "".join(content), "".join(reasoning), [(name, "".join(parts)) for name, parts in calls]


@pytest.mark.parametrize(
    ("text", "how", "content", "reasoning", "calls"),
    [
        ("\n<think>\nA\n\nB\n</think>\n\nC\n", {}, "C\n", "A\n\nB", []),
        ("A\n</think>\n\nC", {"prompt_end": "assistant\n<think>\n"}, "C", "A", []),
        ("C", {"prompt_end": "<think>\n\n</think>\n\n"}, "C", "", []),
        ("C", {"prompt_end": "<think><|im_end|>\n<|im_start|>assistant\n"}, "C", "", []),
        ("<think>cut off </thi", {}, "", "cut off </thi", []),
        ("<think>A</think>C", {"tool_format": LLAMA, "separate_reasoning": True}, "C", "A", []),
        (f"<think>{F}</think>{G}", {}, "", F, [CALL_G]),
        (f"<think>{F}</think>\n{G}", {"separate_reasoning": False}, f"<think>{F}</think>", "", [CALL_G]),
        (F, {"prompt_end": "<think>", "constrained": True, "tool_choice": "required"}, "", "", [CALL_F]),
        (f"<think>A</think>{F}", {"constrained": True, "tools": [tool("f", strict=True)]}, "", "A", [CALL_F]),
        (f"Look:\n{F}\n{G}\n", {}, "Look:", "", [CALL_F, CALL_G]),
        (f"A {F} B", {}, "A B", "", [CALL_F]),
        (F + G, {"parallel_tool_calls": False}, G, "", [CALL_F]),
        (f"<tool_call>{F}", {}, "<tool_call>", "", [CALL_F]),
        (f'<tool_call>{{"name":"f","arguments":{TRICKY}}}</tool_call>', {}, "", "", [("f", TRICKY)]),
        ('<tool_call>{"arguments": {"a": 1}, "name": "f"}</tool_call>', {}, "", "", [CALL_F]),
        (r'<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>', {}, "", "", [CALL_F]),
        ('<tool_call>{"name": "g"}</tool_call>', {}, "", "", [CALL_G]),
        (
            '<tool_call>{"name": "f", "arguments": {"a": 1</tool_call>' + G,
            {},
            "",
            "",
            [("f", '{"a": 1'), CALL_G],
        ),
        ('<tool_call>{"name": "f", "arguments": {"a', {}, "", "", [("f", '{"a')]),
        (llama("f", {"a": 1}), {"tool_format": LLAMA}, "", "", [CALL_F]),
        (
            f"<|python_tag|>{llama('f', {'a': 1})}; {llama('g', {})}",
            {"tool_format": LLAMA},
            "",
            "",
            [CALL_F, CALL_G],
        ),
        (
            '{"type": "function", "name": "g", "parameters": {}} Done',
            {"tool_format": LLAMA},
            " Done",
            "",
            [CALL_G],
        ),
    ],
)
def test_answers(text, how, content, reasoning, calls):
    assert read([text], **how) == read([*text, ""], **how) == (content, reasoning, calls)


@pytest.mark.parametrize("tool_format", [HERMES, LLAMA])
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
        llama("unknown", {}),
        '{"name": "f", "age": 3}',
        "Such as " + llama("f", {}),
        "<|python_tag|>print(1)",
    ],
)
def test_what_only_looks_like_a_call_is_content(tool_format, text):
    assert (
        read([text], tool_format=tool_format) == read(list(text), tool_format=tool_format) == (text, "", [])
    )


def test_text_and_arguments_are_passed_on_as_they_come():
    reader = parser()
    assert reader.feed("<think>Hm", last=False).reasoning == "Hm"
    assert reader.feed("</think>So <", last=False).content == "So"
    (first,) = reader.feed('tool_call>{"name": "f", "arguments": {"a": "x', last=False).tool_calls
    (second,) = reader.feed("yz", last=False).tool_calls
    assert (first.name, first.arguments, second.arguments) == ("f", '{"a": "x', "yz")


def test_results_do_not_depend_on_the_cuts():
    chance, called = random.Random(1), 0
    parts = [
        F,
        G,
        llama("f", {"a": '"}'}),
        "<tool_call>",
        "</tool_call>",
        "<think>",
        "</think>",
        "<|python_tag|>",
    ]
    parts += ['{"name": "f"', ', "arguments": ', '{"arguments": {}', ', "name": "g"', *'{}"\\<;é \n\n']
    for _ in range(1500):
        picked = chance.choices(parts, k=chance.randrange(1, 9))
        text = "".join(
            part[: chance.randrange(len(part))] if chance.random() < 0.1 else part for part in picked
        )
        cuts = sorted(chance.choices(range(len(text) + 1), k=chance.randrange(1, 40)))
        how = {
            "tool_format": chance.choice([HERMES, LLAMA]),
            "prompt_end": chance.choice(["", "", "<think>"]),
            "separate_reasoning": chance.choice([None, False, True]),
            "parallel_tool_calls": chance.random() < 0.8,
        }
        whole = read([text], **how)
        assert read([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], **how) == whole
        if whole[2]:
            called += 1
        elif how["separate_reasoning"] is False:
            assert whole[0] == text
    assert called > 150


@pytest.mark.parametrize(
    ("start", "chunk"),
    [("a", " " * 50), ('<tool_call>{"', "a" * 50), ("", '<tool_call>{"arguments": {"'), (F[:40], "1" * 50)],
)
def test_time_is_linear(start, chunk):
    def seconds(count):
        began = time.thread_time()
        read([start, *[chunk] * count])
        return time.thread_time() - began

    short = min(seconds(1000), seconds(1000))  # the first may load the tokenizer
    assert seconds(16000) < 48 * short + 0.1


def test_there_is_no_parser_without_anything_to_parse():
    assert parser(tools=[]) is not None
    assert parser(LLAMA, tools=[]) is None
    assert parser(tools=[], separate_reasoning=False) is None
    assert parser(tool_choice="none", constrained=True) is None
