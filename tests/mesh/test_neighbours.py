"""One call beside others: large batches queue fairly and share what they send; poison requests are isolated."""

import asyncio
import gc
import tracemalloc
from contextlib import suppress
from functools import partial

import pytest
from grpc import StatusCode

from benchmarks.neighbours.sender import Sender
from kvbaton.client import request
from kvbaton.errors import RequestError
from kvbaton.sampling_params import SamplingParams
from kvbaton.tokenizer.dispatch import sample_group
from kvbaton.tokenizer.protocol.request import Chat, Options, Request
from kvbaton.v1.inference_pb2 import GenerateRequest
from kvbaton.worker.server.connections import Connection
from tests.mesh.features import SCHEMA, picture
from tests.mesh.rig import eventually

POISON = [6, 6, 6]


def tasks_of(parts):
    return parts.connections.tasks


async def kill_whoever_runs_the_poison(rig, victims):
    """Notes the prompts that each victim had."""
    while True:
        await asyncio.sleep(0.002)
        for name, parts in list(rig.workers.items()):
            prompts = [
                each.sequence.tokens[: each.sequence.request.prompt_length] for each in tasks_of(parts)
            ]
            if POISON in prompts and not all(each.sequence.transfer.receiving for each in tasks_of(parts)):
                victims.append(prompts)
                await rig.kill(name)
                await rig.add(f"{name}-{len(victims)}", delay=0.02)


@pytest.mark.parametrize("workers", [["u1"], ["u1", "u2", "u3"], ["p1", "d1"]])
async def test_a_request_that_kills_workers_meets_the_third_alone_and_no_other_is_lost(rig, workers):
    await rig.start(*workers, delay=0.02)
    others, victims = await rig.read_all([rig.submit(10, 60) for _ in range(4)], 2), []
    killer = asyncio.create_task(kill_whoever_runs_the_poison(rig, victims))
    with pytest.raises(RequestError, match="even alone") as caught:
        await rig.read(rig.submit(POISON, 50))
    assert caught.value.code == StatusCode.INVALID_ARGUMENT  # so that clients do not send it again
    await rig.read_all(others)
    killer.cancel()
    assert len(victims) == 3 and victims[2] == [POISON]
    await rig.assert_clean()


async def test_streams_that_lose_two_workers_in_a_row_are_tried_alone_and_then_go_on_together(rig):
    await rig.start("u1", delay=0.002)
    streams = await rig.read_all([rig.submit(10, 200) for _ in range(3)], 2)
    await rig.kill("u1")
    second = await rig.add("u2")
    second.model.gate.clear()
    await eventually(lambda: len(tasks_of(second)) == 3)
    await rig.kill("u2")
    third, seen = await rig.add("u3", delay=0.005), set()
    reading = asyncio.ensure_future(rig.read_all(streams))
    while not reading.done():
        seen.add(tuple(task.start.isolated for task in tasks_of(third)))
        await asyncio.sleep(0.002)
    await reading
    assert {(True,), (False,) * 3} <= seen and all(len(each) == 1 for each in seen if any(each))
    await rig.assert_clean()


async def test_a_small_request_passes_wide_calls_that_fill_the_fleet(real, checkpoints):
    await real.serve(checkpoints / "text", "p1", "d1", max_running=32, kv_tokens=2**16)
    real.workers["d1"].model.delay = 0.01
    batch = [
        asyncio.create_task(real.client.generate("Hi", n=64, max_tokens=2000, ignore_eos=True))
        for _ in range(4)
    ]
    await eventually(lambda: len(tasks_of(real.workers["d1"])) >= 30)
    assert (await real.client.generate("Hi", max_tokens=2, ignore_eos=True)).completion_tokens == 2
    assert max(len(task.sequence.tokens) for task in tasks_of(real.workers["d1"])) < 1000
    for call in batch:
        call.cancel()
    await eventually(lambda: not real.dispatcher._request_streams)


async def test_a_prompt_that_waits_for_its_handoff_is_not_reported_as_a_stream(rig):
    await rig.start("p1", "d1")
    prefill, decode = rig.workers["p1"], rig.workers["d1"]
    decode.model.landing_gate.clear()
    decode.model.gate.clear()
    stream = await rig.read(rig.submit(10, 20), 1)
    load = prefill.report().load
    assert (load.running, load.streams, load.stream_tokens) == (1, 0, 0)
    decode.model.landing_gate.set()
    await eventually(lambda: decode.report().load.streams == 1)
    decode.model.gate.set()
    await rig.read(stream)


@pytest.fixture
def commands(monkeypatch):
    """Every message that a worker has been sent."""
    messages, handle = [], Connection.handle
    monkeypatch.setattr(
        Connection, "handle", lambda self, message: messages.append(message) or handle(self, message)
    )
    return messages


async def assert_forgotten(rig):
    connections = [each for parts in rig.workers.values() for each in parts.connections.open]
    await eventually(lambda: not any(len(each.shared_inputs) for each in connections))
    assert not rig.dispatcher._context.parts


async def test_a_batch_sends_its_schema_and_bias_once_to_each_worker(real, checkpoints, commands):
    await real.serve(checkpoints / "text", "p1", "d1")
    options = {"json_schema": SCHEMA, "logit_bias": {70: 3}, "max_tokens": 12}
    alone = [await real.client.generate(f"{number}", seed=number, **options) for number in range(12)]
    commands.clear()
    batch = await real.client.generate_batch([request(f"{each}", seed=each, **options) for each in range(12)])
    assert [answer.text for answer in batch] == [answer.text for answer in alone]
    choices = [
        SamplingParams.decode(each.sampling_params)
        for message in commands
        for each in (*message.parts, *(o.start for o in message.commands))
    ]
    assert (
        sum(bool(each.grammar_source) for each in choices)
        == sum(bool(each.logit_bias) for each in choices)
        == 2
    )
    await assert_forgotten(real)


async def test_samples_send_their_prompt_and_images_once_to_each_worker(real, checkpoints, commands):
    await real.serve(checkpoints / "vision", "p1", "d1")
    chat = [{"role": "user", "content": [{"type": "image", "image": picture(1)}]}]
    alone = await real.client.generate(chat, seed=9, max_tokens=6)
    tiles = sum(len(order.start.mm_inputs) for message in commands for order in message.commands)
    commands.clear()
    first = await real.client.generate(chat, seed=0, n=10, max_tokens=6)
    assert first.more_samples[-1].token_ids == alone.token_ids
    carriers = [
        each for message in commands for each in (*message.parts, *(o.start for o in message.commands))
    ]
    assert sum(len(each.mm_inputs) for each in carriers) == tiles > 2
    assert sum(len(each.token_ids) for each in carriers) == 2 * first.prompt_tokens
    await assert_forgotten(real)


async def test_a_caller_who_does_not_read_keeps_no_images_in_memory(real, checkpoints, monkeypatch):
    monkeypatch.setattr("kvbaton.tokenizer.admission.budget._SMALL_BULK_BYTES", 0)
    await real.serve(checkpoints / "vision", "p1", "d1")
    frontend, chat = (
        real._api_servers[0].server._frontend,
        [{"role": "user", "content": [{"type": "image", "image": picture(1)}]}],
    )
    unread = Request(Chat(chat), Options(n=2, max_tokens=5))
    async with frontend.budget.account() as account, frontend.generate([unread], {}, account) as call:
        whole = frontend.budget.capacity // 2
        assert frontend.budget.bulk.free < whole
        await eventually(lambda: frontend.budget.bulk.free == whole)
        assert not call.processors[0]._stream.request.mm_inputs
        assert all(answer.token_ids for answer in await call.collect())


async def test_workers_are_ready_for_grammars_before_the_first_one_comes(real, checkpoints, monkeypatch):
    await real.serve(checkpoints / "text", "p1", "d1")
    monkeypatch.setattr("kvbaton.worker.structured_output.grammar.LLTokenizer", None)
    assert (await real.client.generate("Hi", regex="yes")).text == "yes"


async def test_samples_of_a_long_prompt_start_in_waves(real, checkpoints, commands, monkeypatch):
    await real.serve(checkpoints / "text", "p1", "d1")
    ask = partial(
        real.client.generate, [5] * 100, seed=0, n=9, max_tokens=4, logprobs=0, prompt_logprobs_from=90
    )
    at_once = await ask()
    monkeypatch.setattr(sample_group, "WAVE_TOKENS", 300)
    commands.clear()
    in_waves = await ask()
    assert max(sum(order.HasField("start") for order in message.commands) for message in commands) == 3
    assert [each.token_ids for each in in_waves.more_samples] == [
        each.token_ids for each in at_once.more_samples
    ]
    assert all(each.prompt_logprobs == in_waves.prompt_logprobs for each in in_waves.more_samples)


async def test_a_call_that_has_ended_holds_no_memory_until_the_next_collection(real, checkpoints):
    """The budget counts it as free at once, so no cycle of references may keep it."""
    await real.serve(checkpoints / "text", "p1", "d1")
    sender, label = Sender(real.url, real.address), "a" * 2**22
    chat = [{"role": "user", "content": "Hi", "reasoning_content": ""}]

    def message(**fields):
        return GenerateRequest(
            messages=chat, chat_template_kwargs={"a": label[: 2**19]}, max_tokens=4, **fields
        )

    async def given_up(call):
        with suppress(TimeoutError):
            await asyncio.wait_for(call, 0.3)

    sends = {
        "served": lambda: sender.complete("Hi", user=label),
        "streamed": lambda: sender.complete("Hi", user=label, n=2, stream=True, logprobs=1),
        "unknown field": lambda: sender.complete("Hi", other=label),
        "refused late": lambda: sender.complete("a" * 3000, user=label),
        "bad grammar": lambda: sender.complete("Hi", user=label, regex="("),
        "too large": lambda: sender.complete("Hi", user=label * 5),
        "cancelled": lambda: given_up(
            sender.complete("Hi", user=label, n=2, max_tokens=2000, ignore_eos=True)
        ),
        "stalled": lambda: sender.stall("http", 2**22, 0.2),
        "gRPC": lambda: sender.call("Generate", message(n=2)),
        "gRPC refused": lambda: sender.call("Generate", message(top_p=7)),
    }
    await sender.complete("Hi", regex="a")
    gc.disable()
    tracemalloc.start()
    try:
        for name, send in sends.items():
            await send()
            await asyncio.sleep(0.05)
            await eventually(lambda: not real.dispatcher._request_streams)
            large = [each for each in tracemalloc.take_snapshot().traces if each.size >= 2**16]
            assert not large, name
    finally:
        tracemalloc.stop()
        gc.enable()
        await sender.close()
