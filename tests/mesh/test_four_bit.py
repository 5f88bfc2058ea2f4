"""4-bit weights through disaggregated workers."""

import asyncio

import pytest

from tests.mesh.rig import eventually
from tests.mesh.test_families import ask, check
from tests.mesh.test_ranks import replace
from tests.worker.quantization.test_four_bit import EXPERTS, LLAMA, published
from tests.worker.runner.driving import random_tokens

PROMPT = random_tokens(70)


async def says_as(real, model, cached):
    (answer,) = await real.client.generate_batch([ask(PROMPT, 6)])
    assert answer.cached_tokens == cached
    check(model, PROMPT, answer)


@pytest.mark.parametrize(("layout", "save"), [("awq", LLAMA), ("modelopt", EXPERTS)], ids=["awq", "nvfp4"])
async def test_logprobs_match_cold_on_a_hit_and_after_a_failover(real, tmp_path, layout, save):
    folder, model = published(tmp_path, layout, save)
    await real.serve(folder, "p1", "d1", api_server={"skip_tokenizer": True})
    for cached in (0, 64):
        await says_as(real, model, cached)
    decode = real.workers["d1"]
    assert decode.report().load.pages_received

    decode.model.delay, decode.model.computed_tokens = 0.1, 0
    answering = asyncio.ensure_future(real.client.generate_batch([ask(PROMPT, 100)]))
    await eventually(lambda: decode.model.computed_tokens > 2)
    heir = await real.add("d2")
    await eventually(lambda: real.dispatcher.fleet.workers == 3)
    await real.kill("d1")
    check(model, PROMPT, *await answering)
    assert 0 < heir.model.computed_tokens < 99


@pytest.mark.slow
async def test_an_update_reaches_ranks_that_sleep_and_a_late_peer(real, tmp_path):
    first, _ = published(tmp_path / "first", "gptq act-order")
    second, model = published(tmp_path / "second", "gptq act-order", seed=1)
    options = {"load_roots": str(tmp_path), "transport": "auto"}
    await real.serve(first, "p1", "d1", api_server={"skip_tokenizer": True}, **options)
    await replace(real, "p1", "p2", tp=2)
    await replace(real, "d1", "d2", tp=2)
    await real.client.release_memory()
    await real.client.load_weights(second, version="2")
    await real.client.resume_memory()
    await says_as(real, model, 0)

    (second / "model.safetensors").unlink()  # so the only source of those weights is the ranks of its peers
    await replace(real, "p2", "p3")
    await real.client.flush_cache()
    await says_as(real, model, 0)


@pytest.mark.slow
async def test_a_real_model_that_is_quantized_while_loading_answers_sensibly(real):
    await real.serve("HuggingFaceTB/SmolLM2-360M-Instruct", "p1", "d1", weight_dtype="int4", kv_tokens=256)
    facts = {
        "The capital of France is": "Paris",
        "Water is made of hydrogen and": "oxygen",
        "The play Romeo and Juliet was written by": "Shakespeare",
        "Monday, Tuesday, Wednesday,": "Thursday",
    }
    answer = await real.http.completions.create(model="tiny", prompt=list(facts), temperature=0, max_tokens=3)
    assert [word in each.text for each, word in zip(answer.choices, facts.values(), strict=True)] == [
        True
    ] * 4
    assert {each.effective["weight_dtype"] for each in (await real.client.status()).workers} == {"int4"}
