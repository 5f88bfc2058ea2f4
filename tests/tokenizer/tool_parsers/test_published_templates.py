"""The publishers' chat templates are the oracle: a call that one renders is parsed back, and allowed by the grammar."""

import json
import re

import pytest

from kvbaton.errors import StartupError
from kvbaton.tokenizer.main import run
from kvbaton.tokenizer.model_info import load_model
from kvbaton.tokenizer.reasoning_parsers.registry import REASONING_PARSERS, select_reasoning_parser
from kvbaton.tokenizer.tool_parsers.registry import TOOL_PARSERS, select_tool_parser
from tests.tokenizer.formats_kit import Output, published, render
from tests.tokenizer.grammar_kit import WEATHER, hermes, tool
from tests.tokenizer.scripted import CHAT, END, MODEL, checkpoint, ids, serving, settings_with, smol

PUBLISHED = {
    "GLM-4.6": ("glm45", "glm45"),
    "GLM-4.7-Flash": ("glm47", "glm45"),
    "Kimi-K2-Instruct": ("kimi_k2", None),
    "Kimi-K2-Thinking": ("kimi_k2", "kimi_k2"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("mistral", None),
    "Qwen3-Coder": ("qwen3_coder", None),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("deepseek_v3", "deepseek_r1"),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek_v31", "deepseek_v3"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4"),
    "meta-llama-Llama-3.3-70B-Instruct": ("llama3_json", None),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral"),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral_v3", None),
    "trl-deepseekv3": ("deepseek_v3", "deepseek_v3"),
    "trl-gemma3": (None, None),
    "trl-gptoss": ("openai", "openai_gptoss"),
    "trl-nemotron_3_nano": ("qwen3_coder", "nemotron_v3"),
    "trl-qwen2_5": ("hermes", None),
    "trl-qwen3": ("hermes", "qwen3"),
    "trl-qwen3_5_think": ("qwen3_coder", "qwen3"),
    "trl-qwen3_6": ("qwen3_coder", "qwen3"),
    "trl-qwen3_vl": ("hermes", None),
}
CALLING = [name for name, (calls, _) in PUBLISHED.items() if calls]
# In alphabetical order, in which Gemma's template writes them.
ARGUMENTS = {
    "code": '\n  if a < b:\n\tprint("é\\n {x} 🌍")  \n\n',
    "count": -3,
    "digits": "007",
    "empty": "",
    "flag": False,
    "items": [1.5, "a, b]", {"deep": True}],
    "mode": "fast",
    "quoted": '{"a": 1}',
    "word": "true",
}
_TYPES = {str: "string", int: "integer", bool: "boolean", list: "array"}
SCHEMA = {
    "type": "object",
    "properties": {key: {"type": _TYPES[type(value)]} for key, value in ARGUMENTS.items()}
    | {"mode": {"type": "string", "enum": ["fast", "slow"]}},
    "required": list(ARGUMENTS),
    "additionalProperties": False,
}
TOOLS = [tool("edit", SCHEMA), tool("edit_all")]
_END_TOKENS = r"<\|im_end\|>|<\|eot_id\|>|<\|call\|>|<\|tool_response>|<\|observation\|>|<.end.of.sentence.>"


def generated(template, calls):
    """The prompt, and what a model with this template writes after it for these calls, up to its end token."""
    called = [
        {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for name, arguments in calls
    ]
    message = {"role": "assistant", "content": "", "tool_calls": called, "reasoning_content": "Let me see."}
    results = [{"role": "tool", "tool_call_id": name, "content": "done"} for name, _ in calls]
    options = {"tools": TOOLS, "reasoning_effort": "high"}
    prompt, whole = render(template, CHAT, **options), render(template, [*CHAT, message, *results], **options)
    if not whole.startswith(prompt):  # it opens a thought that the template leaves out of a history
        prompt = prompt.rstrip().removesuffix("<think>")
    assert whole.startswith(prompt)
    return prompt, re.split(_END_TOKENS, whole[len(prompt) :])[0]


@pytest.mark.parametrize("name", PUBLISHED)
def test_detection(test_data, name):
    template, (calls, reasoning) = published(test_data, name), PUBLISHED[name]
    assert select_tool_parser("auto", template) is TOOL_PARSERS.get(calls)
    assert select_reasoning_parser("auto", template) is REASONING_PARSERS.get(reasoning)


def test_a_template_that_writes_no_calls_has_no_parser():
    assert smol().tool_parser is smol().reasoning_parser is None
    for template in ("", "<|start_header_id|>{{ m.role }}", "<tool_calls>[{}]</tool_calls> <tool_call>"):
        assert select_tool_parser("auto", template) is None


@pytest.mark.parametrize("name", CALLING)
async def test_a_rendered_call_is_parsed_back_at_every_split_and_allowed_by_the_grammar(test_data, name):
    template, formats = published(test_data, name), PUBLISHED[name]
    calls = [("edit", ARGUMENTS), ("edit_all", {})][: 1 if TOOL_PARSERS[formats[0]].single else 2]
    prompt, text = generated(template, calls)
    output = Output(*formats, prompt, tools=TOOLS)
    reading = output.read(text)
    assert json.dumps(reading.parsed_calls) == json.dumps(calls)  # to Python, False is 0
    assert (reading.content, reading.reasoning) == ("", "Let me see." * ("Let me see." in text))
    for at in range(len(text)):
        assert output.read_chunks([text[:at], text[at:]]) == reading

    text = re.sub(r', "id": "\d+"', "", text)  # Mistral Nemo's history has ids that the model need not write
    strict = [tool("edit", SCHEMA, strict=True), TOOLS[1]]
    for options in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}):
        bound = await Output(*formats, prompt, **options).compile()
        assert bound.allows(text) and bound.read(text) == reading
        for right, wrong in (("fast", "quick"), ("-3", "many"), ("digits", "others"), ("edit", "undo")):
            assert not bound.allows(text.replace(right, wrong))


async def test_the_flags_override_detection():
    template = '{{ messages[-1].content }}{# <|start_header_id|> "parameters" #}'
    rome = {"city": "Rome", "days": 2}
    for flags, chosen in (({}, False), ({"tool_call_parser": "hermes", "reasoning_parser": "qwen3"}, True)):
        async with serving(
            load_model(settings_with(chat_template=template, **flags), checkpoint())
        ) as api_server:
            api_server.engine.script = [*ids("<think>Hm.</think>" + hermes("weather", rome)), END]
            create = api_server.openai.chat.completions.create
            (choice,) = (await create(model=MODEL, messages=CHAT, tools=[tool("weather", WEATHER)])).choices
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls or []] == [
            rome
        ] * chosen
        assert getattr(choice.message, "reasoning_content", "") == "Hm." * chosen


@pytest.mark.parametrize("flag", ["tool_call_parser", "reasoning_parser"])
async def test_an_unknown_parser_fails_before_the_model_is_looked_for(flag):
    with pytest.raises(StartupError, match=r"one of auto, .*gemma4.*not 'qwen'"):
        await run(settings_with(model="./missing", **{flag: "qwen"}))
