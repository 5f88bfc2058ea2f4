"""What operators and clients rely on, on every route: ignored fields, error codes, refusals, CORS and OpenAPI."""

import asyncio
import io
import logging
import re

import jsonschema
import openai
import openapi_spec_validator
import pytest
from grpc import StatusCode
from prometheus_client import REGISTRY

from kvbaton.client import AsyncClient
from kvbaton.errors import RequestError, StartupError
from kvbaton.tokenizer.api.http import ignored
from kvbaton.tokenizer.protocol import limits
from tests.tokenizer.scripted import CHAT, END, MODEL, ids, serving

CHATS, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEY = {"Authorization": "Bearer key"}
SECRET = "hunter2"


def value(name, **labels):
    return REGISTRY.get_sample_value(name, labels) or 0


async def ignored_in(server, **fields):
    async with server.http.post(CHATS, json={"messages": CHAT} | fields) as response:
        await response.read()
        return response.status, response.headers.get(ignored.HEADER)


@pytest.mark.parametrize(
    "more", [{}, {"stream": True}, {"user": "a" * 2**17}], ids=["plain", "stream", "on a thread"]
)
async def test_unknown_fields_are_named_and_counted_at_any_depth(api_server, more):
    before = value("kvbaton_ignored_fields_total", route=CHATS)
    part = {"type": "text", "text": "Hi", "cache_control": {}}
    messages = [{"role": "user", "content": [part, part], "id": "1", "empty": None}] * 2
    fields = {"messages": messages, "temprature": 0, "stream_options": {"include_obfuscation": True}}
    names = (
        "messages[].content[].cache_control, messages[].id, temprature, stream_options.include_obfuscation"
    )
    answers = await asyncio.gather(ignored_in(api_server, **fields, **more), ignored_in(api_server, **more))
    assert answers == [(200, names), (200, None)]
    assert value("kvbaton_ignored_fields_total", route=CHATS) == before + 4


async def test_the_header_is_safe_and_bounded_and_comes_with_errors(api_server):
    assert await ignored_in(api_server, **{"a\r\nb: ü, c": 1, "": 1}) == (
        200,
        'a%0D%0Ab%3A%20%C3%BC%2C%20c, ""',
    )
    status, header = await ignored_in(api_server, **{f"{at}{'世' * 500}": 1 for at in range(500)})
    assert status == 200 and len(header) < 2048 and header.endswith(", ...")
    assert await ignored_in(api_server, messages=None, mesages=CHAT) == (400, "mesages")


async def test_every_way_to_be_too_long_has_the_code_and_the_words_that_clients_look_for(api_server):
    for path, body in (
        (COMPLETIONS, {"prompt": [5] * 4096}),
        (CHATS, {"messages": CHAT * (limits.MESSAGES + 1)}),
        (COMPLETIONS, {"prompt": " a" * 4000, "max_tokens": 100}),
        (COMPLETIONS, {"prompt": " a" * 4000, "min_tokens": 100}),
        *(
            (CHATS, {"messages": [{"role": "user", "content": " a" * words}]})
            for words in (5000, 50_000, 600_000)
        ),
    ):
        status, answer = await api_server.post(path, body | {"stream": True})
        assert (status, answer["error"]["code"]) == (400, "context_length_exceeded")
        assert re.match(
            "This model's maximum context length is (4096 tokens|exceeded): ", answer["error"]["message"]
        )
    # An agent that shortened its history for this one would do so for ever.
    _, answer = await api_server.post(COMPLETIONS, {"prompt": "a", "max_tokens": 4096})
    assert answer["error"]["code"] == "invalid_argument"


async def test_the_codes_of_a_wrong_key_and_of_overload():
    async with serving(api_key="key") as server:
        server.engine.script = [RequestError(StatusCode.RESOURCE_EXHAUSTED, "the queue is full")]
        for key, code in (("other", "invalid_api_key"), ("key", "rate_limit_exceeded")):
            with pytest.raises(openai.APIStatusError) as caught:
                await server.openai.with_options(api_key=key).chat.completions.create(
                    model=MODEL, messages=CHAT
                )
            assert caught.value.code == code


async def test_each_refusal_is_counted_and_logged_once_without_the_callers_text(caplog):
    caplog.set_level(logging.INFO, "kvbaton")

    async def check(sending, route, reason):
        before = value("kvbaton_refusals_total", route=route, reason=reason)
        caplog.clear()
        await asyncio.gather(sending, return_exceptions=True)
        assert value("kvbaton_refusals_total", route=route, reason=reason) == before + 1, (route, reason)
        assert len(caplog.records) == 1 and SECRET not in caplog.text, caplog.text

    async with serving(api_key="key") as server, AsyncClient(server.address, api_key="key") as client:
        server.engine.script = [RequestError(StatusCode.RESOURCE_EXHAUSTED, "the queue is full")]
        for path, body, route, reason in (
            (CHATS, SECRET.encode(), CHATS, "invalid_json"),
            (CHATS, {SECRET: "\ud800"}, CHATS, "invalid_json"),
            (CHATS, {"messages": SECRET}, CHATS, "invalid_argument"),
            (CHATS, {"messages": CHAT, "model": SECRET, "n": 3}, CHATS, "not_found"),
            (CHATS, {"messages": CHAT}, CHATS, "resource_exhausted"),
            (COMPLETIONS, {"prompt": ["a", " a" * 5000]}, COMPLETIONS, "context_length_exceeded"),
            ("/v1/messages", {"max_tokens": SECRET}, "/v1/messages", "invalid_argument"),
            ("/v1/models", {}, "/v1/models", "method_not_allowed"),
            (f"/{SECRET}", {}, "unknown", "unknown_url"),
        ):
            await check(server.post(path, body, headers=KEY), route, reason)
        await check(
            server.post(CHATS, {}, headers={"Authorization": f"Bearer {SECRET}"}), CHATS, "unauthenticated"
        )
        large = io.BytesIO(b" " * (limits.BODY_BYTES + 1))
        await check(server.http.post(CHATS, data=large, headers=KEY), CHATS, "request_too_large")
        generate = "/kvbaton.v1.Inference/Generate"
        await check(server.grpc.generate(SECRET), generate, "unauthenticated")
        await check(client.generate(SECRET, top_p=7), generate, "invalid_argument")
        await check(client.detokenize([10**6]), "/kvbaton.v1.Inference/Detokenize", "invalid_argument")


async def test_the_hit_rate_is_right_while_a_request_runs(api_server):
    def counts():
        names = ("prompt_tokens_total", "cached_prompt_tokens_total", "request_seconds_count")
        return [
            *(value(f"kvbaton_{name}") for name in names),
            value("kvbaton_requests_total", outcome="stop"),
        ]

    api_server.engine.script, before = [], counts()
    reply = asyncio.ensure_future(
        api_server.http.post(COMPLETIONS, json={"prompt": [5] * 20, "stream": True})
    )
    (stream := await api_server.engine.stream()).cached_tokens = 16
    stream.feed(ids("one"))
    async with await reply as response:
        assert [now - then for now, then in zip(counts(), before, strict=True)] == [20, 16, 0, 0]
        stream.feed([END])
        await response.read()
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [20, 16, 1, 1]


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        (None, None),
        ("https://b.test", None),
        ("http://b.test, HTTPS://A.test:443/", "https://a.test"),
        ("*", "*"),
    ],
)
async def test_cors(setting, allowed):
    origin = {"Origin": "https://a.test"}
    async with serving(api_key="key", cors_origins=setting) as server:
        async with server.http.options(
            CHATS, headers=origin | {"Access-Control-Request-Method": "POST"}
        ) as reply:
            assert (reply.status, reply.headers.get("Access-Control-Allow-Origin")) == (
                204 if allowed else 401,
                allowed,
            )
            assert ("Authorization" in reply.headers.get("Access-Control-Allow-Headers", "")) == bool(allowed)
        for key, stream, status in ((KEY, False, 200), (KEY, True, 200), ({}, False, 401)):
            async with server.http.post(
                CHATS, json={"messages": CHAT, "stream": stream}, headers=origin | key
            ) as reply:
                assert (reply.status, reply.headers.get("Access-Control-Allow-Origin")) == (status, allowed)


@pytest.mark.parametrize("setting", ["a.test", "https://a.test/app", "https://*.a.test"])
async def test_an_origin_that_no_browser_would_send_stops_the_start(setting):
    with pytest.raises(StartupError, match="--cors-origins"):
        async with serving(cors_origins=setting):
            pass


async def test_openapi_is_valid_and_covers_every_route():
    async with serving(api_key="key") as server, server.http.get("/openapi.json") as response:
        document, routes = await response.json(), server.server._http.app.router.routes()
        served = {
            (route.resource.canonical, route.method.lower()) for route in routes if route.method != "HEAD"
        }
    openapi_spec_validator.validate(document)
    operations = {
        (path, method): each for path, item in document["paths"].items() for method, each in item.items()
    }
    assert operations.keys() == served and all(each["summary"] for each in operations.values())
    for path, good in (
        (CHATS, {"messages": CHAT}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 1}),
        ("/v1/responses", {"input": "Hi"}),
    ):
        schema = operations[path, "post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        assert validator.is_valid(good | {"top_p": 0.5}) and not validator.is_valid(good | {"top_p": "high"})
