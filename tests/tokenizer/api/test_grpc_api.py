import asyncio
import math

import grpc
import pytest
from grpc import StatusCode
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from kvbaton.client import GenerateRequest, RequestError, request
from kvbaton.tokenizer.protocol import limits
from kvbaton.v1.scheduler_pb2 import Fleet
from tests.tokenizer.scripted import ANSWER, CHAT, END, MODEL, ids, oracle, until


async def refusal(call):
    with pytest.raises(RequestError) as caught:
        await call
    return caught.value


async def test_whole_and_streamed_answers_agree(api_server):
    whole = await api_server.grpc.generate("Hello there")
    deltas = [delta async for delta in api_server.grpc.stream("Hello there")]
    assert whole.text == "".join(delta.text for delta in deltas) == ANSWER
    assert whole.token_ids == [token for delta in deltas for token in delta.token_ids] == [*ids(ANSWER), END]
    assert [delta.finish_reason for delta in deltas] == [""] * (len(deltas) - 1) + ["stop"]
    for last in (whole, deltas[-1]):
        assert (last.prompt_tokens, last.completion_tokens) == (2, len(whole.token_ids))
    assert whole.request_id != deltas[0].request_id and len(whole.request_id) == 32
    assert whole.seed != deltas[0].seed == api_server.engine.request.seed


async def test_each_kind_of_prompt_reaches_the_engine_as_the_oracle_tokenizes_it(api_server):
    chat = oracle().apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    for prompt, expected in (("\ufeffa b", ids("\ufeffa b")), (CHAT, chat), ([0, 49151], [0, 49151])):
        await api_server.grpc.generate(prompt)
        assert api_server.engine.request.prompt == expected
    assert await api_server.grpc.tokenize(CHAT) == chat
    assert await api_server.grpc.detokenize(chat) == oracle().decode(chat)
    assert await api_server.grpc.tokenize("") == []


async def test_options_reach_the_engine_request(api_server):
    sampling = {"temperature": 0.5, "top_k": 7, "top_p": 0.25, "min_p": 0.125, "repetition_penalty": 1.5}
    sampling |= {"frequency_penalty": -1, "presence_penalty": 2, "min_tokens": 2}
    answer = await api_server.grpc.generate(
        "Hi",
        request_id="mine",
        max_tokens=3,
        priority=-5,
        cache_salt="s",
        stop_token_ids=[9],
        seed=2**64 - 1,
        **sampling,
    )
    engine_request = api_server.engine.request
    assert {name: getattr(engine_request.sampling, name) for name in sampling} == sampling
    assert (
        engine_request.request_id,
        engine_request.max_tokens,
        engine_request.priority,
        engine_request.cache_salt,
    ) == ("mine", 3, -5, "s")
    assert (engine_request.sampling.stop_token_ids, engine_request.seed) == ({END, 9}, 2**64 - 1)
    assert (answer.finish_reason, answer.request_id, answer.seed) == ("length", "mine", 2**64 - 1)
    await api_server.grpc.generate("Hi", max_tokens=1, ignore_eos=True, temperature=0, top_k=-1, seed=0)
    choice = api_server.engine.request.sampling
    assert (choice.stop_token_ids, choice.temperature, choice.top_k, api_server.engine.request.seed) == (
        set(),
        0,
        0,
        0,
    )


@pytest.mark.parametrize(("pool", "limit"), [(100, 100), (10**6, 8192)])
async def test_omitted_max_tokens_is_as_many_as_fit(api_server, pool, limit):
    api_server.engine.fleet = Fleet(max_length=pool)
    await api_server.grpc.generate([5] * 10)
    assert api_server.engine.request.max_tokens == limit - 10
    assert (await api_server.grpc.generate([5] * (limit - 1))).completion_tokens == 1
    error = await refusal(api_server.grpc.generate([5] * 10, max_tokens=limit - 9))
    assert all(str(number) in error.message for number in (limit - 9, limit - 10, limit))
    info = await api_server.grpc.model_info()
    assert (info.model, info.max_length, info.vocab_size, info.end_token_ids) == (MODEL, limit, 49152, [END])


async def test_a_batch_has_options_per_item(api_server):
    batch = [request("a", max_tokens=1), request(CHAT, stop="!"), request([4, 5])]
    expected = [("Gr", "length"), (ANSWER.partition("!")[0], "stop"), (ANSWER, "stop")]
    assert [
        (each.text, each.finish_reason) for each in await api_server.grpc.generate_batch(batch)
    ] == expected
    texts = ["", "", ""]
    async for delta in api_server.grpc.stream_batch(batch):
        texts[delta.index] += delta.text
    assert texts == [text for text, _ in expected]


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        (request("x", top_p=2), "requests[1].top_p"),
        (request("word " * 5000), "requests[1].text"),
        (request([{"role": "robot", "content": "x"}]), "requests[1].messages[0].role"),
        (request("x", request_id="first"), "requests[1].request_id"),
    ],
)
async def test_one_bad_item_starts_nothing_of_its_batch(api_server, bad, field):
    assert (
        await refusal(api_server.grpc.generate_batch([request("ok", request_id="first"), bad]))
    ).field == field
    assert api_server.engine.streams == []
    await api_server.grpc.generate("ok", request_id="first")


async def test_one_failure_ends_the_rest_of_its_batch(api_server):
    api_server.engine.script = []
    call = asyncio.create_task(api_server.grpc.generate_batch([request("a"), request("b")]))
    (await api_server.engine.stream(1)).end(RequestError(StatusCode.UNAVAILABLE, "no worker is left"))
    assert (await refusal(call)).message == "no worker is left"
    assert api_server.engine.streams[0].closed


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 1


BAD = [
    (GenerateRequest(), "text", "empty"),
    (GenerateRequest(text="a", token_ids=[1]), "token_ids", "one of"),
    (request([49152]), "token_ids", "49151"),
    (request([-1]), "token_ids", "-1"),
    (request([5] * 4096), "token_ids", "4096"),
    (request("a" * (limits.TEXT_CHARACTERS + 1)), "text", str(limits.TEXT_CHARACTERS)),
    (request("a", max_tokens=-1), "max_tokens", "from 0"),
    (request("a", max_tokens=2, min_tokens=3), "min_tokens", "max_tokens"),
    (request("a", min_tokens=5000), "min_tokens", "4095"),
    (request("a", temperature=math.nan), "temperature", "nan"),
    (request("a", temperature=1e39), "temperature", "100"),
    (request("a", temperature=1e-60), "temperature", "1e-37"),
    (request("a", top_p=0), "top_p", "to 1"),
    (request("a", min_p=-math.inf), "min_p", "0 to 1"),
    (request("a", top_k=-2), "top_k", "-1"),
    (request("a", repetition_penalty=0), "repetition_penalty", "0.01"),
    (request("a", presence_penalty=3), "presence_penalty", "-2 to 2"),
    (request("a", priority=1001), "priority", "1000"),
    (request("a", stop=[""]), "stop", "from 1"),
    (request("a", stop=["x" * 1025]), "stop", "1024"),
    (request("a", stop=["x"] * 65), "stop", "64"),
    (request("a", stop_token_ids=[10**6]), "stop_token_ids", "49151"),
    (request("a", cache_salt="s" * 1025), "cache_salt", "1024"),
    (request("a", request_id="a\nb"), "request_id", "ASCII"),
    (request("a", continue_final_message=True), "continue_final_message", "chat"),
    (request([1], add_special_tokens=True), "add_special_tokens", "token ids"),
    (request(CHAT, add_generation_prompt=True, continue_final_message=True), "continue_final_message", "go"),
    (request(CHAT, chat_template_kwargs={"chat_template": "x"}), "chat_template_kwargs", "chat_template"),
    (request(CHAT, chat_template_kwargs=nested(limits.JSON_DEPTH)), "chat_template_kwargs", "32"),
]


async def test_bad_requests_are_refused_by_field_before_the_engine(api_server):
    from_a_newer_client = GenerateRequest.FromString(request("a").SerializeToString() + b"\xf8\x07\x01")
    for bad, field, words in BAD:
        error = await refusal(api_server.grpc.generate_batch([bad]))
        assert (error.code, error.field) == (StatusCode.INVALID_ARGUMENT, f"requests[0].{field}")
        assert error.message.startswith(error.field) and words in error.message
    assert "127" in (await refusal(api_server.grpc.generate_batch([from_a_newer_client]))).message
    assert (await refusal(api_server.grpc.generate("a", model="other"))).code == StatusCode.NOT_FOUND
    for size in (0, limits.BATCH_SIZE + 1):
        assert (await refusal(api_server.grpc.generate_batch([request("a")] * size))).field == "requests"
    for tokens in ([-1], [5] * (limits.TEXT_TOKENS + 1)):
        assert (await refusal(api_server.grpc.detokenize(tokens))).field == "token_ids"
    assert (
        str(limits.BODY_BYTES) in (await refusal(api_server.grpc.generate("a" * limits.BODY_BYTES))).message
    )
    assert api_server.engine.streams == []


async def test_abort_returns_what_there_is_and_frees_the_id(api_server):
    api_server.engine.script = ids("So far ST")
    call = asyncio.create_task(api_server.grpc.generate("Hi", request_id="mine", stop="STOP"))
    stream = await api_server.engine.stream()
    stream.cached_tokens, stream.retractions = 1, 2
    assert (
        await refusal(api_server.grpc.generate("Hi", request_id="mine"))
    ).code == StatusCode.ALREADY_EXISTS
    assert not stream.closed
    assert await api_server.grpc.abort("mine")
    answer = await call
    assert (answer.text, answer.finish_reason) == ("So far ST", "abort")
    assert (answer.cached_tokens, answer.retractions) == (1, 2)
    assert not await api_server.grpc.abort("mine")
    await api_server.grpc.generate("Hi", request_id="mine", max_tokens=1)


async def test_a_stop_string_ends_the_engine_request_and_the_counts_at_its_token(api_server):
    api_server.engine.script = []
    call = asyncio.create_task(api_server.grpc.generate("Hi", stop="two th"))
    stream = await api_server.engine.stream()
    stream.feed(ids("one two three four five"))
    answer = await call
    assert (answer.text, answer.token_ids, answer.completion_tokens) == ("one ", ids("one two three"), 3)
    assert answer.finish_reason == "stop" and stream.closed


async def test_a_deadline_or_a_cancelled_stream_closes_the_engine_request(api_server):
    api_server.engine.script = [100]
    await api_server.grpc.model_info()
    assert (await refusal(api_server.grpc.generate("Hi", timeout=0.3))).code == StatusCode.DEADLINE_EXCEEDED
    deltas = api_server.grpc.stream("Hi")
    await anext(deltas)
    await deltas.aclose()
    await until(lambda: [stream.closed for stream in api_server.engine.streams] == [True, True])


async def test_an_engine_error_follows_the_tokens_that_came(api_server):
    api_server.engine.script = [
        *ids("one"),
        RequestError(StatusCode.RESOURCE_EXHAUSTED, "full", retry_after=1.5),
    ]
    deltas = api_server.grpc.stream("Hi")
    assert (await anext(deltas)).text == "one"
    error = await refusal(anext(deltas))
    assert (error.code, error.message, error.retry_after) == (StatusCode.RESOURCE_EXHAUSTED, "full", 1.5)


async def test_reflection_describes_the_public_services(api_server):
    def reflect():
        with grpc.insecure_channel(api_server.address) as channel:
            database = ProtoReflectionDescriptorDatabase(channel)
            return list(database.get_services()), database.FindFileContainingSymbol("kvbaton.v1.Inference")

    services, file = await asyncio.to_thread(reflect)
    assert {"kvbaton.v1.Inference", "kvbaton.v1.Admin", "grpc.health.v1.Health"} <= set(services)
    assert "GenerateStream" in [method.name for method in file.service[0].method]
