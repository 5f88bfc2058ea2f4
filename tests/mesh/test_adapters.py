import asyncio
import shutil

import pytest
import torch
from grpc import StatusCode
from peft import PeftModel
from transformers import AutoModelForCausalLM

from kvbaton.client import request
from testing.oracle import greedy
from tests.mesh.rig import eventually
from tests.mesh.test_requests import GREEDY, PROMPT, refusal
from tests.tiny_models import save_tiny_adapter, save_tiny_model, save_tiny_tokenizer
from tests.worker.models.test_families import MODELS


@pytest.fixture
async def mesh(real, checkpoints, tmp_path):
    return await real.serve(
        checkpoints / "text",
        "p1",
        "d1",
        max_adapters=2,
        max_adapter_rank=8,
        load_roots=f"{checkpoints}, {tmp_path}",
    )


def by_peft(checkpoints, name, count):
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(checkpoints / "text"), checkpoints / name
    )
    tokens = model.generate(torch.tensor([PROMPT]), max_new_tokens=count, do_sample=False, eos_token_id=None)
    return tokens[0, len(PROMPT) :].tolist()


async def test_adapters_share_a_batch_and_no_cached_page(mesh, checkpoints):
    for name in "ab":
        await mesh.client.load_adapter(name, checkpoints / name)
    assert [card.id async for card in mesh.http.models.list()] == ["tiny", "a", "b"]
    await mesh.client.generate(PROMPT, max_tokens=2)
    answers = await mesh.client.generate_batch(
        request(PROMPT, model=name, max_tokens=12, **GREEDY) for name in ("a", "b", "")
    )
    expected = [
        by_peft(checkpoints, "a", 12),
        by_peft(checkpoints, "b", 12),
        greedy(str(checkpoints / "text"), PROMPT, 12),
    ]
    assert [list(answer.token_ids) for answer in answers] == expected
    assert [answer.cached_tokens for answer in answers] == [0, 0, 144]

    await mesh.client.unload_adapter("a")
    await mesh.client.load_adapter("a", checkpoints / "b")
    answer = await mesh.client.generate(PROMPT, model="a", max_tokens=12, **GREEDY)
    assert (list(answer.token_ids), answer.cached_tokens) == (expected[1], 0)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_moe"])
async def test_an_all_linear_adapter_matches_peft_through_disaggregation(real, tmp_path, family):
    model = save_tiny_model(tmp_path / "model", MODELS[family][0], **MODELS[family][1])
    save_tiny_tokenizer(tmp_path / "model")
    adapted = save_tiny_adapter(tmp_path / "a", model, 1, target_modules="all-linear")
    mesh = await real.serve(tmp_path / "model", "p1", "d1", max_adapters=1, load_roots=str(tmp_path))
    await mesh.client.load_adapter("a", tmp_path / "a")
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    answers = await mesh.client.generate_batch(request(PROMPT, model=name, **options) for name in ("a", ""))
    for oracle, answer in zip((adapted, model), answers, strict=True):
        with torch.no_grad():
            logits = oracle(torch.tensor([[*PROMPT, *answer.token_ids[:-1]]])).logits[0, len(PROMPT) - 1 :]
        best = logits.log_softmax(1).max(1)
        assert list(answer.token_ids) == best.indices.tolist()
        assert [each.token.logprob for each in answer.logprobs] == pytest.approx(
            best.values.tolist(), abs=1e-3
        )
    assert mesh.workers["p1"].model.computed_tokens == 2 * len(PROMPT)
    assert 0 < mesh.workers["d1"].model.computed_tokens < len(PROMPT)


async def test_another_tokenizer_lists_an_adapter_as_soon_as_it_is_loaded(mesh, checkpoints):
    other = await mesh.add_api_server()
    await mesh.client.load_adapter("a", checkpoints / "a")
    assert [card.id async for card in other.http.models.list()] == ["tiny", "a"]
    await mesh.client.load_adapter("b", checkpoints / "b")
    assert list((await other.client.model_info()).adapters) == ["a", "b"]


async def test_unloading_waits_for_a_request_even_through_a_failover_to_a_new_worker(mesh, checkpoints):
    await mesh.client.load_adapter("a", checkpoints / "a")
    other = await mesh.add_api_server()
    mesh.workers["d1"].model.gate.clear()
    running = asyncio.ensure_future(other.client.generate(PROMPT, model="a", max_tokens=12, **GREEDY))
    await eventually(lambda: mesh.workers["d1"].scheduler.in_flight)
    unloading = asyncio.ensure_future(mesh.client.unload_adapter("a"))
    await asyncio.sleep(2.5)
    assert not unloading.done()
    assert (await refusal(other.client.generate(PROMPT, model="a"))).code == StatusCode.NOT_FOUND
    assert "being unloaded" in (await refusal(other.client.load_adapter("a", checkpoints / "a"))).message
    heir = await mesh.add("u1")
    await eventually(lambda: mesh.dispatcher.fleet.workers == 3)
    await mesh.kill("d1")
    assert list((await running).token_ids) == by_peft(checkpoints, "a", 12)
    assert heir.model.computed_tokens
    await unloading
    assert not any(worker.adapters for worker in (await mesh.client.status()).workers)


async def test_a_worker_that_cannot_load_an_adapter_gets_only_other_requests(mesh, checkpoints, tmp_path):
    shutil.copytree(checkpoints / "a", tmp_path / "a")
    await mesh.client.load_adapter("a", tmp_path / "a")
    shutil.copytree(checkpoints / "b", tmp_path / "a", dirs_exist_ok=True)
    late = await mesh.add("u1")
    await eventually(lambda: mesh.dispatcher.fleet.workers == 3)
    answers = await mesh.client.generate_batch([request(PROMPT, model="a", max_tokens=6, **GREEDY)] * 8)
    assert {tuple(answer.token_ids) for answer in answers} == {tuple(by_peft(checkpoints, "a", 6))}
    assert late.model.computed_tokens == 0
    assert "u1 lacks the adapters a" in " ".join((await mesh.client.status()).warnings)


async def test_a_bad_adapter_is_named_and_leaves_nothing_behind(mesh, checkpoints, tmp_path):
    save_tiny_adapter(tmp_path / "wide", checkpoints / "text", 3, r=16)
    (tmp_path / "link").symlink_to(tmp_path.parent)
    await mesh.client.load_adapter("a", checkpoints / "a")
    await mesh.client.load_adapter("a", checkpoints / "a")
    for name, source, words in [
        ("a", checkpoints / "b", "belongs to another adapter"),
        ("tiny", checkpoints / "b", "the model's own"),
        ("two\nlines", checkpoints / "b", "name must be"),
        ("c", tmp_path / "wide", "--max-adapter-rank"),
        ("c", checkpoints / "text", "adapter_config.json"),
        ("c", tmp_path / "missing", "is no folder"),
        ("c", tmp_path / "link", "outside --load-roots"),
        ("c", f"{checkpoints}/../elsewhere", "outside --load-roots"),
        ("c", "hf://someone/adapter", "outside --load-roots"),
    ]:
        assert words in (await refusal(mesh.client.load_adapter(name, source))).message
    await mesh.client.load_adapter("b", checkpoints / "b")
    assert "--max-adapters is 2" in (await refusal(mesh.client.load_adapter("c", checkpoints / "b"))).message
    assert (await refusal(mesh.client.unload_adapter("c"))).code == StatusCode.NOT_FOUND
    assert (await mesh.client.model_info()).adapters == ["a", "b"]
