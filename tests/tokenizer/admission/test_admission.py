"""One call cannot take the API server's memory or time from the others."""

import asyncio
import gzip
import json
import logging
import random
import zlib

import grpc
import pytest
from grpc import StatusCode

from benchmarks.neighbours.sender import Sender
from kvbaton.client import RequestError, request
from kvbaton.tokenizer.admission import budget
from kvbaton.tokenizer.admission.budget import Budget
from kvbaton.tokenizer.admission.semaphore import WeightedSemaphore
from kvbaton.tokenizer.admission.shape import Shape
from kvbaton.tokenizer.api.grpc import exchange as grpc_exchange
from kvbaton.tokenizer.api.http import exchange
from kvbaton.tokenizer.protocol import limits
from kvbaton.tokenizer.structured_output.compiler import GrammarCompiler
from kvbaton.tokenizer.tokenization.tokenizer import Vocabulary
from kvbaton.v1 import inference_pb2 as pb
from tests.tokenizer.scripted import ANSWER, END, serving, until, without_ids

COMPLETIONS = "/v1/completions"
MIB = 2**20


@pytest.fixture
async def sender(api_server):
    sender = Sender(api_server.url, api_server.address)
    yield sender
    await sender.close()


def budget_of(api_server):
    return api_server.server._frontend.budget


async def assert_all_given_back(api_server):
    whole = budget_of(api_server)
    await until(lambda: (whole.used, whole.bulk.free) == (0, whole.capacity // 2))


@pytest.mark.parametrize("seed", range(10))
async def test_a_semaphore_is_never_overdrawn_and_loses_nothing_to_cancellation(seed):
    chance, semaphore, held = random.Random(seed), WeightedSemaphore(10, lifo_after=seed % 2), []

    async def use(amount):
        await semaphore.acquire(amount)
        held.append(amount)
        try:
            assert sum(held) <= 10
            await asyncio.sleep(0)
        finally:
            held.remove(amount)
            semaphore.release(amount)

    tasks = [asyncio.create_task(use(chance.randint(1, 10))) for _ in range(60)]
    for task in chance.sample(tasks, 30):
        await asyncio.sleep(0)
        task.cancel()
    results = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 5)
    assert all(result is None or isinstance(result, asyncio.CancelledError) for result in results)
    assert (semaphore.free, semaphore.contended) == (10, False)


async def test_long_work_on_the_event_loop_gives_way():
    iterations = 0

    async def bystander():
        nonlocal iterations
        while True:
            iterations += 1
            await asyncio.sleep(0)

    task = asyncio.create_task(bystander())
    async with Budget(MIB).account() as account:
        seen = [iterations async for _ in account.sliced(sum(range(10**6)) for _ in range(5))]
    task.cancel()
    assert len(set(seen)) == 5


def test_a_shape_counts_what_the_parsers_make():
    value = {"a": ['"[{,:\\', [1, 2], {"b": "\\"}], "padding": ",:[{" * 200_000}
    (shape := Shape("it")).add_json(json.dumps(value).encode())
    assert (shape.containers, shape.fields, shape.values) == (4, 3, 4)
    message = pb.GenerateRequest(token_ids=[1, 300, 70_000], messages=[{"role": "a"}] * 2, logit_bias={1: 2})
    (shape := Shape("it")).add_message(message.SerializeToString(), message.DESCRIPTOR)
    assert (shape.containers, shape.fields, shape.values) == (2, 6, 3)


async def test_input_that_would_swell_is_refused_before_it_is_parsed(api_server, sender):
    swollen = b"[" + b"[]," * limits.CONTAINERS + b"0]"
    tool = pb.GenerateRequest(messages=[{"role": "user"}], tools=[{"name": "f", "parameters": swollen}])
    for send, words in (
        (sender.call("GenerateBatch", b"\n\0" * 8_000_000), "100000"),
        (sender.call("Generate", pb.GenerateRequest(token_ids=bytes(limits.VALUES + 1))), "2200000"),
        (sender.call("Generate", b"b\0" * (limits.FIELDS + 1)), "400000"),
        (sender.call("Generate", tool), "100000"),
        (sender.post(COMPLETIONS, b'{"prompt": [' + b"0," * limits.VALUES + b"0, 0]}"), "2200000"),
        (
            sender.post(COMPLETIONS, (b'{"a": "\\"", "b": ' + swollen + b"}").decode().encode("utf-16")),
            "100000",
        ),
    ):
        assert await send in ("400", "INVALID_ARGUMENT") and words in sender.last_error
    await assert_all_given_back(api_server)


async def test_a_body_is_inflated_only_behind_the_key_and_only_up_to_the_limit(monkeypatch):
    inflaters, make = [], zlib.decompressobj
    monkeypatch.setattr(
        zlib, "decompressobj", lambda *given, **more: inflaters.append(1) or make(*given, **more)
    )
    body, packed = gzip.compress(b'{"prompt": "Hi"}'), {"Content-Encoding": "gzip"}
    async with serving(api_key="key") as api_server:
        async with api_server.http.get("/health", data=body, headers=packed) as response:
            assert response.status == 200
        assert (await api_server.post(COMPLETIONS, body, headers=packed))[0] == 401
        assert not inflaters
        packed["Authorization"] = "Bearer key"
        for data, status in (
            (body, 200),
            (gzip.compress(b'{"pro') + gzip.compress(b'mpt": "Hi"}'), 200),
            (body[:-9], 400),
            (b"{}", 400),
            (gzip.compress(bytes(17 * MIB)), 413),
        ):
            assert (await api_server.post(COMPLETIONS, data, headers=packed))[0] == status
        assert (await api_server.post(COMPLETIONS, body, headers=packed | {"Content-Encoding": "br"}))[
            0
        ] == 400
        assert (
            await api_server.post(
                COMPLETIONS, {"prompt": "Hi"}, headers=packed | {"Content-Encoding": "UTF-8"}
            )
        )[0] == 200


@pytest.mark.parametrize("method", ["Inference/Generate", "Admin/Status"])
async def test_a_grpc_key_is_checked_before_the_message_has_come(method):
    async with (
        serving(api_key="key", admin_key="key") as api_server,
        grpc.aio.insecure_channel(api_server.address) as channel,
    ):
        call = channel.stream_unary(f"/kvbaton.v1.{method}")(timeout=10)
        assert await call.code() == StatusCode.UNAUTHENTICATED


@pytest.fixture
def impatient(monkeypatch):
    for module in (exchange, grpc_exchange):
        monkeypatch.setattr(module, "STALL_SECONDS", 0.5)


async def test_slow_uploads_that_keep_coming_are_all_served(impatient, api_server):
    data = json.dumps({"prompt": "Hi", "user": "a" * 300_000}).encode()

    async def chunks():
        yield data[:140_000]
        for at in range(140_000, len(data), 16_000):
            await asyncio.sleep(0.1)
            yield data[at : at + 16_000]

    async def upload():
        async with api_server.http.post(COMPLETIONS, data=chunks()) as response:
            return response.status

    assert set(await asyncio.gather(*(upload() for _ in range(40)))) == {200}


async def test_a_slow_grpc_message_is_awaited_while_others_get_through(impatient, api_server, sender):
    slow = [sender._grpc.stream_unary("/kvbaton.v1.Inference/Tokenize")() for _ in range(15)]
    for _ in range(10):
        await asyncio.gather(*(api_server.grpc.tokenize("Hi") for _ in range(20)))
        await asyncio.sleep(0.1)
    for call in slow:
        await call.write(pb.TokenizeRequest(text="Hi").SerializeToString())
        assert await call.code() == StatusCode.OK


async def test_stalled_uploads_give_their_memory_to_others(impatient, api_server, sender):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: here\r\nContent-Length: %d\r\n\r\n" % limits.BODY_BYTES
    connections = [
        await asyncio.open_connection(*api_server.url.removeprefix("http://").split(":")) for _ in range(12)
    ]
    for _, writer in connections:
        writer.write(head + bytes(MIB))
    silent = [sender._grpc.stream_unary("/kvbaton.v1.Inference/Generate")() for _ in range(20)]
    answers = [asyncio.create_task(reader.readline()) for reader, _ in connections]
    codes = [asyncio.create_task(call.code()) for call in silent]
    assert (await next(asyncio.as_completed(answers, timeout=10))).startswith(b"HTTP/1.1 408")
    assert await next(asyncio.as_completed(codes, timeout=10)) == StatusCode.UNAVAILABLE
    assert await sender.complete("Hi", user="a" * MIB) == "200"
    assert (await api_server.grpc.generate("Hi", timeout=10)).text == ANSWER
    for each in (*silent, *answers, *codes):
        each.cancel()
    for _, writer in connections:
        writer.close()


async def test_calls_past_a_limit_are_refused_before_any_costly_work(api_server, sender, monkeypatch):
    monkeypatch.setattr(Vocabulary, "encode", None)
    monkeypatch.setattr(GrammarCompiler, "compile", None)
    with_logprobs = {"echo": True, "logprobs": 128, "n": 128}
    for prompt, fields, words in (
        ([5] * 2000, with_logprobs, "the limit is 256 MiB"),
        (
            "Hi",
            with_logprobs | {"max_tokens": 1000, "min_tokens": 1000, "regex": None},
            "the limit is 256 MiB",
        ),
        ([[5] * 1030] * 2048, {}, "2097152"),
        (["Hi"] * 2047 + [""], {}, "prompt[2047]"),
        (["Hi", "a" * (MIB + 1)], {}, "1048576"),
        (["Hi", [5] * 5000], {}, "4096"),
        ("Hi", {"max_tokens": 5000}, "4096"),
        ("Hi", {"logprobs": 129}, "128"),
        ("Hi", {"regex": "a" * 300_000}, "262144"),
    ):
        assert (
            await sender.complete(prompt, **{"regex": "a+"} | fields) == "400" and words in sender.last_error
        )
    assert api_server.engine.streams == []
    await assert_all_given_back(api_server)


async def test_output_that_may_never_come_is_not_held_against_a_call(api_server, sender):
    api_server.engine.script = [END]
    assert await sender.complete(["Hi"] * 64, n=8, max_tokens=4000, logprobs=1) == "200"
    assert await sender.complete(["Hi"] * 64, n=8, max_tokens=4000, logprobs=1, ignore_eos=True) == "400"


async def test_a_text_far_beyond_the_context_is_not_tokenized_whole(api_server, sender, monkeypatch):
    sizes, encode = [], Vocabulary.encode
    monkeypatch.setattr(
        Vocabulary,
        "encode",
        lambda self, texts, **more: sizes.extend(map(len, texts)) or encode(self, texts, **more),
    )
    assert await sender.complete("🌍" * 10**6) == "400" and "the limit is 4096" in sender.last_error
    assert sum(sizes) < 10**5
    assert await sender.complete(" " * 100_000) == "200"  # few tokens for its length


async def test_a_large_answer_is_the_same_on_every_path(api_server):
    api_server.engine.script, prompt = [200, 201, END], list(range(1000, 1700))
    expected = [None, *range(-1, -703, -1)]
    body = {"prompt": [prompt, prompt], "echo": True, "logprobs": 20, "n": 2}
    async with api_server.http.post(COMPLETIONS, json=body) as response:
        assert response.headers["Transfer-Encoding"] == "chunked"
        choices = (await response.json())["choices"]
    assert [choice["logprobs"]["token_logprobs"] for choice in choices] == [expected] * 4
    async with api_server.http.post(COMPLETIONS, json=body | {"stream": True}) as response:
        stream = without_ids(await response.text())
    events = [json.loads(each[6:])["choices"][0] for each in stream.split("\n\n")[:-2]]
    tops = [top for event in events if event["index"] == 3 for top in event["logprobs"]["top_logprobs"]]
    assert tops == choices[3]["logprobs"]["top_logprobs"] and len(tops[1]) == 21
    batch = await api_server.grpc.generate_batch(
        [request(prompt, logprobs=20, prompt_logprobs_from=0, n=2)] * 2
    )
    for index, first in enumerate(batch):
        for sample, answer in enumerate((first, *first.more_samples)):
            positions = [*answer.prompt_logprobs, *answer.logprobs]
            assert (answer.index, answer.sample, len(first.more_samples)) == (index, sample, 1)
            assert [each.token.token_id for each in positions] == [*prompt, 200, 201, END]
            assert [each.token.logprob for each in positions[1:]] == expected[1:]
    await assert_all_given_back(api_server)


async def test_a_full_budget_refuses_large_calls_and_still_takes_small_ones():
    async with serving(request_memory_mib=16) as api_server:
        api_server.engine.script, large = [], {"prompt": "Hi", "user": "a" * 2 * MIB}
        calls = [asyncio.create_task(api_server.post(COMPLETIONS, large)) for _ in range(3)]
        done, _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        assert done.pop().result()[0] == 429
        await api_server.engine.stream(1)
        api_server.engine.script = [END]
        assert (await api_server.post(COMPLETIONS, {"prompt": "Hi"}))[0] == 200
        status, answer = await api_server.post(COMPLETIONS, large | {"user": "a" * 6 * MIB})
        assert status == 400 and "--request-memory-mib" in answer["error"]["message"]
        for stream in api_server.engine.streams:
            stream.feed([END])
        assert sorted(status for status, _ in await asyncio.gather(*calls)) == [200, 200, 429]
        await assert_all_given_back(api_server)


@pytest.mark.parametrize("api", ["http", "grpc"])
async def test_when_answers_outgrow_the_budget_only_the_largest_call_fails(api):
    async with serving(request_memory_mib=16) as api_server:
        api_server.engine.script = []
        small = asyncio.create_task(api_server.grpc.generate("Hi"))
        await api_server.engine.stream()
        fields = {"logprobs": 128, "n": 8}
        large = asyncio.create_task(
            api_server.post(COMPLETIONS, {"prompt": "Hi"} | fields)
            if api == "http"
            else api_server.grpc.generate("Hi", **fields)
        )
        await api_server.engine.stream(8)
        for stream in api_server.engine.streams[1:]:
            stream.feed([200] * 3000)
        if api == "http":
            assert (await large)[0] == 429
        else:
            with pytest.raises(RequestError, match="held the most"):
                await large
        assert all(stream.closed for stream in api_server.engine.streams[1:])
        api_server.engine.streams[0].feed([200, END])
        assert (await small).finish_reason == "stop"
        await assert_all_given_back(api_server)


async def test_a_stream_that_is_read_holds_no_logprobs():
    async with serving(request_memory_mib=16) as api_server:
        api_server.engine.script = [200]
        deltas = api_server.grpc.stream("Hi", logprobs=128)
        await anext(deltas)
        before = budget_of(api_server).used
        api_server.engine.streams[0].feed([200] * 100)
        await anext(deltas)
        await until(lambda: budget_of(api_server).used - before < 100 * 128)
        await deltas.aclose()


async def test_calls_wait_for_memory_for_their_prompt_logprobs(monkeypatch):
    async with serving(request_memory_mib=32) as api_server:
        api_server.engine.script = []
        options = {"logprobs": 128, "prompt_logprobs_from": 0, "max_tokens": 1, "logprob_text": False}
        calls = [asyncio.create_task(api_server.grpc.generate([5] * 1900, **options)) for _ in range(9)]
        await until(lambda: budget_of(api_server).bulk.contended)
        assert len(api_server.engine.streams) == 8
        api_server.engine.streams[0].feed([200])
        await api_server.engine.stream(8)
        monkeypatch.setattr(budget, "BULK_SECONDS", 0.01)
        with pytest.raises(RequestError, match="try again"):
            await api_server.grpc.generate([5] * 1900, **options)
        for call in calls:
            call.cancel()
        await assert_all_given_back(api_server)


async def test_a_refused_request_is_quoted_to_its_caller_and_not_in_the_log(api_server, sender, caplog):
    caplog.set_level(logging.DEBUG, "kvbaton")
    for fields in ({"ebnf": "root ::= private"}, {"regex": "(private"}, {"logit_bias": {"private": 1}}):
        assert await sender.complete("Hi", **fields) == "400" and "private" in sender.last_error
    assert "ebnf was refused" in caplog.text and "private" not in caplog.text
