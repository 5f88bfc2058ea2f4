"""The clients go on with their calls when an API server dies, freezes or shuts down."""

import asyncio
from contextlib import asynccontextmanager

import grpc
import pytest
from grpc import StatusCode

from kvbaton.client import AsyncClient, Client, RequestError, _attempts, _replicas, request
from kvbaton.tokenizer.api.grpc import service
from kvbaton.tokenizer.protocol.request import invalid
from kvbaton.v1 import inference_pb2 as pb
from kvbaton.v1.inference_pb2_grpc import InferenceStub
from kvbaton.v1.scheduler_pb2 import Fleet
from testing.served import free_port
from tests.relay import Relay
from tests.tokenizer.api.responses.kit import CITY, agent_model, call, thought
from tests.tokenizer.scripted import CHAT, END, ids, serving, until

TOOLS = [{"name": "weather", "parameters": CITY}]
AGENT = thought("Where 🌍?") + "So STOX 世界." + call("weather", city="Köln") + "Well STOP never"


@asynccontextmanager
async def balanced(first_settings=(), **options):
    """A client that reaches the first of two servers. Its next connection will go to the second."""
    async with (
        serving(agent_model(), **dict(first_settings)) as first,
        serving(agent_model()) as second,
        Relay(first.address) as relay,
        AsyncClient(relay.address, **options) as client,
    ):
        await client.model_info()
        relay.target = second.address
        first.engine.script, second.engine.script = ids("one"), [*ids("one two"), END]
        yield first, second, relay, client


async def error_of(awaitable):
    with pytest.raises(RequestError) as caught:
        await awaitable
    return caught.value


async def texts(chunks):
    return [chunk.text async for chunk in chunks]


def merged(chunks):
    whole = {}
    for chunk in chunks:
        before = whole.setdefault((chunk.index, chunk.sample), pb.GenerateResponse())
        assert not before.finish_reason and (not before.seed or before.seed == chunk.seed)
        text, reasoning = before.text + chunk.text, before.reasoning_content + chunk.reasoning_content
        before.MergeFrom(chunk)
        before.text, before.reasoning_content = text, reasoning
    return whole


async def test_a_batch_that_is_cut_again_and_again_is_the_same(monkeypatch):
    monkeypatch.setattr(_attempts, "_FIRST_PAUSE", 0)
    monkeypatch.setattr(
        _attempts.secrets, "token_hex", lambda size: "k" * 2 * size
    )  # both calls have one key
    script = ids(AGENT)
    batch = [
        request(CHAT, tools=TOOLS, stop="STOP", n=2, logprobs=1, prompt_logprobs_from=0),
        request("Hi", max_tokens=7),
    ]
    async with balanced() as (_, server, relay, client):
        server.engine.script = script
        whole = merged([chunk async for chunk in server.grpc.stream_batch(batch)])
        server.engine.script, chunks = script[:1], []
        relay.cut()
        async for chunk in client.stream_batch(batch):
            chunks.append(chunk)
            if (chunk.index, chunk.sample) == (0, 0):  # each connection gets two tokens further
                server.engine.script = script[: None if chunk.finish_reason else chunk.completion_tokens + 2]
                relay.cut()
        assert len(server.engine.streams) > len(script)
    assert merged(chunks) == whole
    assert (whole[0, 1].stop_string, whole[0, 1].tool_calls[0].name) == ("STOP", "weather")
    assert not any(chunk.resume_token for chunk in chunks)


async def test_the_blocking_client_goes_on_at_its_next_address():
    async with serving() as first, serving() as second:
        first.engine.script, second.engine.script = ids("one"), [*ids("ten two"), END]
        with Client([f"127.0.0.1:{free_port()}", first.address, second.address]) as client:
            chunks = client.stream("Hi")
            head = await asyncio.to_thread(next, chunks)
            whole = asyncio.create_task(asyncio.to_thread(client.generate, "Ho", request_id="mine"))
            seed = (await first.engine.stream(1)).request.seed
            await first.server._grpc.stop(0)
            rest = await asyncio.to_thread(list, chunks)
            assert ((await whole).text, (await whole).seed) == ("ten two", seed)
    assert "".join(chunk.text for chunk in (head, *rest)) == "one two"
    assert (rest[-1].seed, rest[-1].request_id, rest[-1].completion_tokens) == (head.seed, head.request_id, 3)


@pytest.mark.parametrize("same_server", [False, True])
async def test_a_silent_server_is_left(monkeypatch, same_server):
    monkeypatch.setattr(_replicas, "PING_MS", 100)
    monkeypatch.setattr(_replicas, "PING_TIMEOUT_MS", 500)
    async with balanced() as (first, second, relay, client):
        assert (await anext(chunks := client.stream("Hi", request_id="mine"))).text == "one"
        relay.freeze()
        if same_server:  # which still has the request, under its id
            relay.target, first.engine.script = first.address, second.engine.script
        assert "".join(await texts(chunks)) == " two"
        assert first.engine.streams[0].closed or not same_server


async def test_a_server_that_shuts_down_passes_on_new_calls_and_those_that_outlast_it():
    async with balanced({"drain_timeout": 0}) as (first, _, _, client):
        await anext(chunks := client.stream("Hi"))
        first.server._frontend.draining = True
        assert (await client.generate("Hi")).text == "one two"
        await first.server.drain()
        assert "".join(await texts(chunks)) == " two"


async def test_it_waits_for_a_server_that_is_starting_or_full_but_repeats_no_other_error():
    async with balanced() as (_, second, relay, client):
        await anext(chunks := client.stream("Hi"))
        frontend, script = second.server._frontend, second.engine.script
        second.engine.fleet, frontend._fleet_length = Fleet(), 0
        second.engine.script = [
            *ids("one"),
            RequestError(StatusCode.RESOURCE_EXHAUSTED, "full", retry_after=1),
        ]
        relay.cut()
        reading = asyncio.create_task(texts(chunks))
        await until(lambda: len(client._replicas.channels) > 1)  # it was refused
        second.engine.fleet = Fleet(max_length=4096)
        await second.engine.stream()
        second.engine.script = script
        assert "".join(await reading) == " two"
        for code in (StatusCode.UNAVAILABLE, StatusCode.RESOURCE_EXHAUSTED):
            second.engine.script, before = (
                [RequestError(code, "no", retry_after=1)],
                len(second.engine.streams),
            )
            assert (await error_of(client.generate("Hi"))).code == code
            assert len(second.engine.streams) == before + 1


@pytest.mark.parametrize(
    ("options", "timeout", "code", "words"),
    [
        ({"resume_timeout": 0}, None, StatusCode.UNAVAILABLE, ""),
        ({"resume_timeout": 0.1}, None, StatusCode.UNAVAILABLE, "has taken the call over in 0.1 s"),
        ({}, 1, StatusCode.DEADLINE_EXCEEDED, ""),
    ],
)
async def test_the_wait_for_a_server_ends(options, timeout, code, words):
    async with balanced(**options) as (first, _, relay, client):
        chunks = client.stream("Hi", timeout=timeout)
        reading = asyncio.create_task(error_of(texts(chunks)))
        await first.engine.stream()
        relay.target = f"127.0.0.1:{free_port()}"
        relay.cut()
        assert (await reading).code == code and words in (await reading).message


async def test_a_call_that_the_server_cancels_is_repeated_and_one_of_a_closed_client_is_not():
    async with balanced() as (first, _, _, client):
        first.engine.script = [ConnectionResetError()]  # which the server reports as CANCELLED
        whole = asyncio.create_task(client.generate("Hi"))
        await first.engine.stream()
        first.engine.script = [*ids("one"), END]
        assert (await whole).text == "one"
        first.engine.script, blocking = ids("one"), Client(first.address)
        await asyncio.to_thread(next, chunks := blocking.stream("Hi"))
        blocking.close()
        assert (await error_of(asyncio.to_thread(next, chunks))).code == StatusCode.CANCELLED


async def test_a_wrong_address_fails_without_waiting():
    async with AsyncClient(f"127.0.0.1:{free_port()}") as client:
        error = await error_of(client.generate("Hi"))
    assert error.code == StatusCode.UNAVAILABLE and error.message.startswith("failed to connect")


async def test_an_upload_is_not_repeated_but_the_next_call_goes_to_the_next_address():
    async with serving() as server, AsyncClient([f"127.0.0.1:{free_port()}", server.address]) as client:
        codes = [(await error_of(client.load_weights("folder"))).code for _ in range(2)]
    assert codes[0] == StatusCode.UNAVAILABLE != codes[1]  # this server's admin service has no such call


async def test_a_call_that_loses_every_server_is_given_up(monkeypatch):
    monkeypatch.setattr(_attempts, "_RAN_SECONDS", 0)
    async with balanced() as (first, _, relay, client):
        relay.target, whole = first.address, asyncio.create_task(error_of(client.generate("Hi")))
        for attempt in range(5):
            await first.engine.stream(attempt)
            relay.cut()
        assert "cut off 5 times" in (await whole).message


async def test_a_stream_of_an_earlier_release_is_not_resumed(monkeypatch):
    monkeypatch.setattr(service, "identity_of", lambda *_, **__: None)
    async with balanced() as (_, second, relay, client):
        await anext(chunks := client.stream("Hi"))
        relay.cut()
        assert (await error_of(texts(chunks))).code == StatusCode.UNAVAILABLE and not second.engine.streams


async def test_a_server_of_an_earlier_release_is_passed_over_or_named(monkeypatch):
    def released(messages, *_, **__):
        raise invalid("request", "has field number 90, which this server does not know")

    for timeout in (0.5, 60):
        async with balanced(resume_timeout=timeout) as (_, _, relay, client):
            await anext(chunks := client.stream("Hi"))
            with monkeypatch.context() as patch:
                patch.setattr(service, "identity_of", released)
                relay.cut()
                reading = asyncio.create_task(texts(chunks))
                if timeout < 1:
                    assert "a release that cannot resume" in (await error_of(reading)).message
                    continue
                await until(lambda: len(client._replicas.channels) > 1)
            assert "".join(await reading) == " two"


async def test_forged_resumes_are_refused_before_any_worker_sees_them():
    key = [("kvbaton-stream-key", "k" * 32)]
    async with serving() as server, grpc.aio.insecure_channel(server.address) as channel:
        stub, server.engine.script = InferenceStub(channel), ids("one")
        chunk = await stub.GenerateStream(request("Hi"), metadata=key).read()
        good = {"token_ids": chunk.token_ids, "resume_token": chunk.resume_token}

        async def refusal(*samples, text="Hi", metadata=key, method=stub.GenerateStream, age=0, **options):
            message = pb.GenerateRequest(
                text=text, resume={"samples": samples, "age_seconds": age}, **options
            )
            return await method(message, metadata=metadata).code()

        assert {
            await refusal(good, metadata=[]),
            await refusal(good, metadata=[("kvbaton-stream-key", "short")]),
            await refusal(good, good),
            await refusal(good, method=stub.Generate),
            await refusal(good, age=float("nan")),
            await refusal(good | {"resume_token": b""}),
            await refusal(good | {"resume_token": b"\x91" * 2**20}),
            await refusal(good | {"token_ids": [-1]}),
            await refusal(good | {"token_ids": [5] * 2_300_000}),
        } == {StatusCode.INVALID_ARGUMENT}
        assert {
            await refusal(good, text="Ho"),
            await refusal(good, max_tokens=0),
            await refusal(good, metadata=[("kvbaton-stream-key", "x" * 32)]),
            await refusal(good, metadata=[*key, ("authorization", "Bearer theirs")]),
            await refusal(good | {"token_ids": [5]}),
            await refusal(good | {"token_ids": [5] * 5000}),
        } == {StatusCode.FAILED_PRECONDITION}
        assert len(server.engine.streams) == 1
