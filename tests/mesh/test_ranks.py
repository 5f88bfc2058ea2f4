"""Workers of several processes, on gloo, against one rank."""

import asyncio
import os
import sys

import pytest
import torch
from grpc import StatusCode
from safetensors.torch import load_file

from kvbaton import trainer
from kvbaton.client import Client, request
from kvbaton.errors import StartupError
from kvbaton.tokenizer.dispatch.request_stream import FAILOVERS, MIGRATIONS
from testing.oracle import greedy
from tests.mesh.rig import eventually
from tests.mesh.test_families import check
from tests.mesh.test_features import Run
from tests.mesh.test_requests import GREEDY, PROMPT, refusal
from tests.tiny_fp8 import save_fp8
from tests.worker.distributed.test_partition import FAMILIES
from tests.worker.runner.driving import random_tokens

SCORED = {"logprobs": 0, "logprob_token_ids": range(0, 320, 5)} | GREEDY


async def replace(real, old, new, **options):
    await real.add(new, **options)
    await eventually(lambda: real.dispatcher.fleet.workers == 3)
    await real.drain(old)
    await eventually(lambda: real.dispatcher.fleet.workers == 2)


@pytest.mark.slow
async def test_output_equals_one_ranks_for_every_pair_of_sizes(real, tmp_path):
    model, failovers = FAMILIES["gemma3"](tmp_path), FAILOVERS._value.get()
    await real.serve(
        tmp_path, "p1", "d1", api_server={"skip_tokenizer": True}, transport="auto", chunk_tokens=37
    )
    prompts = [random_tokens(length, length) for length in (1, 16, 45, 150)]

    async def answers(decode):
        await real.client.flush_cache()
        received, decode.model.computed_tokens = decode.report().load.pages_received, 0
        sampled = [request(prompt, max_tokens=9, seed=1, ignore_eos=True) for prompt in prompts]
        found = await real.client.generate_batch(
            [request(each, max_tokens=9, **SCORED) for each in prompts] + sampled
        )
        for prompt, answer in zip(prompts, found, strict=False):
            check(model, prompt, answer)
        assert decode.report().load.pages_received > received and decode.model.computed_tokens == 8 * 8
        return [answer.token_ids for answer in found]

    expected = await answers(real.workers["d1"])
    await replace(real, "p1", "p2", tp=2)
    assert await answers(real.workers["d1"]) == expected

    real.workers["d1"].model.gate.clear()
    migrations, moving = MIGRATIONS._value.get(), real.client.generate(prompts[3], max_tokens=40, **SCORED)
    moving = asyncio.ensure_future(moving)
    await eventually(lambda: real.workers["d1"].scheduler.in_flight)
    decode = await real.add("d2", tp=2)
    await eventually(lambda: real.dispatcher.fleet.workers == 3)
    real.workers["d1"].model.delay = 0.1
    real.workers["d1"].model.gate.set()
    await real.drain("d1")
    check(model, prompts[3], await moving)
    await eventually(lambda: MIGRATIONS._value.get() == migrations + 1)

    for old, new, options in (
        ("p2", "p3", {}),
        ("p3", "p4", {"tp": 4}),
        ("p4", "p5", {"pp": 2, "transport": "grpc"}),
    ):
        await replace(real, old, new, **options)
        assert await answers(decode) == expected, new
        assert (decode.report().transport == "grpc") == (new == "p5")
    assert real.workers["p5"].model.most_in_flight == 3

    await real.drain("d2")  # the stages now decode too
    await eventually(lambda: real.dispatcher.fleet.workers == 1)
    check(model, prompts[2], await real.client.generate(prompts[2], max_tokens=9, **SCORED))
    assert FAILOVERS._value.get() == failovers


@pytest.mark.slow
async def test_data_parallel_attention_with_an_idle_rank(real, tmp_path):
    model = FAMILIES["deepseek_v3"](tmp_path)
    await real.serve(
        tmp_path,
        "p1",
        "d1",
        api_server={"skip_tokenizer": True},
        transport="auto",
        dp=2,
        speculate="ngram",
        speculate_backoff=False,
    )
    decode, prompt = real.workers["d1"], random_tokens(100)
    check(model, prompt, await real.client.generate(prompt, max_tokens=9, data_parallel_rank=1, **SCORED))
    await eventually(lambda: [bool(each.cached) for each in decode.caches] == [False, True])
    again = await real.client.generate(prompt, max_tokens=9, **SCORED)  # it is placed where its prefix is
    assert again.cached_tokens == 96 and not decode.caches[0].cached

    prompts = [random_tokens(5 + 30 * index, index + 1) for index in range(6)]
    answers = await real.client.generate_batch(request(each, max_tokens=20, **SCORED) for each in prompts)
    for prompt, answer in zip(prompts, answers, strict=True):
        check(model, prompt, answer)
    await eventually(lambda: decode.clean and all(each.cached for each in decode.caches))
    together = list(zip(*[iter(real.workers["d1"].model.steps)] * 2, strict=True))
    assert any(not a.rows and b.rows for a, b in together) and any(a.rows and b.rows for a, b in together)
    error = await refusal(real.client.generate(prompt, data_parallel_rank=2))
    assert (error.code, error.message) == (
        StatusCode.INVALID_ARGUMENT,
        "data_parallel_rank must be below 2, the dp size of d1",
    )


@pytest.mark.slow
async def test_features_weights_and_memory_work_across_ranks(real, checkpoints, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))  # for the installed processors
    options = {"max_adapters": 2, "load_roots": str(checkpoints), "pooling": "mean", "transport": "auto"}
    await real.serve(checkpoints / "text", "p1", "d1", api_server={"hidden_states": True}, **options)
    session = {"session_id": await real.client.open_session()}
    session["parent_turn"] = (await real.client.generate(PROMPT, max_tokens=5, **session)).turn_id
    for name in "ab":
        await real.client.load_adapter(name, checkpoints / name)
    calm = await Run(real, "text", session, "").end()
    await replace(real, "p1", "p2", tp=2, pp=2)
    await replace(real, "d1", "d2", tp=2)
    (await Run(real, "text", session, "again").end()).assert_equals(calm)

    async def says_as(name):
        before = real.workers["d2"].report().load.pages_received
        answer = await real.client.generate(PROMPT, max_tokens=8, **GREEDY)
        assert list(answer.token_ids) == greedy(str(checkpoints / name), PROMPT, 8)
        assert real.workers["d2"].report().load.pages_received > before

    tensors = load_file(checkpoints / "retrained" / "model.safetensors")
    with Client(real.address) as client:
        await asyncio.to_thread(trainer.broadcast_weights, client, tensors, host="127.0.0.1", version="1")
        await says_as("retrained")
        for name in ("lm_head.weight", "model.layers.1.mlp.down_proj.weight", "model.norm.weight"):
            assert torch.equal(
                await asyncio.to_thread(trainer.read_weight, client, name, worker="p2"), tensors[name]
            )
    await replace(real, "p2", "p3")  # it has no other source of those weights than the ranks of its peers
    await says_as("retrained")
    await real.client.release_memory()
    await real.client.load_weights(checkpoints / "text", version="2")
    await real.client.resume_memory()
    await says_as("text")


async def test_a_ranks_refusal_ends_start_up(real, checkpoints):
    with pytest.raises(StartupError, match="sizes that do: 1, 2, 4"):
        await real.serve(checkpoints / "text", "u1", tp=3)


@pytest.mark.slow
async def test_fp8_weights_and_pages_cross_between_sizes(real, tmp_path):
    FAMILIES["gemma3"](tmp_path / "float")
    folder, prompt = save_fp8(tmp_path / "float", tmp_path / "fp8", "channels"), random_tokens(70)
    await real.serve(folder, "u1", api_server={"skip_tokenizer": True}, transport="auto", kv_dtype="fp8")
    expected = (await real.client.generate(prompt, max_tokens=12, **GREEDY)).token_ids
    decode, _ = await real.add("d1"), await real.add("p1", tp=2)
    await eventually(lambda: real.dispatcher.fleet.workers == 3)
    await real.drain("u1")
    await eventually(lambda: real.dispatcher.fleet.workers == 2)
    assert (await real.client.generate(prompt, max_tokens=12, **GREEDY)).token_ids == expected
    assert decode.report().load.pages_received and decode.model.computed_tokens == 11

    name = "model.layers.1.mlp.down_proj.weight"
    with Client(real.address) as client:
        await asyncio.to_thread(trainer.send_weights, client, {name: torch.randn(64, 112)}, version="1")
        for each in (name, f"{name}_scale"):
            one, two = [
                await asyncio.to_thread(trainer.read_weight, client, each, worker=at) for at in ("d1", "p1")
            ]
            assert torch.equal(one.float(), two.float())
