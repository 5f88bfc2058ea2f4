"""A server whose model reasons and calls tools, and checks of all it sends against the `openai` package's types."""

import functools
import json
from contextlib import asynccontextmanager

import pydantic
from openai.types.responses import Response, ResponseStreamEvent

from kvbaton.tokenizer.model_info import load_model
from tests.tokenizer.scripted import END, checkpoint, ids, oracle, serving, settings_with

PATH = "/v1/responses"
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.role == 'tool' %}[{{ message.tool_call_id }}] {% elif message.role == 'system' %}{% endif %}
{%- if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>

{% endif %}{{ message.content }}
{%- for call in message.tool_calls or [] %}{% if message.content or not loop.first %}{{ '\\n' }}{% endif %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if enable_thinking is false %}<think>

</think>

{% endif %}"""
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": CITY, "strict": False}
_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@functools.cache
def agent_model():
    settings = settings_with(chat_template=TEMPLATE, tool_call_parser="hermes", reasoning_parser="qwen3")
    return load_model(settings, checkpoint())


@asynccontextmanager
async def replica(records, **settings):
    """An API server that stores its responses in a real KV store."""
    async with serving(agent_model(), **settings) as server:
        server.engine.records.read, server.engine.records.write = records.read, records.write
        yield server


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    written = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{written}\n</tool_call>"


def say(server, text):
    server.engine.script = [*ids(text), END]


def prompt(server):
    return oracle().decode(server.engine.request.prompt)


def turns(server):
    """The latest prompt's messages, each as its role, a newline and its content."""
    return [turn.removesuffix("<|im_end|>\n") for turn in prompt(server).split("<|im_start|>")[1:-1]]


def checked(response):
    Response.model_validate_json(json.dumps(response), strict=True)
    return response


def texts(response):
    return [item["content"][0]["text"] for item in response["output"] if item["type"] == "message"]


async def create(server, **body):
    status, response = await server.post(PATH, body)
    assert status == 200, response
    return checked(response)


async def get(server, path, method="GET"):
    async with server.http.request(method, f"{PATH}/{path}") as response:
        return response.status, await response.json()


async def next_event(reply):
    """None at the end of the stream."""
    block = (await reply.content.readuntil(b"\n\n")).decode()
    if not (lines := [line for line in block.split("\n") if line and not line.startswith(":")]):
        return await next_event(reply) if block else None
    name, data = (line for line in lines if not line.startswith("id: "))
    event = json.loads(data.removeprefix("data: "))
    assert name == f"event: {event['type']}"
    _EVENT.validate_json(json.dumps(event), strict=True)
    return event


async def read_events(reply, first=0):
    assert reply.status == 200, await reply.text()
    events = []
    while event := await next_event(reply):
        events.append(event)
    assert [event["sequence_number"] for event in events] == list(range(first, first + len(events)))
    return events


async def stream(server, **body):
    async with server.http.post(PATH, json=body | {"stream": True}) as reply:
        return await read_events(reply)


def kinds(events):
    """Their types, with a run of one type as one."""
    types = [event["type"].removeprefix("response.") for event in events]
    return [kind for kind, before in zip(types, [None, *types], strict=False) if kind != before]
