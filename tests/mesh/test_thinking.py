"""Reasoning together with the other features, through a prefill and a decode worker.

The model is random, so it never closes a thought by itself.
"""

import asyncio
import json
import threading

import jsonschema
import pytest

from kvbaton.tokenizer.dispatch.request_stream import FAILOVERS
from kvbaton.worker.sampling import plugins
from tests.mesh.features import LESS_WHITESPACE
from tests.mesh.rig import eventually
from tests.tiny_models import save_tiny_model, save_tiny_tokenizer
from tests.tokenizer.grammar_kit import WEATHER, tool

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{# <tool_call> #}"
    "{% if add_generation_prompt %}assistant: <think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)
CHAT = [{"role": "user", "content": "Hello"}]
SCHEMA = json.dumps(WEATHER)


@pytest.fixture(params=[True, False], ids=["tokens", "spelled"])
async def mesh(request, real, tmp_path):
    save_tiny_model(tmp_path, "qwen3", max_position_embeddings=2048)
    tags = ("<think>", "</think>", "<tool_call>", "</tool_call>") * request.param
    real.tokenizer = save_tiny_tokenizer(tmp_path, tags, chat_template=TEMPLATE)
    real.closing = real.tokenizer.encode("\n</think>\n\n").ids
    # Only the budget may close a thought, and only a grammar may end an output.
    bias = LESS_WHITESPACE | {2: -100, real.closing[1]: -100}
    real.options = {"logit_bias": bias, "max_tokens": 400, "seed": 3}
    return await real.serve(tmp_path, "p1", "d1")


async def test_a_thought_ends_at_its_budget_and_a_format_or_a_call_follows(mesh):
    generate, options = mesh.client.generate, mesh.options
    free = await generate(CHAT, **options | {"max_tokens": 60})
    assert (free.text, free.reasoning_tokens) == ("", 60)

    cut = await generate(CHAT, thinking_token_budget=20, **options)
    assert cut.token_ids[: 20 + len(mesh.closing)] == [*free.token_ids[:20], *mesh.closing]
    assert cut.reasoning_tokens == 20 + len(mesh.closing) - 2 and cut.text

    with_format = options | {"thinking_token_budget": 20, "json_schema": SCHEMA}
    seeded = [generate(CHAT, **with_format | {"seed": seed}) for seed in range(4)]
    # Within a character, a thought goes on to that character's end.
    for formatted in await asyncio.gather(*seeded):
        jsonschema.validate(json.loads(formatted.text), WEATHER)
        assert (
            19 <= formatted.reasoning_tokens - len(mesh.closing) + 2 <= 23
            and formatted.finish_reason == "stop"
        )

    stop = sorted(set(cut.reasoning_content) & set(cut.text) - {"\ufffd"})[0]
    stopped = await generate(CHAT, thinking_token_budget=20, stop=stop, **options)
    assert (stopped.reasoning_content, stopped.stop_string) == (cut.reasoning_content, stop)
    assert stopped.text == cut.text.partition(stop)[0]

    tools = [tool("weather", WEATHER)]
    called = await generate(CHAT, thinking_token_budget=9, tools=tools, tool_name="weather", **options)
    jsonschema.validate(json.loads(called.tool_calls[0].arguments), WEATHER)
    assert called.reasoning_content and called.finish_reason == "tool_calls"

    unthinking = await generate(CHAT, reasoning_effort="none", json_schema=SCHEMA, **options)
    assert not unthinking.reasoning_tokens and json.loads(unthinking.text)

    # An open message that starts the format is completed. After any other, the format starts anew.
    for begun, whole in (('{"city": "Ro', True), ('<think>a</think>\n{"ci', True), ("Here: ", False)):
        messages = [*CHAT, {"role": "assistant", "content": begun}]
        rest = await generate(messages, continue_final_message=True, json_schema=SCHEMA, **options)
        jsonschema.validate(json.loads(begun.rpartition(">")[2] * whole + rest.text), WEATHER)
    messages = [*CHAT, {"role": "assistant", "content": "<think>So"}]
    rest = await generate(
        messages, continue_final_message=True, thinking_token_budget=5, regex="yes", **options
    )
    assert rest.text == "yes" and rest.reasoning_content


async def test_a_budget_and_a_format_survive_the_death_of_a_decode_worker(mesh, monkeypatch):
    moved = threading.Event()

    def stand_still(prompt, output, logits):
        if len(output) == 10:
            moved.wait(60)

    monkeypatch.setitem(plugins.installed(), "stand_still", lambda: stand_still)
    options = mesh.options | {"thinking_token_budget": 30, "json_schema": SCHEMA}
    whole, tokens, failovers = await mesh.client.generate(CHAT, **options), [], FAILOVERS._value.get()
    async for chunk in mesh.client.stream(CHAT, logit_processor="stand_still", **options):
        tokens += chunk.token_ids
        if len(tokens) > 5 and not moved.is_set():
            await mesh.add("d2")
            await eventually(lambda: mesh.dispatcher.fleet.workers == 3)
            await mesh.kill("d1")
            moved.set()
    assert tokens == list(whole.token_ids) and FAILOVERS._value.get() == failovers + 1
