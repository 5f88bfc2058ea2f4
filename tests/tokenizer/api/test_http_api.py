import asyncio
import io
import json
import math

import openai
import pytest
from grpc import StatusCode

from kvbaton.errors import RequestError
from kvbaton.tokenizer.protocol import limits
from tests.tokenizer.scripted import ANSWER, CHAT, END, MODEL, ids, oracle, serving, until

COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the openai package calls plain completions


async def test_a_completion_has_text_usage_and_extras(api_server):
    api_server.engine.script = []
    extras = {"return_token_ids": True, "priority": 3, "cache_salt": "tenant", "top_k": 5}
    call = asyncio.create_task(
        api_server.openai.completions.create(
            model=MODEL, prompt="Hi you", seed=-1, extra_body=extras, extra_headers={"X-Request-Id": "mine"}
        )
    )
    stream = await api_server.engine.stream()
    stream.cached_tokens, stream.retractions = 1, 4
    stream.feed([*ids("one two"), END])
    answer = await call
    choice, usage, engine_request = answer.choices[0], answer.usage, stream.request
    assert (choice.text, choice.finish_reason, choice.seed) == ("one two", "stop", 2**64 - 1)
    assert (choice.prompt_token_ids, choice.token_ids) == (ids("Hi you"), [*ids("one two"), END])
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (2, 3, 5)
    assert (usage.prompt_tokens_details.cached_tokens, usage.retractions) == (1, 4)
    assert answer.id == answer._request_id == engine_request.request_id == "mine"
    assert (engine_request.priority, engine_request.cache_salt, engine_request.sampling.top_k) == (
        3,
        "tenant",
        5,
    )


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [([7, 8], [[7, 8]]), ([[7], [8, 9]], [[7], [8, 9]]), (["a", "b"], [[81], [82]]), (["a"], [[81]])],
)
async def test_each_form_of_prompt(api_server, prompt, expected):
    answer = await api_server.openai.completions.create(model=MODEL, prompt=prompt)
    assert [stream.request.prompt for stream in api_server.engine.streams] == expected
    assert [(each.index, each.text) for each in answer.choices] == list(enumerate([ANSWER] * len(expected)))
    assert answer.usage.prompt_tokens == sum(map(len, expected))
    texts = [""] * len(expected)
    async for chunk in await api_server.openai.completions.create(model=MODEL, prompt=prompt, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [ANSWER] * len(expected)


async def test_a_streamed_chat_adds_up_and_can_be_sent_back(api_server):
    usage = {"include_usage": True}
    async with api_server.openai.chat.completions.stream(
        model=MODEL, messages=CHAT, stream_options=usage
    ) as stream:
        final = await stream.get_final_completion()
    assert (final.choices[0].message.role, final.choices[0].message.content) == ("assistant", ANSWER)
    assert final.usage.completion_tokens == len(ids(ANSWER)) + 1

    whole = await api_server.openai.chat.completions.create(model=MODEL, messages=CHAT)
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    history = [{"role": "developer", "content": "Be brief"}, *CHAT, whole.choices[0].message.model_dump()]
    await api_server.openai.chat.completions.create(
        model=MODEL, messages=[*history, CHAT[0] | {"content": parts}]
    )
    plain = [("system", "Be brief"), ("user", "Hello"), ("assistant", ANSWER), ("user", "one\ntwo")]
    messages = [{"role": role, "content": content} for role, content in plain]
    expected = oracle().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert api_server.engine.request.prompt == expected


async def test_what_benchmark_tools_send_passes(api_server):
    """They read every line of an event as its data."""
    body = {"model": MODEL, "messages": CHAT, "max_completion_tokens": 5.0, "min_tokens": 5, "stream": True}
    body |= {"ignore_eos": True, "stop": None, "logprobs": None, "best_of": 1, "n": 1, "echo": False}
    body |= {"user": "u", "tools": [], "response_format": {"type": "text"}, "repetition_penalty": 1.0}
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    body["return_token_ids"] = True
    async with api_server.http.post(CHATS, json=body, headers={"Accept": "*/*"}) as response:
        assert response.content_type == "text/event-stream"
        *events, done, rest = (await response.text()).split("\n\n")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (done, rest, last["choices"], last["usage"]["completion_tokens"]) == ("data: [DONE]", "", [], 5)
    count = 0
    for chunk in chunks:
        count += len(chunk["choices"][0]["token_ids"])
        assert chunk["usage"]["completion_tokens"] == count
    assert (count, chunks[-1]["choices"][0]["finish_reason"]) == (5, "length")


@pytest.mark.parametrize(
    ("event_ids", "headers", "has_ids"),
    [
        (True, {"Accept": "*/*", "User-Agent": "curl/8.5.0"}, True),
        (True, {"Accept": "text/event-stream"}, True),
        (False, {"Accept": "text/event-stream"}, False),
    ],
)
async def test_other_clients_get_event_ids_unless_the_server_has_them_off(event_ids, headers, has_ids):
    body = {"messages": CHAT, "max_tokens": 2, "stream": True}
    async with (
        serving(event_ids=event_ids) as server,
        server.http.post(CHATS, json=body, headers=headers) as reply,
    ):
        assert (await reply.text()).startswith("id: " if has_ids else "data: ")


async def test_models_tokenize_and_detokenize(api_server):
    assert [model.id async for model in api_server.openai.models.list()] == [MODEL]
    assert (await api_server.openai.models.retrieve(MODEL)).max_model_len == 4096
    with pytest.raises(openai.NotFoundError, match="other") as caught:
        await api_server.openai.models.retrieve("other")
    assert caught.value.code == "model_not_found"
    _, answer = await api_server.post("/tokenize", {"model": MODEL, "prompt": ANSWER})
    assert (answer["tokens"], answer["count"]) == (ids(ANSWER), len(ids(ANSWER)))
    assert await api_server.post("/detokenize", {"tokens": answer["tokens"]}) == (200, {"prompt": ANSWER})
    messages = [*CHAT, {"role": "assistant", "content": "Well,"}]
    _, answer = await api_server.post("/tokenize", {"messages": messages, "continue_final_message": True})
    assert (
        answer["tokens"] == oracle().apply_chat_template(messages, continue_final_message=True)["input_ids"]
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_body_saved_on_windows_is_read(api_server, encoding):
    status, _ = await api_server.post(COMPLETIONS, '{"prompt": "Grüße"}\r\n'.encode(encoding))
    assert (status, api_server.engine.request.prompt) == (200, ids("Grüße"))


async def test_brackets_in_strings_are_not_counted_as_arrays(api_server):
    assert (await api_server.post("/tokenize", {"prompt": '"[{' * limits.CONTAINERS}))[0] == 200


def message(**fields):
    return {"messages": [CHAT[0] | fields]}


def schema_format(named):
    return {"response_format": {"type": "json_schema", "json_schema": named}}


BAD_FIELDS = [
    ({"prompt": None}, "prompt", "required"),
    ({"prompt": ""}, "prompt", "empty"),
    ({"prompt": []}, "prompt", "empty"),
    ({"prompt": ["a", ""]}, "prompt[1]", "empty"),
    ({"prompt": [1, "a"]}, "prompt", "list of either"),
    ({"prompt": [True]}, "prompt[0]", "bool"),
    ({"prompt": [[1], [2**70]]}, "prompt[1]", "49151"),
    *(({"prompt": [1] * 3000 + [bad]}, "prompt", f"token id {bad};") for bad in (-1, 49152, 2**32 + 1)),
    ({"prompt": ["a"] * 2049}, "prompt", "2048"),
    ({"prompt": "a\ud800"}, "prompt", "surrogate"),
    ({"stop": ["\udfff"]}, "stop", "surrogate"),
    ({"\ud800": 1}, "\\ud800", "surrogate"),
    ({"temperature": math.nan}, "temperature", "nan"),
    ({"temperature": math.inf}, "temperature", "inf"),
    ({"temperature": 10**400}, "temperature", "range"),
    ({"temperature": "0"}, "temperature", "str"),
    ({"top_p": 1e-50}, "top_p", "1e-37"),
    ({"top_k": 2**32}, "top_k", "2147483647"),
    ({"seed": 2**64}, "seed", "64 bits"),
    ({"max_tokens": 1.5}, "max_tokens", "int"),
    ({"max_tokens": 2**64}, "max_tokens", "2147483647"),
    ({"max_completion_tokens": 5000}, "max_completion_tokens", "4096"),
    ({"max_completion_tokens": 5, "max_tokens": 6}, "max_completion_tokens", "differ"),
    (
        {"response_format": {"type": "json_object", "schema": {}}},
        "response_format.schema",
        "json_schema.schema",
    ),
    (schema_format({"properties": {}}), "response_format.json_schema.properties", "json_schema.schema"),
    (schema_format(None), "response_format.json_schema", "required"),
    ({"guided_choice": []}, "guided_choice", "empty"),
    ({"guided_regex": "("}, "guided_regex", ""),
    ({"guided_regex": "a", "regex": "a"}, "guided_regex", "cannot go with regex"),
    (
        {"structured_outputs": {"regex": "a", "choice": ["a"]}},
        "structured_outputs",
        "structured_outputs.regex",
    ),
    (
        {"structured_outputs": {"whitespace_pattern": " "}},
        "structured_outputs.whitespace_pattern",
        "not supported",
    ),
    ({"lora_path": "sql"}, "lora_path", "use model"),
    ({"prompt_logprobs": 0}, "prompt_logprobs", "use prompt_logprobs_from"),
    (message(function_call={"name": "f"}), "messages[0].function_call", "use tool_calls"),
    (message(content=[{"type": "file"}]), "messages[0].content[0].type", "'image_url'"),
    (message(content=[{"text": "a"}]), "messages[0].content[0].type", "required"),
    (message(content=[{"type": "text", "text": 1}]), "messages[0].content[0].text", "str"),
    ({"n": 129}, "n", "128"),
    ({"logprobs": 129}, "logprobs", "from 0 to 128"),
    ({"logprob_token_ids": [1]}, "logprob_token_ids", "needs logprobs"),
    ({"logprobs": 0, "logprob_token_ids": [10**6]}, "logprob_token_ids", "ids are from 0"),
    ({"logprobs": 0, "prompt_logprobs_from": 0}, "prompt_logprobs_from", "needs echo"),
    ({"logprobs": 0, "echo": True, "prompt_logprobs_from": 2}, "prompt_logprobs_from", "length, 1"),
    (message() | {"logprobs": 3}, "logprobs", "true or false"),
    (message() | {"top_logprobs": 3}, "top_logprobs", "needs logprobs"),
    (message() | {"logprobs": True, "top_logprobs": -1}, "top_logprobs", "from 0"),
    (message() | {"echo": True}, "echo", "not supported"),
    ({"logit_bias": {"one": 5}}, "logit_bias", "no token id"),
    ({"response_format": {"type": "yaml"}}, "response_format.type", "yaml"),
    ({"metadata": json.loads('{"a":' * 32 + "1" + "}" * 32)}, "metadata", "32 levels"),
    ({"messages": []}, "messages", "from 1"),
    (message(content=None), "messages[0].content", "required"),
    (message(role="robot"), "messages[0].role", "assistant"),
    (message(tool_calls=[{"id": "1"}]), "messages[0].tool_calls[0].function", "required"),
    (
        message(content=[{"type": "image_url", "image_url": {}}]),
        "messages[0].content[0].image_url.url",
        "required",
    ),
    (message() | {"tools": [{"type": "function"}]}, "tools", ""),
]


async def test_bad_fields_are_refused_by_name_before_the_engine(api_server):
    for fields, name, words in BAD_FIELDS:
        path, body = (CHATS, fields) if "messages" in fields else (COMPLETIONS, {"prompt": "a"} | fields)
        status, answer = await api_server.post(path, body | {"stream": True})
        error = answer["error"]
        assert (status, error["type"], error["param"]) == (400, "invalid_request_error", name)
        assert name in error["message"] and words in error["message"]
    assert api_server.engine.streams == []


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (COMPLETIONS, b"", 400, "not valid JSON"),
        (COMPLETIONS, b'{"prompt": "a",}', 400, "column"),
        (COMPLETIONS, b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (COMPLETIONS, b"[1]", 400, "JSON object"),
        pytest.param(COMPLETIONS, b"[" * 50_000, 400, "32 levels", id="deep"),
        pytest.param(COMPLETIONS, b'["\\\\",' + b"[]," * 100_000, 400, "100000", id="wide"),
        (COMPLETIONS, b'{"prompt": "a", "model": "other"}', 404, MODEL),
        ("/v1/embeddings", b"{}", 400, "input is required"),
        ("/v1/other", b"{}", 404, "/v1/other"),
        ("/v1/models", b"{}", 405, "not allowed"),
        ("/tokenize", b"{}", 400, "required"),
        ("/detokenize", b'{"tokens": [49152]}', 400, "49151"),
    ],
)
async def test_bad_bodies_and_paths_get_an_openai_error(api_server, path, body, status, words):
    got, answer = await api_server.post(path, body)
    assert got == status and words in answer["error"]["message"]


@pytest.mark.parametrize("framing", [{}, {"chunked": True}, {"compress": "deflate"}])
async def test_a_body_over_the_limit_is_refused(api_server, framing):
    body = io.BytesIO(b" " * (limits.BODY_BYTES + 1))
    async with api_server.http.post(COMPLETIONS, data=body, **framing) as response:
        assert response.status == 413 and str(limits.BODY_BYTES) in await response.text()


@pytest.mark.parametrize("stream", [False, True])
async def test_overload_is_a_429_with_a_retry_hint(api_server, stream):
    api_server.engine.script = [
        RequestError(StatusCode.RESOURCE_EXHAUSTED, "the queue is full", retry_after=1.2)
    ]
    with pytest.raises(openai.RateLimitError, match="the queue is full") as caught:
        await api_server.openai.completions.create(model=MODEL, prompt="Hi", stream=stream)
    assert caught.value.response.headers["Retry-After"] == "2"


@pytest.mark.parametrize(
    ("error", "words"),
    [(RequestError(StatusCode.UNAVAILABLE, "no worker is left"), "no worker"), (KeyError(), "its log")],
)
async def test_a_failure_after_the_first_token_is_never_a_success(api_server, error, words):
    api_server.engine.script = [*ids("one"), error]
    chunks = await api_server.openai.completions.create(model=MODEL, prompt="Hi", stream=True)
    assert (await anext(chunks)).choices[0].text == "one"
    with pytest.raises(openai.APIError, match=words):
        await anext(chunks)
    with pytest.raises(openai.InternalServerError, match=words):
        await api_server.openai.completions.create(model=MODEL, prompt="Hi")


@pytest.mark.parametrize(("stream", "script"), [(False, [100]), (True, []), (True, [100])])
async def test_a_disconnect_closes_the_engine_request(api_server, stream, script):
    api_server.engine.script = script

    async def post():
        async with api_server.http.post(COMPLETIONS, json={"prompt": "Hi", "stream": stream}) as response:
            await response.read()

    call = asyncio.create_task(post())
    tokens = await api_server.engine.stream()
    await asyncio.sleep(0.02)
    assert not tokens.closed
    call.cancel()
    await until(lambda: tokens.closed)


async def test_an_http_request_can_be_aborted_by_its_id(api_server):
    api_server.engine.script = [100]
    chunks = await api_server.openai.completions.create(model=MODEL, prompt="Hi", stream=True)
    request_id = (await anext(chunks)).id
    api_server.engine.script = [END]
    status, _ = await api_server.post(COMPLETIONS, {"prompt": "Hi"}, headers={"X-Request-Id": request_id})
    assert status == 200  # another request may have the same id, and its end does not free that
    assert await api_server.grpc.abort(request_id)
    assert [chunk.choices[0].finish_reason async for chunk in chunks] == ["abort"]
