"""Seeded, damaged requests through both APIs and disaggregated workers: each is served or refused, and nothing dies."""

import copy
import json
import math
import random

import aiohttp
import grpc
import pytest
from google.protobuf import json_format

from kvbaton.tokenizer.protocol.request import Options
from kvbaton.v1 import inference_pb2 as pb
from tests.mesh.features import SCHEMA, TOOLS
from tests.mesh.rig import eventually

CALL = {"id": "1", "type": "function", "function": {"name": "paint", "arguments": '{"words": []}'}}
CHAT = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "done", "tool_call_id": "1"},
]
TAG = {"structures": [{"begin": "<a>", "schema": SCHEMA, "end": "</a>"}], "triggers": ["<a>"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
BODIES = [
    ("/v1/completions", {"prompt": ["a", [5, 6]], "echo": True, "logprobs": 2, "n": 2, "stop": ["b"]}),
    ("/v1/completions", {"prompt": "a", "logit_bias": {"5": 1}, "stream": True, "hidden_states_from": -1}),
    ("/v1/completions", {"prompt": "a", "structural_tag": TAG, "stream_options": {"include_usage": True}}),
    ("/v1/chat/completions", {"messages": CHAT, "tools": TOOLS, "tool_choice": "required"}),
    (
        "/v1/chat/completions",
        {"messages": CHAT, "response_format": FORMAT, "logprobs": True, "top_logprobs": 1},
    ),
    ("/v1/chat/completions", {"messages": CHAT[:1], "chat_template_kwargs": {"a": [1]}, "stream": True}),
    ("/v1/embeddings", {"input": ["a", [5]], "encoding_format": "base64"}),
    ("/v1/rerank", {"query": "a", "documents": ["b", {"text": "c"}]}),
    ("/v1/sessions", {"ttl_seconds": 5}),
    ("/tokenize", {"messages": CHAT, "tools": TOOLS}),
    ("/detokenize", {"tokens": [5, 6]}),
]
TOOL = {"name": "paint", "parameters": json.dumps(SCHEMA), "strict": True}
GENERATE = [
    {"text": "a", "logprobs": 2, "prompt_logprobs_from": 0, "n": 2, "stop": ["b"], "logit_bias": {"5": 1}},
    {"token_ids": [5, 6], "hidden_states_from": 0, "json_schema": json.dumps(SCHEMA), "temperature": 0.5},
    {
        "messages": [{"role": "user", "parts": [{"text": "Hi"}]}],
        "tools": [TOOL],
        "chat_template_kwargs": {"a": [1]},
    },
]
GENERATE = [each | {"max_tokens": 3} for each in GENERATE]
MESSAGES = [
    *((method, pb.GenerateRequest, each) for each in GENERATE for method in ("Generate", "GenerateStream")),
    ("GenerateBatch", pb.GenerateBatchRequest, {"requests": GENERATE}),
    ("Embed", pb.EmbedRequest, {"inputs": [{"text": "a"}, {"token_ids": [5]}]}),
    ("Tokenize", pb.TokenizeRequest, {"messages": GENERATE[2]["messages"], "tools": [TOOL]}),
    ("Detokenize", pb.DetokenizeRequest, {"token_ids": [5, 6]}),
    ("OpenSession", pb.OpenSessionRequest, {"ttl_seconds": 5}),
]
NUMBERS = [
    0,
    1,
    -1,
    2,
    129,
    2**31 - 1,
    2**31,
    -(2**31),
    2**64,
    10**400,
    0.5,
    1e-40,
    1e300,
    math.nan,
    -math.inf,
]
TEXTS = [
    "",
    "a",
    "\0",
    "\ud800",
    "🌍",
    "<|im_end|>",
    "{",
    "{}",
    "%s{0}",
    "auto",
    "image_url",
    "0" * 32,
    "a" * 300,
]
VALUES = [None, True, False, *NUMBERS, *TEXTS, [], {}, [[]], [None], {"": None}, {"type": {}}, SCHEMA]
NAMES = [*Options.__struct_fields__, "echo", "stream", "type", "content", "$ref", "prompt_embeddings"]
REFUSALS = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND


def changed(value, chance):
    """A copy in which a few values have been replaced or added."""
    value = copy.deepcopy(value)
    for _ in range(chance.randint(1, 2)):
        holder, new = value, copy.deepcopy(chance.choice(VALUES))
        while holder:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (isinstance(holder[key], dict | list) and holder[key] and chance.random() < 0.75):
                holder[
                    chance.choice(NAMES) if isinstance(holder, dict) and chance.random() < 0.5 else key
                ] = new
                break
            holder = holder[key]
    return value


def damaged(data, chance):
    at = chance.randrange(len(data) + 1)
    return data[:at] + chance.randbytes(chance.randint(0, 3)) + data[at + chance.choice([0, 1, 1, 1000]) :]


@pytest.fixture
async def mesh(real, checkpoints):
    await real.serve(
        checkpoints / "text",
        "p1",
        "d1",
        api_server={"hidden_states": True},
        pooling="mean",
        context_length=256,
    )
    yield real
    await eventually(
        lambda: not real.dispatcher._request_streams and not real._api_servers[0].server._frontend.budget.used
    )
    assert await real.states() == {"p1": "ready", "d1": "ready"}


@pytest.mark.parametrize("count", [750, pytest.param(1500, marks=pytest.mark.slow)])
async def test_no_http_body_fails_the_server(mesh, count):
    chance, statuses = random.Random(0), []
    async with aiohttp.ClientSession(mesh.url) as http:
        for _ in range(count):
            path, body = chance.choice(BODIES)
            body = changed(body, chance) if (by_value := chance.random() < 0.85) else body
            if "completions" in path and body.get("max_tokens") is None:
                body = body | {"max_tokens": 3}
            data = json.dumps(body).encode()
            async with http.post(path, data=data if by_value else damaged(data, chance)) as response:
                text = await response.text()
            assert response.status in (200, 400, 404) and "server_error" not in text, (path, data, text)
            statuses.append(response.status)
    assert min(statuses.count(200), statuses.count(400)) > 100


@pytest.mark.filterwarnings("ignore:Bool value")
@pytest.mark.parametrize("count", [300, pytest.param(600, marks=pytest.mark.slow)])
async def test_no_grpc_message_fails_the_server(mesh, count):
    chance, codes = random.Random(0), []
    async with grpc.aio.insecure_channel(mesh.address) as channel:
        while len(codes) < count:
            method, kind, fields = chance.choice(MESSAGES)
            by_value = chance.random() < 0.9
            try:
                message = json_format.ParseDict(changed(fields, chance) if by_value else fields, kind())
            except (json_format.ParseError, SystemError, OverflowError):  # no client could send it
                continue
            data = message.SerializeToString(deterministic=True)
            data = data if by_value else damaged(data, chance)
            call = channel.unary_stream(f"/kvbaton.v1.Inference/{method}")(data)
            try:
                assert [each async for each in call]
            except grpc.aio.AioRpcError as error:
                assert error.code() in REFUSALS, (method, data, error.details())
            codes.append(await call.code())
    assert min(codes.count(grpc.StatusCode.OK), codes.count(REFUSALS[0])) > 50
