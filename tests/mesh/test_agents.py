"""A stream of each API ends with the same tool call when its decode worker dies within the call's arguments."""

import asyncio
import json
import re
import string
import threading
from types import SimpleNamespace

import anthropic
import pytest
import torch
from tokenizers import Tokenizer

from kvbaton.tokenizer.dispatch.request_stream import FAILOVERS
from kvbaton.worker.sampling import plugins
from tests.mesh.rig import eventually

# A character is a token. At each "?" the model samples a letter, so the call depends on its KV and on the seed.
SCRIPT = (
    '<think>\nHm\n</think>\n\nOk\n<tool_call>\n{"name": "save", "arguments": '
    f'{{"name": "{"?" * 16}é"}}}}\n</tool_call><end_of_utterance>'
)
DEATH = SCRIPT.index("?") + 8
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-fé]+$"}},
    "required": ["name"],
    "additionalProperties": False,
}
CHAT = [{"role": "user", "content": "Save a name."}]
OPTIONS = {"logit_processor": "script", "temperature": 1, "seed": 7}


class Script:
    """A logit processor that writes SCRIPT. While `open` is clear, the worker that reaches DEATH stands still."""

    def __init__(self, tokenizer):
        self.tokens = tokenizer.encode(SCRIPT).ids
        self._blank, *self._letters = tokenizer.encode("?" + string.ascii_lowercase).ids
        self.open = threading.Event()
        self.open.set()

    def __call__(self, prompt, output, logits):
        if len(output) == DEATH:
            self.open.wait(60)
        token = self.tokens[len(output)]
        logits[torch.tensor(self._letters if token == self._blank else [token])] += 1000


def answer(thought, text, calls, end):
    return SimpleNamespace(thought=thought.strip(), text=text.strip(), calls=calls, end=end)


async def chat_completions(real, strict):
    tools = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA, "strict": strict}}]
    stream = await real.http.chat.completions.create(
        model="tiny", messages=CHAT, tools=tools, stream=True, extra_body=OPTIONS
    )
    choices = [chunk.choices[0] async for chunk in stream]
    deltas = [choice.delta for choice in choices]
    return answer(
        "".join(getattr(delta, "reasoning_content", None) or "" for delta in deltas),
        "".join(delta.content or "" for delta in deltas),
        [
            (call.function.name, call.function.arguments)
            for delta in deltas
            for call in delta.tool_calls or ()
        ],
        choices[-1].finish_reason,
    )


async def responses(real, strict):
    tools = [{"type": "function", "name": "save", "parameters": SCHEMA, "strict": strict}]
    async with real.http.responses.stream(
        model="tiny", input=CHAT, tools=tools, extra_body=OPTIONS
    ) as stream:
        events = [event async for event in stream]

    def joined(kind):
        return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")

    (call,) = [item for item in events[-1].response.output if item.type == "function_call"]
    assert call.arguments == joined("function_call_arguments")
    return answer(
        joined("reasoning_text"), joined("output_text"), [(call.name, call.arguments)], events[-1].type
    )


async def messages(real, strict):
    async with (
        anthropic.AsyncAnthropic(base_url=real.url, api_key="unused", max_retries=0) as client,
        client.messages.stream(
            model="tiny",
            messages=CHAT,
            max_tokens=500,
            thinking={"type": "adaptive"},
            tools=[{"name": "save", "input_schema": SCHEMA, "strict": strict}],
            extra_body=OPTIONS,
        ) as stream,
    ):
        message = await stream.get_final_message()
    thought, text, *calls = message.content
    calls = [(call.name, json.dumps(call.input)) for call in calls]
    return answer(thought.thinking, text.text, calls, message.stop_reason)


async def grpc(real, strict):
    tools = [{"type": "function", "function": {"name": "save", "parameters": SCHEMA, "strict": strict}}]
    chunks = [chunk async for chunk in real.client.stream(CHAT, tools=tools, **OPTIONS)]
    return answer(
        "".join(chunk.reasoning_content for chunk in chunks),
        "".join(chunk.text for chunk in chunks),
        [(call.name, call.arguments) for chunk in chunks for call in chunk.tool_calls],
        chunks[-1].finish_reason,
    )


async def across_a_death(real, script, streaming, victim, heir):
    """What `streaming` returns if `victim` dies at DEATH. It checks that `heir` wrote the rest."""
    streams, failovers = real.dispatcher._request_streams, FAILOVERS._value.get()
    await eventually(lambda: not streams)
    script.open.clear()
    reading = asyncio.create_task(streaming)
    try:
        await eventually(lambda: [len(each._output) for each in streams] == [DEATH], 50)
        parts = await real.add(heir)
        await eventually(lambda: real.dispatcher.fleet.workers == 3)
        await real.kill(victim)
    finally:
        script.open.set()
    result = await reading
    assert FAILOVERS._value.get() == failovers + 1
    assert parts.report().load.pages_received
    assert parts.model.computed_tokens >= len(script.tokens) - DEATH - 1
    return result


@pytest.mark.parametrize("api", [chat_completions, responses, messages, grpc])
async def test_a_call_survives_the_death_of_its_decode_worker(real, checkpoints, monkeypatch, api):
    script = Script(Tokenizer.from_file(str(checkpoints / "text" / "tokenizer.json")))
    monkeypatch.setitem(plugins.installed(), "script", lambda: script)
    await real.serve(checkpoints / "text", "p1", "d1")
    undisturbed = await asyncio.gather(api(real, strict=False), api(real, strict=True))
    for strict, victim, heir in ((False, "d1", "d2"), (True, "d2", "d3")):
        got = await across_a_death(real, script, api(real, strict), victim, heir)
        assert got == undisturbed[strict]
        ((name, arguments),) = got.calls
        letters = json.loads(arguments)["name"]
        assert (got.thought, got.text, name, letters[-1]) == ("Hm", "Ok", "save", "é")
        # Only the grammar keeps the letters after the death to those of the pattern.
        assert bool(re.fullmatch("[a-f]{8}é", letters[8:])) == strict
