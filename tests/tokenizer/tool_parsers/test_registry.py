"""Choosing a model's parsers, tested on the chat templates that publishers ship."""

import dataclasses
import json

import pytest

from kvbaton.errors import StartupError
from kvbaton.tokenizer.inputs.tools import plan_tools
from kvbaton.tokenizer.main import run
from kvbaton.tokenizer.model_info import load_model
from kvbaton.tokenizer.outputs.chat_parser import chat_parser
from kvbaton.tokenizer.parsing.cursor import discard
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from kvbaton.tokenizer.reasoning_parsers.registry import detect_reasoning_parser
from kvbaton.tokenizer.tool_parsers.registry import TOOL_PARSERS, select_tool_parser
from tests.tokenizer.grammar_kit import (
    HERMES,
    LLAMA,
    WEATHER,
    allows,
    compile_request,
    hermes,
    model_with,
    tool,
)
from tests.tokenizer.scripted import CHAT, END, MODEL, checkpoint, ids, oracle, serving, settings_with, smol

# The tool format that we have a parser for, and whether the model reasons between <think> tags.
PUBLISHED = {
    "GLM-4.6": (None, True),
    "GLM-4.7-Flash": (None, True),
    "Kimi-K2-Instruct": (None, False),
    "Kimi-K2-Thinking": (None, True),
    "Mistral-Small-3.2-24B-Instruct-2506": (None, False),
    "Qwen3-Coder": (None, False),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": (None, True),
    "deepseek-ai-DeepSeek-V3.1": (None, True),
    "google-gemma-4-31B-it": (None, False),
    "meta-llama-Llama-3.3-70B-Instruct": (LLAMA, False),
    "mistralai-Ministral-3-14B-Reasoning-2512": (None, False),
    "mistralai-Mistral-Nemo-Instruct-2407": (None, False),
    "trl-deepseekv3": (None, True),
    "trl-gemma3": (None, False),
    "trl-gptoss": (None, False),
    "trl-nemotron_3_nano": (None, True),
    "trl-qwen2_5": (HERMES, False),
    "trl-qwen3": (HERMES, True),
    "trl-qwen3_5_think": (None, True),
    "trl-qwen3_6": (None, True),
    "trl-qwen3_vl": (HERMES, False),
}
TOOLS, ROME = [tool("weather", WEATHER)], {"city": "Rome", "days": 2}
REQUEST = Request(Chat(CHAT), Options(tools=TOOLS))


def published(test_data, name):
    return (test_data / "chat-templates" / f"{name}.jinja").read_text()


def written_call(template):
    """The text that a model with this template generates for one call, up to its end token."""
    call = {"type": "function", "function": {"name": "weather", "arguments": ROME}}
    how = {"chat_template": template, "tools": TOOLS, "tokenize": False}
    prompt = oracle().apply_chat_template(CHAT, add_generation_prompt=True, **how)
    whole = oracle().apply_chat_template(
        [*CHAT, {"role": "assistant", "content": "", "tool_calls": [call]}], **how
    )
    assert whole.startswith(prompt)
    return whole[len(prompt) :].rpartition("<|")[0]


def parsed_calls(model, text):
    parser = chat_parser(model, REQUEST, plan_tools(REQUEST, model), [], constrained=False)
    deltas = [parser.feed(chunk, last=not chunk) for chunk in [*text, ""]]
    calls = [call for delta in deltas for call in delta.tool_calls]
    assert not any(delta.content for delta in deltas)
    return "".join(call.name for call in calls), json.loads("".join(call.arguments for call in calls))


@pytest.mark.parametrize("name", PUBLISHED)
def test_detection(test_data, name):
    template, (tool_format, reasons) = published(test_data, name), PUBLISHED[name]
    assert select_tool_parser("auto", template) is TOOL_PARSERS.get(tool_format)
    assert (detect_reasoning_parser(template) is not None) == reasons


def test_a_template_that_writes_no_calls_has_no_parser():
    assert smol().tool_parser is smol().reasoning_parser is None
    for template in ("", "<|start_header_id|>{{ m.role }}", '<|python_tag|>"parameters"<tool_call><arg_key>'):
        assert select_tool_parser("auto", template) is None


@pytest.mark.parametrize("name", [name for name, (tool_format, _) in PUBLISHED.items() if tool_format])
async def test_the_parser_and_the_grammar_take_a_call_as_the_template_writes_it(test_data, name):
    text, model = written_call(published(test_data, name)), model_with(PUBLISHED[name][0])
    assert parsed_calls(model, text) == ("weather", ROME)
    strict = Request(Chat(CHAT), Options(tools=[tool("weather", WEATHER, strict=True)]))
    grammar = await compile_request(strict, plan_tools(strict, model).grammar)
    assert allows(grammar, text) and not allows(grammar, text.replace("2", "4"))


class XmlParser:
    """Enough of Qwen3-Coder's format to read one call."""

    tags = ()

    def parse(self, cursor, message, choice):
        def field(opening, closing):
            text = []
            if (yield from cursor.word(opening, discard)):
                yield from cursor.until(closing, text.append)
                yield from cursor.word(closing, discard)
            return "".join(text)

        name, arguments = (yield from field("<tool_call>\n<function=", ">\n")), {}
        while key := (yield from field("<parameter=", ">\n")):
            value = yield from field("", "\n</parameter>\n")
            is_text = choice.tools[name].parameters["properties"][key].get("type") == "string"
            arguments[key] = value if is_text else json.loads(value)
        yield from cursor.word("</function>\n</tool_call>", discard)
        message.begin_call(name)
        message.add_arguments(json.dumps(arguments))


def test_a_format_need_not_write_json(test_data):
    model = dataclasses.replace(smol(), tool_parser=XmlParser())
    assert parsed_calls(model, written_call(published(test_data, "Qwen3-Coder"))) == ("weather", ROME)


async def test_the_flag_overrides_detection():
    llama_template = '{{ messages[0].content }}{# <|python_tag|> "parameters" #}'
    for flag, called in (("auto", False), ("hermes", True)):
        model = load_model(settings_with(tool_call_parser=flag, chat_template=llama_template), checkpoint())
        async with serving(model) as api_server:
            api_server.engine.script = [*ids(hermes("weather", ROME)), END]
            answer = await api_server.openai.chat.completions.create(model=MODEL, messages=CHAT, tools=TOOLS)
        calls = answer.choices[0].message.tool_calls or []
        assert [json.loads(call.function.arguments) for call in calls] == [ROME] * called


async def test_an_unknown_parser_fails_before_the_model_is_looked_for():
    with pytest.raises(StartupError, match=r"one of auto, hermes, llama3_json.*not 'qwen'"):
        await run(settings_with(model="./missing", tool_call_parser="qwen"))
