"""Histories as agents send them, on the publishers' templates: nothing is lost or moved, and a prefix stays one."""

import json
import re

import pytest

from kvbaton.checkpoint.checkpoint import open_checkpoint
from kvbaton.errors import RequestError
from kvbaton.tokenizer.model_info import load_model
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from kvbaton.tokenizer.tool_parsers.registry import TOOL_PARSERS
from tests.tokenizer.formats_kit import published, render
from tests.tokenizer.grammar_kit import tool
from tests.tokenizer.scripted import CHAT, checkpoint, oracle, settings_with
from tests.tokenizer.tool_parsers.test_published_templates import PUBLISHED

RICH = {
    "type": "object",
    "properties": {
        "path": {"type": ["string", "null"]},
        "edits": {"type": "array", "items": {"$ref": "#/$defs/Edit"}},
        "mode": {"anyOf": [{"enum": ["a", 1]}, {"type": "null"}], "default": None},
        "pair": {"type": "array", "items": [{"type": "integer"}, {"type": "string"}]},
        "level": {"oneOf": [{"const": 1}, {"type": "object"}], "default": 1},
        "size": {"type": "integer", "enum": [1, 2], "default": 2},
        "unit": {"anyOf": [{"type": "string", "enum": ["kelvin"]}, {"type": "null"}]},
        "anything": True,
    },
    "$defs": {"Edit": {"type": "object", "properties": {"old_text": {}}}},
}
TOOLS = [
    tool("read", RICH),
    {"type": "function", "function": {"name": "now"}},
    {"type": "custom", "custom": {"name": "patch"}},
]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*paths, **more):
    calls = [
        {
            "id": f"toolu_{path}",
            "type": "function",
            "function": {"name": "read", "arguments": json.dumps({"path": path})},
        }
        for path in paths
    ]
    return say("assistant", "", tool_calls=calls, **more)


def result(path, content):
    return say("tool", content, tool_call_id=f"toolu_{path}")


HISTORY = [
    say("system", "W01"),
    say("developer", "W02"),
    say("user", "W03"),
    say("user", "W04"),
    calling("W05"),
    result("W05", "W06"),
    say("developer", "W07"),
    say("user", "W08"),
    say("assistant", "W09"),
    say("assistant", ""),
    say("system", "W10"),
    say("user", "W11"),
]


def rendered(test_data, name, messages, **options):
    return render(published(test_data, name), messages, tools=TOOLS if PUBLISHED[name][0] else [], **options)


@pytest.mark.parametrize("name", PUBLISHED)
def test_every_message_is_written_once_and_in_its_place(test_data, name):
    text, words = rendered(test_data, name, HISTORY), [f"W{number:02}" for number in range(1, 12)]
    if "Nemo-Instruct" in name:  # it writes the system message before the last user's
        words = [*words[2:9], *words[:2], *words[9:]]
    assert re.findall(r"W\d\d", text.replace("toolu_W05", "")) == words
    assert not PUBLISHED[name][0] or all(
        word in text for word in ("edits", "old_text", "kelvin", "now", "patch")
    )


@pytest.mark.parametrize("name", PUBLISHED)
def test_results_follow_the_order_of_their_calls(test_data, name):
    text = rendered(test_data, name, [*CHAT, calling("C1", "C2"), result("C2", "R2"), result("C1", "R1")])
    one_at_a_time = "gptoss" in name or "Llama-3.3" in name
    assert " ".join(re.findall(r"(?<!_)[CR]\d", text)) == ("C1 R1 C2 R2" if one_at_a_time else "C1 C2 R1 R2")


@pytest.mark.parametrize("name", [name for name in PUBLISHED if "Nemo-Instruct" not in name])
def test_a_step_of_a_tool_loop_keeps_the_prompt_before_it(test_data, name):
    first = [*HISTORY[:4], calling("a", reasoning_content="Hm."), result("a", "A")]
    before = rendered(test_data, name, first, add_generation_prompt=False)
    after = rendered(test_data, name, [*first, calling("b", reasoning_content="So."), result("b", "B")])
    assert after.startswith(before[: before.rindex("A") + 1])


@pytest.mark.parametrize(
    "name", ["trl-gptoss", "mistralai-Ministral-3-14B-Reasoning-2512", "trl-qwen3_5_think"]
)
def test_a_thought_and_a_text_before_a_call_reach_the_template(test_data, name):
    message = calling("a", reasoning_content="W1") | {"content": "W2"}
    assert re.findall(r"W\d", rendered(test_data, name, [*CHAT, message, result("a", "W3")])) == [
        "W1",
        "W2",
        "W3",
    ]


@pytest.mark.parametrize("name", PUBLISHED)
def test_no_text_of_a_tool_loop_is_lost(test_data, name):
    loop = [
        say("system", "W1"),
        *CHAT,
        calling("W3") | {"content": "W2"},
        say("developer", "W5"),
        result("W3", "W4"),
    ]
    words = re.findall(r"(?<!_)W\d", rendered(test_data, name, [*loop[:3], loop[4]]))
    assert words == ["W1", "W2", "W3", "W4"]
    assert {"W4", "W5"} <= set(re.findall(r"W\d", rendered(test_data, name, loop)))
    assert "W1" in rendered(test_data, name, [*CHAT, result("trimmed", "W1")])
    assert "W1" in rendered(test_data, name, [say("system", "W1"), *CHAT, calling("a"), result("a", "b")])
    assert "W1" in render(published(test_data, name), [say("system", "W1")])


@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.parametrize("arguments", ['{"path": "W1', r'{"path": "W1 \ud83d"}'])
def test_arguments_that_are_no_object_can_be_sent_back(test_data, name, arguments):
    message = calling("a")
    message["tool_calls"][0]["function"]["arguments"] = arguments
    assert b"W1" in rendered(test_data, name, [*CHAT, message, result("a", "That is no JSON.")]).encode()


@pytest.mark.parametrize(
    ("name", "effort", "words"),
    [
        ("trl-gptoss", "high", "Reasoning: high"),
        ("trl-gptoss", "max", "Reasoning: high"),
        ("trl-gptoss", "none", "Reasoning: low"),
        ("trl-qwen3", "none", "assistant\n<think>\n\n</think>\n\n$"),
        ("trl-qwen3", "low", "assistant\n$"),
        ("deepseek-ai-DeepSeek-V3.1", "low", "<think>$"),
        ("google-gemma-4-31B-it", "medium", r"<\|think\|>"),
    ],
)
def test_an_effort_sets_the_switch_of_each_family(test_data, name, effort, words):
    assert re.search(words, rendered(test_data, name, CHAT, reasoning_effort=effort))


def test_a_template_gets_the_nearest_effort_that_it_takes():
    source = "{{ raise_exception('no') if reasoning_effort not in ['none', 'high'] }}"
    source += "{{ messages[0].content }} {{ reasoning_effort }}"
    assert [render(source, CHAT, reasoning_effort=each) for each in ("none", "minimal")] == [
        "Hello none",
        "Hello high",
    ]
    assert (
        render(source, CHAT, reasoning_effort="low", chat_template_kwargs={"reasoning_effort": "none"})
        == "Hello none"
    )
    with pytest.raises(RequestError, match="reasoning_effort must be one of none"):
        render(source, CHAT, reasoning_effort="much")


def test_a_checkpoint_with_several_templates_uses_that_for_tools(tmp_path, test_data):
    tokenizer = type(oracle()).from_pretrained(checkpoint().folder)
    plain = "{{ messages[0].content }}!"
    tokenizer.chat_template = {
        "default": plain,
        "tool_use": published(test_data, "trl-qwen2_5"),
        "rag": "{{ 'R' }}",
    }
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_bytes((checkpoint().folder / "config.json").read_bytes())

    def prompt(name=None, **options):
        settings, request = (
            settings_with(model=str(tmp_path), chat_template=name),
            Request(Chat(CHAT), Options(**options)),
        )
        model = load_model(settings, open_checkpoint(settings, weights=False))
        return model.tool_parser, model.template.render(request.prompt, request)

    assert prompt() == (TOOL_PARSERS["hermes"], "Hello!") and "<tools>" in prompt(tools=TOOLS)[1]
    assert prompt("rag") == (None, "R")
