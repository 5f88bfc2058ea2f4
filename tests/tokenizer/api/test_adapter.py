"""A second HTTP API needs only an adapter, and gets its own key header, events and errors."""

import json
from functools import partial

import pytest
from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.tokenizer import server
from kvbaton.tokenizer.api.http.adapter import Route
from kvbaton.tokenizer.api.http.generate import generate
from kvbaton.tokenizer.protocol.request import Options, Request
from tests.tokenizer.scripted import ANSWER, END, ids, serving, without_ids

KEY = {"x-api-key": "key"}


class Said:
    def __init__(self, body, request_id, identity):
        fields = json.loads(body)
        self.requests, self.stream = (
            [Request(fields["say"], Options(), request_id)],
            fields.get("live", False),
        )

    def response(self, outputs):
        return {"said": outputs[0].text}

    def events(self, delta):
        return [b"event: begin\n\n"] * delta.is_first + [b"data: %b\n\n" % delta.text.encode()]

    def last_events(self, sequences):
        return b"event: end\ndata: %d\n\n" % sequences[0].completion_tokens


class SayAdapter:
    def __init__(self, frontend):
        self._say = partial(generate, frontend, Said, "say")

    def routes(self):
        return [Route("POST", "/say", self._say)]

    def authorization(self, headers):
        return f"Bearer {headers.get('x-api-key', '')}"

    def error_body(self, error, status):
        return {"oops": status}

    def error_event(self, error, status):
        return b"event: oops\ndata: %d\n\n" % status


@pytest.fixture
async def two_apis(monkeypatch):
    monkeypatch.setattr(server, "HTTP_APIS", [*server.HTTP_APIS, SayAdapter])
    async with serving(api_key="key") as api_server:
        yield api_server


async def test_each_api_has_its_own_key_header_and_errors(two_apis):
    assert await two_apis.post("/say", {"say": "Hi"}, headers=KEY) == (200, {"said": ANSWER})
    assert await two_apis.post("/say", {"say": "Hi"}) == (401, {"oops": 401})
    assert await two_apis.post("/say", {"say": ""}, headers=KEY) == (400, {"oops": 400})
    assert await (await two_apis.http.get("/say", headers=KEY)).json() == {"oops": 405}
    for path in ("/v1/completions", "/unknown"):
        status, body = await two_apis.post(path, {"prompt": "Hi"}, headers=KEY)
        assert (status, body["error"]["type"]) == (401, "authentication_error")


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (END, "event: end\ndata: 2\n\n"),
        (RequestError(StatusCode.UNAVAILABLE, "lost"), "event: oops\ndata: 503\n\n"),
    ],
)
async def test_each_api_writes_its_own_events(two_apis, last, expected):
    two_apis.engine.script = [*ids("one"), last]
    async with two_apis.http.post("/say", json={"say": "Hi", "live": True}, headers=KEY) as response:
        assert response.headers["X-Request-Id"].startswith("say-")
        text = without_ids(await response.text())
    assert text.startswith("event: begin\n\ndata: one\n\n") and text.endswith(expected)
